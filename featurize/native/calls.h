// Records the calls that do work: tensor intrinsics, reductions across threads, and calls that cannot be seen into.
#pragma once

#include <cstdio>

#include "stores.h"

namespace tircost {

class Calls : public Recorder {
 public:
  // A row for each call whose work is unknown. They are kept apart, so that they change no store's number.
  Stores opaque_calls{program_.memory};

 protected:
  using Recorder::Recorder;

  // What the calls in the innermost block have been.
  struct Seen {
    bool any = false, by_warp = false, by_warpgroup = false, opaque = false;
  };

  // The indices of a region, with a variable for each axis along which it extends.
  std::span<Form> spread(Node region, Int& elements) {
    Nodes ranges = ir.region_ranges(region);
    std::span<Form> indices = program_.make<Form>(ranges.size());
    int id = kLane;
    elements = 1;
    for (size_t i = 0; i < ranges.size(); ++i) {
      Form extent = form(ir.range_extent(ranges[i]));
      indices[i] = form(ir.range_min(ranges[i])).doubted(extent.doubts);
      if (extent.range.hi <= 1) continue;
      Int length = extent.doubts & kData ? kGuessedSize : extent.range.hi;
      if (!extent.is_constant() || id == kVariables) indices[i].doubts |= kGuessed;
      if (id < kVariables) indices[i] = algebra_.add(indices[i], algebra_.variable(id++, length));
      elements = times(elements, length);
    }
    return indices;
  }

  // A block that hands matched tiles to calls has been tensorized, and gets one row for all of them.
  bool is_tensorized(Node block) const {
    return block && ir.block_matches(block).size() && ir.block_writes(block).size();
  }

  // The caller holds a `Scoped`.
  void tile_store(Node block) {
    if (seen_.by_warp) once_a_warp();
    Store& made = begin_store();
    made.calls_out = made.tensorized = made.is_call = true;
    made.by_warp = seen_.by_warp;
    made.by_warpgroup = seen_.by_warpgroup;
    made.opaque = seen_.opaque;
    access_regions(made, block);
  }

  // An intrinsic with two inputs that updates its output is a matrix product: tiles of m*k, k*n and m*n
  // elements take m*n*k multiply-adds.
  void count_tile_work(Node block, Store& store) {
    Node output = ir.block_writes(block)[0];
    if (store.written()->storage != buffer(ir.region_buffer(output))->storage) return;
    Int elements;
    spread(output, elements);
    double product = elements;
    size_t inputs = 0;
    for (size_t i = 0; i < ir.block_reads(block).size(); ++i) {
      Node region = ir.block_reads(block)[i];
      if (ir.region_buffer(region) == ir.region_buffer(output)) continue;
      spread(region, elements);
      product *= elements;
      ++inputs;
    }
    if (inputs != 2 || ir.block_reads(block).size() == inputs) return;
    store.tensorized = true;
    store.work = {};
    store.work.add_products(store.written()->is_float, std::round(std::sqrt(product)));
  }

  // A call that is a statement of its own.
  void evaluate_call(Node call) {
    std::string_view name = callee(call);
    Nodes args = ir.call_args(call);
    seen_.any = true;
    if (name == "tirx.tvm_thread_allreduce") return combine(args);
    if (name == "tirx.tvm_struct_set") return set_argument(args);
    if (name == "tirx.s_tir.cp_async_raw" && copy(args)) return;
    if (warp_intrinsic(name, args)) {
      seen_.by_warp = true;
    } else {
      form(call);
      record_unseen();
    }
  }

  // Gives a row to the calls with unknown work in the expressions that were just read.
  void record_unseen() {
    for (Node call : std::exchange(unseen_, {})) {
      seen_.opaque = true;
      if (!is_tensorized(context_.block)) opaque_call(call);
    }
    unseen_.clear();
  }

