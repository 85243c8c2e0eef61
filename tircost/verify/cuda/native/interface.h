// What a translated kernel calls in the runtime. It includes nothing, so that a kernel compiles quickly.
#pragma once

namespace simt {

struct Index {
  unsigned x, y, z;
};

enum Type { F16, BF16, TF32, F32, F64, S8, U8, S32, U32, S64 };
enum Shuffle { FROM_LANE, UP, DOWN, XOR };

Index thread_index();
Index block_index();
Index block_size();
Index grid_size();
bool is_surveying();

// Memory. A scalar access needs none of these: the compiler's hooks report it.
void copy(void* to, const void* from, long bytes, long alignment);
void* shared_array(int slot, long bytes, const char* name);
void* dynamic_shared_array(const char* name);
unsigned shared_address(const void* pointer);
char* shared_pointer(unsigned address);
void begin_local(void* guarded, long bytes, bool is_fragment);
void end_local(const void* guarded, long bytes, long guard, bool is_fragment, const char* name);
void atomic_access(void* at, long bytes);
void copy_async(unsigned to, const void* from, long bytes, long bytes_read);
void commit_copies();
void wait_for_copies(int groups_left);

// Threads that work together.
void barrier(int line);
void warp_barrier(unsigned mask);
unsigned active_mask();
unsigned ballot(unsigned mask, bool vote);
void shuffle(Shuffle kind, unsigned mask, void* value, long bytes, int operand, int width);

// The variable arguments are the addresses of the instruction's registers, in its order.
void load_matrices(unsigned row, int count, bool transposed, ...);
void mma(int k, Type a, Type b, Type c, Type d, ...);

// One wgmma of depth 16. `left` and `right` are descriptors. The addresses are of its sums, and then of any left operand.
struct WarpgroupProduct {
  int width;
  Type type;
  bool is_left_in_registers, is_depth_first;
  unsigned long long left, right;
};
void start_product(WarpgroupProduct given, ...);
void commit_products();
void wait_for_products(int groups_left);

// A wmma fragment. Its layout over the lanes is unspecified, so lane 0 holds all of it, row by row.
struct Tile {
  union {
    float reals[512];
    int integers[512];
  };
};
void fill_tile(Tile& tile, Type type, int elements, double value);
void load_tile(Tile& tile, Type type, int rows, int columns, const void* from, long stride, bool by_column);
void store_tile(const Tile& tile, Type type, int rows, int columns, void* to, long stride, bool by_column);
void multiply_tiles(Tile& d, const Tile& a, const Tile& b, const Tile& c, Type type, int m, int n, int k);

// A float of 16 bits. The hooks miss a structure that a call takes or returns, so its members report for it.
template <Type type>
struct Narrow {
  unsigned short bits;

  Narrow() = default;
  Narrow(const Narrow& other);
  Narrow(float value);
  template <class T>
  Narrow(const T& value) : Narrow(static_cast<float>(value)) {}
  Narrow& operator=(const Narrow& other);
  operator float() const;
  Narrow operator-() const;
  Narrow operator+(const Narrow& other) const;
  Narrow operator-(const Narrow& other) const;
  Narrow operator*(const Narrow& other) const;
  Narrow operator/(const Narrow& other) const;
};

}  // namespace simt
