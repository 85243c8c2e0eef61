// The emulator's library: what Python calls, and the hooks that a kernel calls at each access.
//
// Kernels are compiled with -fsanitize=thread only for those calls. ThreadSanitizer itself is not linked.
#include "warpgroups.h"

using namespace simt;

// An index that is off by as much as the buffer's own size still meets no other buffer.
static size_t gap_around(size_t bytes) { return (bytes | 0xFFFFF) + 1; }

static size_t position_of(const void* base) {
  size_t position = 0;
  while (buffers.at(position)->base != base) position++;
  return position;
}

extern "C" {

void* simt_allocate(size_t bytes, bool is_writable, const char* name) {
  Region* region = new Region{};
  region->base = reserve(3 * gap_around(bytes), PROT_NONE) + gap_around(bytes);
  if (mprotect(region->base, gap_around(bytes), PROT_READ | PROT_WRITE)) abort();
  region->bytes = bytes;
  region->is_writable = is_writable;
  if (is_writable) region->marks = reinterpret_cast<uint8_t*>(reserve(bytes + 1));
  snprintf(region->name, sizeof region->name, "%s", name);
  buffers.push_back(region);
  return region->base;
}

void* simt_marks(void* base) { return buffers[position_of(base)]->marks; }

void simt_free(void* base) {
  size_t position = position_of(base);
  Region* region = buffers[position];
  buffers.erase(buffers.begin() + position);
  munmap(region->base - gap_around(region->bytes), 3 * gap_around(region->bytes));
  if (region->marks) munmap(region->marks, region->bytes + 1);
  drop_cells(*region);
  delete region;
}

void simt_begin_launch(const Launch* next) {
  begin_launch(*next);
  begin_shared_memory();
}

// Run blocks in turn until one does not finish, and return how many did. `needed` tells of each whether it wrote
// a byte that is marked so.
long simt_run_blocks(const long* blocks, long count, bool* needed, Ending* outcome) {
  *outcome = FINISHED;
  for (long at = 0; at < count; at++) {
    wrote_needed = false;
    *outcome = run_block(blocks[at]);
    end_block();
    drop_products();
    needed[at] = wrote_needed;
    if (*outcome != FINISHED) return at;
  }
  return count;
}

long simt_steps() { return steps; }
const char* simt_fault() { return fault_text; }

#define HOOKS(bytes)                                                              \
  void __tsan_read##bytes(void* at) { touch<READ>(at, bytes, bytes); }            \
  void __tsan_write##bytes(void* at) { touch<WRITE>(at, bytes, bytes); }          \
  void __tsan_unaligned_read##bytes(void* at) { touch<READ>(at, bytes, 1); }      \
  void __tsan_unaligned_write##bytes(void* at) { touch<WRITE>(at, bytes, 1); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { touch<READ>(at, bytes, 1); }
void __tsan_write_range(void* at, size_t bytes) { touch<WRITE>(at, bytes, 1); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

}  // extern "C"