  // It uses what its block declares, or else all of each buffer that it is given, and writes the last.
  void opaque_call(Node call) {
    Scoped scope(*this);
    int kernel = kernel_;
    Store& made = begin_store();
    kernel_ = kernel;
    made.is_call = made.opaque = made.uncertain = true;
    if (context_.block && ir.block_writes(context_.block).size()) {
      access_regions(made, context_.block);
    } else if (call) {
      std::vector<Node> all = arguments(call);
      for (Node argument : all | std::views::reverse) {
        Buffer* given = pointer(argument).buffer;
        if (!given) continue;
        Int size = 1;
        for (const Form& length : given->shape) size = times(size, length.constant);
        access_tile(made, {{given, 0}, 1, size, 0}, made.accesses.empty());
      }
    }
    if (made.accesses.empty()) {
      Buffer* nowhere = program_.hold(Buffer{.id = int(program_.buffers.size()), .name = call ? target_name(call) : "",
                                             .element_bytes = 1, .lanes = 1, .element_bits = 8});
      nowhere->storage = nowhere;
      program_.buffers.push_back(nowhere);
      access(made, nowhere, {}, 1, true);
    }
    opaque_calls.push_back(std::move(made));
    program_.stores.pop_back();
  }

  // A call's arguments after the callee's name. A lowered packed call has put them on a stack.
  std::vector<Node> arguments(Node call) {
    Nodes args = ir.call_args(call);
    std::vector<Node> found;
    if (callee(call).ends_with("_lowered") && args.size() > 3) {
      for (Int slot = form(args[2]).constant; slot < form(args[3]).constant && stack_.contains(slot); ++slot) {
        found.push_back(stack_[slot]);
      }
      return found;
    }
    for (size_t i = ir.kind(ir.call_op(call)) == Kind::kOp && !ir.string(first(args)).empty(); i < args.size(); ++i) {
      found.push_back(args[i]);
    }
    return found;
  }

  std::string_view target_name(Node call) const {
    if (ir.kind(ir.call_op(call)) == Kind::kGlobalVar) return view(ir.global_name(ir.call_op(call)));
    std::string_view named = ir.string(first(ir.call_args(call)));
    return named.empty() ? callee(call) : named;
  }

  Seen seen_;

 private:
  static constexpr Int kFragmentElements = 16 * 16;

  // A matrix in a buffer: rows of consecutive elements, `pitch` apart.
  struct Tile {
    Pointer start;
    Int rows, columns, pitch;
  };

  static Node first(Nodes args) { return args.size() ? args[0] : nullptr; }
  Int number(Node expr) { return form(expr).constant; }

  void access_regions(Store& store, Node block) {
    auto add = [&](Node region, bool is_write) {
      Int elements;
      std::span<Form> indices = spread(region, elements);
      access(store, buffer(ir.region_buffer(region)), indices, std::min<Int>(elements, INT32_MAX), is_write);
    };
    for (size_t i = 0; i < ir.block_writes(block).size(); ++i) add(ir.block_writes(block)[i], true);
    for (size_t i = 0; i < ir.block_reads(block).size(); ++i) add(ir.block_reads(block)[i], false);
    store.lanes = store.accesses[0].lanes;
  }

  void access_tile(Store& store, const Tile& tile, bool is_write) {
    Buffer* holder = tile.start.buffer;
    holder->compactable = false;  // Offsets are in the layout as it stands.
    Form row = algebra_.variable(kLane, tile.rows), column = algebra_.variable(kLane + 1, tile.columns);
    std::span<Form> indices = program_.make<Form>(holder->shape.size());
    if (!indices.empty()) indices.back() = algebra_.add(algebra_.add(tile.start.offset, column), row, tile.pitch);
    Int elements = std::clamp<Int>(times(tile.rows, tile.columns), 1, INT32_MAX);
    access(store, holder, indices, elements, is_write);
    if (is_write) store.lanes = elements;
  }

  void once_a_warp() {
    const Context::Thread& x = context_.threads[kThreadX - kBlockX];
    if (x.extent > 1) assume(equal(algebra_.digit(algebra_.variable(x.variable, x.extent), 1, kWarp), 0));
  }

