// What the walker learns about a program: its stores, with their loops, guards and accesses.
#pragma once

#include <string_view>
#include <vector>

#include "counting.h"

namespace tircost {

// Loop i of a nest is variable i. The variables above those are vector lanes and the axes of a tensorized tile.
constexpr int kDeepest = 56, kLane = kDeepest;
constexpr Mask kLoops = bit(kDeepest) - 1;
constexpr Int kWarp = 32;

// featurize/tables.py has these numbers too.
enum LoopKind {
  kSerial, kParallel, kVectorized, kUnrolled, kBlockX, kBlockY, kBlockZ, kThreadX, kThreadY, kThreadZ, kVirtual,
};
enum Scope { kGlobal, kShared, kLocal, kFragment };

inline bool is_thread(LoopKind kind) { return kind >= kBlockX && kind <= kThreadZ; }

struct Loop {
  std::string_view name;
  Int extent;  // The largest, if it varies.
  LoopKind kind;
  Int stages = 1;  // Iterations that an asynchronous software pipeline has under way at once.
  bool copies_async = false;  // tircost's rules have marked it, so that its fetches become `cp.async`.
  bool auto_unrolled = false;
  bool recovered = false;  // The text does not have it in this place.
  bool peeled = false;     // Lowering splits it wherever a test of its variable changes, so no branch is left.
};
using Nest = std::span<Loop* const>;  // Outermost first, without loops of one iteration.

inline Mask threads(Nest nest) {
  Mask mask = 0;
  for (size_t i = 0; i < nest.size(); ++i) mask |= is_thread(nest[i]->kind) ? bit(i) : 0;
  return mask;
}

// A region that is used, for finding how small an allocation can be.
struct Touch {
  Nest nest;
  std::span<const Form> indices;
  Guards guards;
  bool guarded_write;
};

struct Buffer {
  const void* node;
  int id;
  int text_id = id;  // The same, unless it is one of several buffers that lowering has put in that one.
  std::string_view name;
  double element_bytes;
  int lanes, element_bits;
  bool is_float;
  Scope scope;
  std::span<Form> shape, strides;

  Buffer* storage = this;  // The buffer whose memory this one is a view of.
  Buffer* matched = nullptr;  // For a match_buffer: the buffer that holds it, at `origin`.
  std::span<Form> origin;

  bool allocated = false, movable = false, compactable = false;
  size_t depth = 0;  // The number of loops around the allocation.
  std::pmr::vector<Touch> touches;
  std::optional<Form> assigned;  // The value of an integer variable that has been assigned just once.
  int assignments = 0;
  Int widest_factor = 0;  // For a variable: the most small integers that any load behind its value took.
  bool is_operand = false;  // It is a variable in which a dot product holds an operand.
  Int tile[3] = {16, 16, 16};  // For a fragment: the m, n and k of the products that it is made for.
  struct Alignment {
    Int axis = -1, factor, offset;
  } alignment;

  // The layout in the compiled code, which `compact` works out.
  std::span<Int> real_strides;
  Int real_size = 0;
  Mask outside = 0;  // The loops that get a fresh copy in each iteration.
  Mask shrunk = 0;   // The axes that were made shorter.
  Int copies = 1;    // One for each stage of a pipeline.
  Int parts = 1;     // The virtual threads whose buffers lowering has put side by side in it.
  bool is_scalar = false;  // It is all that lowering leaves of a 0-dim buffer.

  bool is_one_element() const {
    return std::ranges::all_of(shape, [](const Form& size) { return size == 1; });
  }

  // Each thread has its own registers, even where two nests bind the threads separately.
  Mask fresh_in(Nest nest) const { return outside | (compactable && scope >= kLocal ? threads(nest) : 0); }
};

inline bool is_scalar(const Buffer& buffer) {
  const Buffer& storage = *buffer.storage;
  return buffer.shape.empty() || ((storage.shape.empty() || storage.is_scalar) && buffer.is_one_element()) ||
         buffer.is_scalar;
}

struct Access {
  Buffer* named;   // As the program spells it.
  Buffer* buffer;  // What the indices refer to, after match_buffers.
  std::span<const Form> indices, simple_indices;
  Nest nest;
  Guards guards;
  int lanes;  // Elements of the buffer, which may be vectors themselves.
  bool is_write;

