// Linked with a network's kernels to check them. Scratch memory that a schedule never sets is often zero by luck,
// so here a kernel finds other values on the heap and on each thread's stack.

#include <stdint.h>
#include <string.h>

using Allocate = void* (*)(int device_type, int device, uint64_t bytes, int type_code, int type_bits);
using Task = int (*)(int task, void* environment, void* data);
using Launch = int (*)(Task, void* data, int tasks);

struct Argument {  // As `TVMFFIAny`.
  int32_t type, padding;
  void* value;
};
using Kernel = int (*)(void* handle, const Argument*, int32_t count, Argument* result);

// A kernel calls TVM's runtime through these, which the loader sets.
extern "C" {
__attribute__((weak)) Allocate __TVMBackendAllocWorkspace;
__attribute__((weak)) Launch __TVMBackendParallelLaunch;
}

namespace {

constexpr int kDirt = 77;  // Finite in every type, so that a lane which is multiplied by zero stays harmless.
constexpr size_t kStackBytes = 256 << 10;

Allocate allocate;
Launch launch;

struct Job {
  Task task;
  void* data;
};

__attribute__((noinline)) void DirtyStack() {
  char memory[kStackBytes];
  memset(memory, kDirt, kStackBytes);
  asm volatile("" : : "r"(memory) : "memory");
}

void* AllocateDirty(int device_type, int device, uint64_t bytes, int type_code, int type_bits) {
  void* memory = allocate(device_type, device, bytes, type_code, type_bits);
  return memory ? memset(memory, kDirt, bytes) : memory;
}

int RunDirty(int task, void* environment, void* job) {
  DirtyStack();
  return static_cast<Job*>(job)->task(task, environment, static_cast<Job*>(job)->data);
}

int LaunchDirty(Task task, void* data, int tasks) {
  Job job{task, data};
  return launch(RunDirty, &job, tasks);
}

}  // namespace

// The first argument is a kernel's address, and the others are the kernel's own.
extern "C" int __tvm_ffi_tircost_call_dirty(void* handle, const Argument* arguments, int32_t count, Argument* result) {
  if (!allocate) {
    allocate = __TVMBackendAllocWorkspace, launch = __TVMBackendParallelLaunch;
    __TVMBackendAllocWorkspace = AllocateDirty, __TVMBackendParallelLaunch = LaunchDirty;
  }
  DirtyStack();
  return reinterpret_cast<Kernel>(arguments[0].value)(handle, arguments + 1, count - 1, result);
}