  // The first tile is written, and the others are read. Returns false if one is in no known buffer.
  bool warp_store(std::initializer_list<Tile> tiles, double products = 0, bool by_warpgroup = false) {
    seen_.by_warpgroup |= by_warpgroup;
    if (is_tensorized(context_.block)) return true;
    if (!std::ranges::all_of(tiles, [](const Tile& tile) { return tile.start.buffer; })) return false;
    Scoped scope(*this);
    once_a_warp();
    Store& made = begin_store();
    made.calls_out = made.tensorized = made.is_call = made.by_warp = true;
    made.by_warpgroup = by_warpgroup;
    for (const Tile& tile : tiles) access_tile(made, tile, &tile == tiles.begin());
    if (products) made.work.add_products(made.written()->is_float, products);
    return true;
  }

  // The tile with this number in a buffer of fragments.
  Tile fragment(Node data, Node index) {
    Buffer* holder = pointer(data).buffer;
    if (!holder) return {};
    auto [m, n, k] = holder->tile;
    std::string_view scope = view(ir.buffer_scope(ir.type(static_cast<Node>(holder->node))));
    Int rows = scope.ends_with("matrix_b") ? k : m, columns = scope.ends_with("matrix_a") ? k : n;
    return {{holder, algebra_.scale(form(index), times(rows, columns))}, rows, columns, columns};
  }

  // Elements that a warp holds in its registers. Lowering counts the offset for each thread.
  Tile registers(Node data, Node offset, Int elements) {
    return {{pointer(data).buffer, form(offset)}, 1, elements, 0};
  }

  // One warp's part of a function in tuning_logs/tensor_cores, whose name has its instruction and its shape.
  bool tensor_core_call(Nodes args) {
    std::string name(ir.string(args[0]));
    bool by_warpgroup = name.starts_with("wgmma_");
    const char* rest = name.c_str() + (by_warpgroup ? 2 : 0);
    int m, n, k;
    bool stores = std::sscanf(rest, "mma_store_%4dx%4d", &m, &n) == 2;
    if (!stores && std::sscanf(rest, "mma_%*[a-z]_%4dx%4dx%4d", &m, &n, &k) != 3) return false;
    Tile sums{{pointer(args[1]).buffer, algebra_.scale(form(args[2]), kFragmentElements)}, 1, m * n, 0};
    if (stores) return warp_store({{pointer(args[3]), m, n, number(args[4])}, sums});
    Tile left{pointer(args[3]), 1, m * k, 0}, right{pointer(args[4]), 1, k * n, 0};
    if (args.size() > 7) {  // It is told the pitch of each.
      bool is_transposed = name.ends_with("_trans");
      left = {left.start, m, k, number(args[5])};
      right = {right.start, is_transposed ? n : k, is_transposed ? k : n, number(args[6])};
    }
    return warp_store({sums, sums, left, right}, double(m) * n * k, by_warpgroup);
  }

