// Hopper's wgmma, for 16-bit operands in swizzled rows of 128 bytes. Layouts are those of NVIDIA's PTX ISA.
//
// A product may run at any time until the wait for it. So its operands are checked at both ends, and it is worked
// out at the wait: an operand that is replaced too soon, or a sum that is read too soon, gives a wrong output.
#pragma once

#include "collectives.h"

namespace simt {

constexpr int GROUP_WARPS = 4, WIDEST_PRODUCT = 256;

struct GroupProduct {
  WarpgroupProduct given;
  int group;
  uint32_t left[4];
  float* sums[WIDEST_PRODUCT / 2];
};

static std::vector<GroupProduct> group_products[MOST_THREADS];
static int committed_products[MOST_THREADS];

// Eight elements, from byte `along` of a row. Eight rows are 128 bytes apart, and their groups as the descriptor says.
static const uint16_t* swizzled_vector(uint64_t descriptor, int row, int along) {
  if (descriptor >> 62 != 1 || descriptor >> 49 & 7) fault("a wgmma descriptor has a layout that is not known here");
  auto field = [&](int first_bit) { return unsigned(descriptor >> first_bit & 0x3FFF) << 4; };
  unsigned address = field(0) + row / 8 * field(32) + row % 8 * 128 + along / 128 * field(16) + along % 128;
  const char* at = shared_arrays[0].base + (address ^ (address >> 3 & 0x70));
  touch<READ>(at, 16, 16, MATRIX_UNIT);
  return reinterpret_cast<const uint16_t*>(at);
}

// Into `values`, whose rows and elements are so far apart.
static void read_operand(uint64_t descriptor, Type type, int first_row, int rows, int length, float* values, int row_step,
                         int element_step) {
  steps += rows * length / 8;
  for (int row = 0; row < rows; row++) {
    for (int first = 0; first < length; first += 8) {
      const uint16_t* vector = swizzled_vector(descriptor, first_row + row, 2 * first);
      for (int each = 0; each < 8; each++)
        values[row * row_step + (first + each) * element_step] = widened(type, vector[each]);
    }
  }
}

static void read_operands(const WarpgroupProduct& given, float* left, float* right) {
  int n = given.width;
  if (!given.is_left_in_registers) read_operand(given.left, given.type, me / LANES % GROUP_WARPS * 16, 16, 16, left, 16, 1);
  if (given.is_depth_first) read_operand(given.right, given.type, 0, 16, n, right, n, 1);
  else read_operand(given.right, given.type, 0, n, 16, right, 1, n);
}

// A lane has the same elements of the left operand, and of each 8 columns of sums, as in mma's m16n8k16.
static void finish_product(void* const* all, unsigned lanes) {
  require_all(lanes, "wgmma");
  auto of = [&](int lane) -> GroupProduct& { return *static_cast<GroupProduct*>(all[lane]); };
  const WarpgroupProduct& given = of(0).given;
  int n = given.width;
  float left[16 * 16], right[16 * WIDEST_PRODUCT], sums[16 * WIDEST_PRODUCT];
  auto row = [](int lane, int each) { return lane / 4 + each / 2 % 2 * 8; };
  auto column = [](int lane, int each) { return each / 4 * 8 + lane % 4 * 2 + each % 2; };
  read_operands(given, left, right);
  for (int lane = 0; lane < LANES; lane++) {
    const GroupProduct& own = of(lane);
    if (own.given.left != given.left || own.given.right != given.right) fault("a warp's wgmma descriptors differ");
    for (int each = 0; given.is_left_in_registers && each < 8; each++)
      left[row(lane, each) * 16 + column(lane, each)] = widened(given.type, own.left[each / 2] >> each % 2 * 16);
    for (int each = 0; each < n / 2; each++) sums[row(lane, each) * n + column(lane, each)] = *own.sums[each];
  }
  steps += 16 * n * 2;
  add_product(sums, left, right, 16, n, 16);
  for (int lane = 0; lane < LANES; lane++)
    for (int each = 0; each < n / 2; each++) *of(lane).sums[each] = sums[row(lane, each) * n + column(lane, each)];
}

void start_product(WarpgroupProduct given, ...) {
  if (thread_count % (GROUP_WARPS * LANES)) fault("wgmma runs in a block that has no whole warpgroups");
  GroupProduct& own = group_products[me].emplace_back();
  own.given = given;
  own.group = committed_products[me];
  va_list addresses;
  va_start(addresses, given);
  for (int each = 0; each < given.width / 2; each++) own.sums[each] = va_arg(addresses, float*);
  if (given.is_left_in_registers) read_registers(addresses, own.left, 4);
  va_end(addresses);
  float left[16 * 16], right[16 * WIDEST_PRODUCT];
  if (me % LANES == 0 && launch.mode == CHECK) read_operands(given, left, right);
}

void commit_products() { committed_products[me]++; }

void wait_for_products(int groups_left) {
  std::vector<GroupProduct>& started = group_products[me];
  auto next = started.begin();
  for (; next != started.end() && next->group < committed_products[me] - groups_left; ++next)
    join(finish_product, ALL_LANES, &*next);
  started.erase(started.begin(), next);
}

static void drop_products() {
  for (int thread = 0; thread < thread_count; thread++) {
    group_products[thread].clear();
    committed_products[thread] = 0;
  }
}

}  // namespace simt