  Form address;      // In the compiled code, up to a constant. `locate` works it out, and the next two.
  Mask moving = 0;     // The variables that move that address.
  Mask selecting = 0;  // The variables that decide which value is meant.
  double tiles = 1;    // How many different values each element holds in turn, in a compacted buffer.
};

// The kinds of arithmetic, first on floats and then, from `kOnIntegers`, on integers. Then the rest.
enum Operation {
  kAddSub, kMultiply, kDivMod, kCompare, kMath, kOtherCall, kMultiplyAdd,
  kOnIntegers, kBoolean = 2 * kOnIntegers, kSelection, kConversion, kDotProduct, kOperations,
};

struct Work {
  double total[kOperations] = {};  // Each operation counts once for each of its lanes.
  double nodes[kOperations] = {};  // Each counts once.
  double in_tests = 0;             // Of `on_integers`, what only serves to test an index.

  double on_integers() const {
    const double* integers = total + kOnIntegers;
    return integers[kAddSub] + integers[kMultiply] + integers[kDivMod] + integers[kMath] + integers[kOtherCall];
  }

  void add(int operation, double width) {
    total[operation] += width;
    ++nodes[operation];
  }
  // An addition that takes a product is a multiply-add as well.
  void add(const Work& more, bool takes_product) {
    for (int i = 0; i < kOperations; ++i) total[i] += more.total[i], nodes[i] += more.nodes[i];
    if (takes_product && more.nodes[kAddSub]) add(kMultiplyAdd, 1);
  }
  void add_products(bool on_floats, double count) {
    for (int operation : {kAddSub, kMultiply, kMultiplyAdd}) add(operation + (on_floats ? 0 : kOnIntegers), count);
  }
};

// The part of one iteration of an asynchronous software pipeline that fetches, or the part that waits and uses.
struct Phase {
  bool waits;
  size_t depth;
  Int in_flight = 0;
};

// Lowering's code for one reduction across threads.
struct Combination {
  std::span<Work> reducer;  // What combining two values takes, for each of the results.
};

struct LibraryCall {
  Mask follows;  // The loops that its operands follow.
  int cost;      // As `library_cost` gives it.
};

struct Store {
  Nest nest;
  Guards guards;
  std::string_view block;
  int kernel;
  Int max_unroll_step;
  Mask reductions;
  bool empty_loop, uncertain, untimed, is_init, on_threads;
  bool calls_out = false;  // It calls a function or an instruction that TIR does not describe.
  bool tensorized = false;
  Mask conditions = 0;  // The loops on which a guard or an if_then_else depends.
  int lanes = 1;
  Work work;
  std::pmr::vector<Access> accesses;  // The write comes first.
  std::pmr::vector<LibraryCall> library_calls;

  bool has_axes = false;  // A block says which of its loops reduce.
  bool is_call = false;   // The text has a call here, and no store.
  bool opaque = false;    // It calls something whose work is unknown.
  bool is_dot = false;    // It calls one of the instructions of which dot products are made.
  bool by_warp = false;   // The threads of a warp do it together.
  bool by_warpgroup = false;  // It is a product by `wgmma`.
  bool is_raised = false;  // It stands for several stores, and its guards may let more iterations pass than theirs.
  int lost_guards = 0;    // Guards that differ between its copies, and are not in `guards`.
  Phase* phase = nullptr;
  Combination* combination = nullptr;

  double executions = 0;  // `count_executions` works out these three.
  bool never = false, exact = false;

  Buffer* written() const { return accesses[0].buffer; }
  auto reads() const { return std::span(accesses).subspan(1); }
  auto reads() { return std::span(accesses).subspan(1); }
  bool updates() const {
    return (tensorized && is_dot) || std::ranges::count(reads(), written(), &Access::buffer);
  }
};
using Stores = std::pmr::vector<Store>;

struct Program {
  explicit Program(std::pmr::memory_resource* memory)
      : memory(memory), algebra(memory), buffers(memory), stores(memory) {}

  template <class T>
  std::span<T> keep(std::span<const T> items) {
    T* copy = algebra.allocate<T>(items.size());
    std::uninitialized_copy(items.begin(), items.end(), copy);
    return {copy, items.size()};
  }
  template <class T>
  std::span<T> make(size_t count) {
    T* items = algebra.allocate<T>(count);
    std::uninitialized_value_construct_n(items, count);
    return {items, count};
  }
  template <class T>
  T* hold(T item) {
    return new (algebra.allocate<T>(1)) T(std::move(item));
  }

  std::pmr::memory_resource* memory;
  Algebra algebra;
  std::pmr::vector<Buffer*> buffers;
  Stores stores;
};

}  // namespace tircost