  bool warp_intrinsic(std::string_view name, Nodes args) {
    bool fills = name == "tirx.tvm_fill_fragment", loads = name == "tirx.tvm_load_matrix_sync";
    if ((fills && args.size() == 6) || ((loads || name == "tirx.tvm_store_matrix_sync") && args.size() == 8)) {
      if (Buffer* holder = pointer(args[0]).buffer) {
        for (int i = 0; i < 3; ++i) holder->tile[i] = number(args[i + 1]);
      }
      Tile held = fragment(args[0], args[4]);
      if (fills) return warp_store({held});
      Tile stored{pointer(args[5]), held.rows, held.columns, number(args[6])};
      if (ir.string(args[7]) == "col_major") std::swap(stored.rows, stored.columns);
      return loads ? warp_store({held, stored}) : warp_store({stored, held});
    }
    if ((name == "tirx.tvm_mma_sync" || name == "tirx.tvm_bmma_sync") && args.size() == 8) {
      Tile sums = fragment(args[0], args[1]), a = fragment(args[2], args[3]);
      double products = double(sums.rows) * sums.columns * a.columns;
      return warp_store({sums, fragment(args[6], args[7]), a, fragment(args[4], args[5])}, products);
    }
    if (name == "tirx.ptx_legacy.mma" && args.size() >= 12) {
      int m, n, k;
      if (std::sscanf(std::string(ir.string(args[0])).c_str(), "m%4dn%4dk%4d", &m, &n, &k) != 3) return false;
      Tile sums = registers(args[10], args[11], m * n);
      Tile a = registers(args[6], args[7], m * k), b = registers(args[8], args[9], k * n);
      return warp_store({sums, sums, a, b}, double(m) * n * k);
    }
    if (name == "tirx.ptx_legacy.ldmatrix" && args.size() == 7) {
      Pointer source = pointer(args[5]);
      source.offset = algebra_.add(source.offset, form(args[6]));
      // Each matrix is 8 rows of 16 bytes, and each thread names one row.
      Int rows = times(8, number(args[1])), columns = source.buffer ? 16 / source.buffer->element_bytes : 0;
      Int pitch = std::max(step(source.offset, context_.threads[kThreadX - kBlockX].variable), columns);
      return warp_store({registers(args[3], args[4], times(rows, columns)), {source, rows, columns, pitch}});
    }
    if (name == "tirx.cuda.func_call" && args.size() >= 6) return tensor_core_call(args);
    if (name.starts_with("tirx.mma_fill") && args.size() == 3) {
      return warp_store({registers(args[1], args[2], times(number(args[0]), kWarp))});
    }
    if (name.starts_with("tirx.mma_store") && args.size() == 6) {
      Tile stored{pointer(args[2]), number(args[0]), number(args[1]), number(args[5])};
      return warp_store({stored, registers(args[3], args[4], times(stored.rows, stored.columns))});
    }
    return false;
  }

  // An asynchronous copy: where to and its offset, where from and its offset, and how many bytes.
  bool copy(Nodes args) {
    if (args.size() < 5 || !pointer(args[0]).buffer || !pointer(args[2]).buffer) return false;
    Scoped scope(*this);
    Store& made = begin_store();
    made.is_call = true;
    Int elements = std::max<Int>(number(args[4]) / pointer(args[2]).buffer->element_bytes, 1);
    for (int at : {0, 2}) {
      Pointer start = pointer(args[at]);
      start.offset = algebra_.add(start.offset, form(args[at + 1]));
      access_tile(made, {start, elements, 1, 1}, at == 0);
    }
    return true;
  }

  // Its arguments are a count, that many values, a condition, that many results, and the threads.
  void combine(Nodes args) {
    size_t count = args.size() ? number(args[0]) : 0;
    for (size_t i = 0; i < count && count < args.size() / 2; ++i) {
      Node result = args[count + 2 + i];
      if (ir.kind(result) != Kind::kLoad) continue;
      Scoped scope(*this);
      if (!context_.combination) context_.combination = program_.hold(Combination{});
      Store& made = begin_store();
      made.is_call = true;
      visit_access(made, ir.load_buffer(result), ir.load_indices(result), 0, false, 1, true);
      visit(made, args[1 + i], made.work);
    }
  }

  void set_argument(Nodes args) {
    constexpr Int kData = 1, kValue = 15;  // TVM's numbers for a tensor's data, and for an argument's value.
    if (args.size() != 4) return;
    if (number(args[2]) == kData) tensors_[number(args[1])] = args[3];
    if (number(args[2]) != kValue) return;
    // A tensor is passed as the address of a structure on another stack.
    Nodes inner = ir.kind(args[3]) == Kind::kCall ? ir.call_args(args[3]) : Nodes{};
    bool is_tensor =
        inner.size() == 3 && callee(args[3]) == "tirx.tvm_struct_get" && tensors_.contains(number(inner[1]));
    stack_[number(args[1])] = is_tensor ? tensors_[number(inner[1])] : args[3];
  }

  std::map<Int, Node> stack_, tensors_;
};

}  // namespace tircost
