// Reads TIR expressions: as forms where they are indices or conditions, and as work where they are stored.
#pragma once

#include <map>
#include <ranges>
#include <unordered_map>

#include "callees.h"
#include "memory.h"

namespace tircost {

using Bindings = std::map<std::string, Int, std::less<>>;

// What stands in for a symbolic size that has no binding.
constexpr Int kGuessedSize = 64;

// Stops a walk that is about to overflow the stack.
struct Descent {
  explicit Descent(int& depth) : depth(depth) {
    if (++depth > 4000) throw std::runtime_error("it is nested more than 4,000 levels deep");
  }
  ~Descent() { --depth; }
  int& depth;
};

class Expressions {
 protected:
  Expressions(const Layout& layout, const Bindings& bindings, Program& program)
      : ir(layout), bindings_(bindings), program_(program), algebra_(program.algebra),
        values_(program.memory), places_(128, program.memory), guards_(program.memory), nest_(program.memory) {
    values_.reserve(64);
  }

  struct Pointer {
    Buffer* buffer = nullptr;
    Form offset;  // In the buffer's elements.
  };

  struct Value {
    Node var;
    Form form;
    Node expr;  // What a let binds, if the stores that use it have loads or work to take from it.
    size_t depth;
    int last_user = -1;
    Pointer pointer;
  };

  void bind(Node var, const Form& form, Node expr = nullptr) {
    places_[var] = values_.size();
    values_.push_back({var, form, form.doubts & kData ? expr : nullptr, nest_.size()});
  }

  Value* lookup(Node var) {
    auto place = places_.find(var);
    bool in_scope = place != places_.end() && place->second < values_.size() && values_[place->second].var == var;
    return in_scope ? &values_[place->second] : nullptr;
  }

  std::string_view callee(Node call) const {
    Node op = ir.call_op(call);
    return ir.kind(op) == Kind::kOp ? view(ir.op_name(op)) : "";
  }

  Callee classify(Node call) const { return tircost::classify(ir, call, is_legalized_); }

  Buffer* buffer(Node var) {
    for (Buffer* known : program_.buffers) {
      if (known->node == var) return known;
    }
    Node type = ir.type(var);
    if (ir.kind(var) != Kind::kVar || ir.kind(type) != Kind::kBufferType) {
      throw std::runtime_error("it indexes a " + var->GetTypeKey() + ", which is not a buffer");
    }
    DLDataType dtype = ir.prim_dtype(ir.buffer_dtype(type));
    std::string_view scope = view(ir.buffer_scope(type));
    Buffer* made = new (algebra_.allocate<Buffer>(1)) Buffer{
        .node = var,
        .id = int(program_.buffers.size()),
        .name = view(ir.var_name(var)),
        .element_bytes = (dtype.code == kDLBool || !dtype.bits ? 8 : dtype.bits) * lanes(dtype) / 8.0,
        .lanes = lanes(dtype),
        .element_bits = dtype.bits,
        .is_float = is_float(dtype),
        .scope = scope.empty() || scope.starts_with("global") ? kGlobal
                 : scope.starts_with("shared")                ? kShared
                 : scope.starts_with("local")                 ? kLocal
                                                              : kFragment,
        .touches = std::pmr::vector<Touch>(program_.memory)};
    program_.buffers.push_back(made);
    made->shape = forms(ir.buffer_shape(type));
    made->strides = forms(ir.buffer_strides(type));
    for (Form& size : made->shape) size = settled(size);
    for (Form& stride : made->strides) stride = settled(stride);
    return made;
  }

  // The place that an expression points to, if it is in a buffer.
  Pointer pointer(Node expr) {
    Descent descent(depth_);
    if (ir.kind(expr) == Kind::kVar) {
      if (ir.kind(ir.type(expr)) == Kind::kBufferType) return {buffer(expr), 0};
      return lookup(expr) ? lookup(expr)->pointer : Pointer{};
    }
    if (ir.kind(expr) != Kind::kCall || !ir.call_args(expr).size()) return {};
    std::string_view name = callee(expr);
    Nodes args = ir.call_args(expr);
    if (name == "tirx.tvm_access_ptr" && args.size() > 2) {
      Pointer base = pointer(args[1]);
      return {base.buffer, algebra_.add(base.offset, form(args[2]))};
    }
    if (name == "tirx.address_of" && ir.kind(args[0]) == Kind::kLoad) {
      Buffer* holder = buffer(ir.load_buffer(args[0]));
      return {holder, declared_address(algebra_, *holder, forms(ir.load_indices(args[0])))};
    }
    bool passes_on = name == "tirx.buffer_data" || name == "tirx.address_of" || name == "tirx.reinterpret" ||
                     name == "tirx.tvm_stack_make_array" || name.ends_with("_byte_offset");
    return passes_on ? pointer(args[0]) : Pointer{};
  }

  std::span<Form> forms(Nodes exprs) {
    exprs.prefetch();
    std::span<Form> made = program_.make<Form>(exprs.size());
    for (size_t i = 0; i < made.size(); ++i) made[i] = form(exprs[i]);
    return made;
  }

  // A condition becomes a form that is 0 or 1.
  Form form(Node expr) {
    using enum Kind;
    Descent descent(depth_);
    Kind kind = ir.kind(expr);
    switch (kind) {
      case kInt: {
        std::optional<Int> value = ir.integer(ir.int_value(expr));
        return value ? Form(saturate(*value)) : algebra_.unknown(0);
      }
      case kVar: return variable(expr);
      case kCast: return cast(form(ir.cast_value(expr)), ir.dtype(expr));
      case kNot: return negate(form(ir.not_operand(expr)));
      case kBitNot: {
        Form operand = form(ir.bit_not_operand(expr));
        return ir.dtype(expr).code == kDLBool ? negate(operand) : algebra_.add(-1, operand, -1);
      }
      case kBroadcast: return form(ir.broadcast_value(expr));
      case kRamp: {
        Form lane = algebra_.variable(kLane, lanes(ir.dtype(expr)));
        if (int16_t(ir.dtype(expr).lanes) < 0) lane.doubts |= kGuessed;
        return algebra_.add(form(ir.ramp_base(expr)), algebra_.operate(Op::kMul, lane, form(ir.ramp_stride(expr))));
      }
      case kLet:
        bind(ir.let_var(expr), form(ir.let_value(expr)), ir.let_value(expr));
        return form(ir.let_body(expr));
      case kSelect: return choose(ir.select_condition(expr), ir.select_true(expr), ir.select_false(expr));
      case kLoad: {
        // A local variable most likely still holds what it was given where it was declared.
        const std::optional<Form>& assigned = buffer(ir.load_buffer(expr))->assigned;
        return assigned ? assigned->doubted(kData) : unknown(ir.load_indices(expr));
      }
      case kShuffle: return unknown(ir.shuffle_vectors(expr));
      case kCall: {
        std::string_view name = callee(expr);
        Nodes args = ir.call_args(expr);
        if (name == "prim.if_then_else") return choose(args[0], args[1], args[2]);
        if (name == "prim.likely" || name == "tirx.ignore_loop_partition") return form(args[0]);
        if (name == "tirx.get_active_lane_mask") {
          return less(algebra_.add(form(args[0]), algebra_.variable(kLane, lanes(ir.dtype(expr)))), form(args[1]));
        }
        if (name == "prim.vscale") return Form(1).doubted(kGuessed);
        if (classify(expr) == Callee::kOpaque) unseen_.push_back(expr);
        return unknown(args);
      }
      default: return is_binary(kind) ? binary(kind, expr) : algebra_.unknown(0);
    }
  }

  void assume(const Form& condition) { add_guards(algebra_, condition, guards_); }
  Form negate(const Form& condition) { return tircost::negate(algebra_, condition); }
  Form less(const Form& a, const Form& b) { return tircost::less(algebra_, a, b); }
  Form equal(const Form& a, const Form& b) { return tircost::equal(algebra_, a, b); }

  void access(Store& store, Buffer* named, std::span<const Form> indices, int lanes, bool is_write) {
    Buffer* holder = named;
    for (; holder->matched; holder = holder->matched) {
      std::span<Form> outer = program_.keep<Form>(holder->origin);
      for (size_t i = 1; i <= std::min(indices.size(), outer.size()); ++i) {
        outer[outer.size() - i] = algebra_.add(outer[outer.size() - i], indices[indices.size() - i]);
      }
      indices = outer;
    }
    Guards guards = guards_.size() == store.guards.size() ? store.guards : program_.keep<Form>(guards_);
    store.accesses.push_back({named, holder, indices, simplified(indices), store.nest, guards,
                              std::max(lanes / named->lanes, 1), is_write});
    if (holder == named && holder->compactable) {
      holder->touches.push_back(
          {store.nest, store.accesses.back().simple_indices, guards, is_write && !guards.empty()});
    }
  }

  std::span<Form> simplified(std::span<const Form> indices) {
    std::span<Form> simple = program_.keep(indices);
    for (Form& index : simple) index = algebra_.simplify(index);
    return simple;
  }

  // Adds an access whose indices are exprs[first] onwards. A masked one has its mask as the last of them.
  void visit_access(Store& store, Node var, Nodes exprs, size_t first, bool masked, int lanes, bool is_write) {
    std::span<Form> indices = program_.make<Form>(exprs.size() - first - masked);
    for (size_t i = 0; i < indices.size(); ++i) indices[i] = form(exprs[first + i]);
    size_t before = guards_.size();
    if (masked) assume(form(exprs[exprs.size() - 1]));
    access(store, buffer(var), indices, lanes, is_write);
    guards_.resize(before);
    Work ignored;  // Loads inside indices are accesses too, but their arithmetic is not the stored value's.
    for (size_t i = 0; i < indices.size(); ++i) {
      if (indices[i].doubts & kData) visit(store, exprs[first + i], ignored);
    }
  }

  // Adds an expression's loads to the store and its operations to `work`.
  void visit(Store& store, Node expr, Work& work) {
    using enum Kind;
    Descent descent(depth_);
    Kind kind = ir.kind(expr);
    auto each = [&](std::initializer_list<Node> children) {
      for (Node child : children) visit(store, child, work);
    };
    auto width = [&] { return lanes(ir.dtype(expr)); };
    if (Application call = is_legalized_ ? written_out(ir, expr) : Application{}; call.operand) {
      work.add(kMath, width());
      return visit_operands(store, call.kind, call.name, [&] { each({call.operand}); });
    }
    switch (kind) {
      case kVar:
        if (operand_loops_ && is_float(ir.dtype(expr))) *operand_loops_ |= form(expr).variables;
        return visit_let(store, expr, work);
      case kLoad: return visit_access(store, ir.load_buffer(expr), ir.load_indices(expr), 0, false, width(), false);
      case kCast:
        if (operand_loops_ && is_integer(ir.dtype(ir.cast_value(expr)))) {
          *operand_loops_ |= algebra_.simplify(form(ir.cast_value(expr))).variables;
        }
        return work.add(kConversion, width()), each({ir.cast_value(expr)});
      case kNot: return work.add(kBoolean, width()), each({ir.not_operand(expr)});
      case kBitNot: return work.add(kOnIntegers + kOtherCall, width()), each({ir.bit_not_operand(expr)});
      case kBroadcast: return each({ir.broadcast_value(expr)});
      case kRamp: return each({ir.ramp_base(expr), ir.ramp_stride(expr)});
      case kSelect:
        if (is_settled(ir.select_condition(expr))) return visit_dearer(store, expr, work);
        work.add(kSelection, width());
        return each({ir.select_condition(expr), ir.select_true(expr), ir.select_false(expr)});
      case kLet:
        each({ir.let_value(expr)});
        bind(ir.let_var(expr), form(ir.let_value(expr)));
        return each({ir.let_body(expr)});
      case kShuffle:
        for (size_t i = 0; i < ir.shuffle_vectors(expr).size(); ++i) each({ir.shuffle_vectors(expr)[i]});
        return;
      case kCall: return visit_call(store, expr, work);
      default: break;
    }
    if (!is_binary(kind)) return;
    int type = is_float(ir.dtype(ir.a(expr))) ? 0 : kOnIntegers;
    Operation operation = kind <= kSub ? kAddSub : kind == kMul ? kMultiply : kind <= kFloorMod ? kDivMod
                          : kind <= kGE ? kCompare : kOtherCall;
    work.add(kind == kAnd || kind == kOr ? kBoolean : type + operation, width());
    bool has_product = ir.kind(ir.a(expr)) == kMul || ir.kind(ir.b(expr)) == kMul;
    if (kind <= kSub && has_product) work.add(type + kMultiplyAdd, width());
    if (!is_comparison(kind) || !type) return each({ir.a(expr), ir.b(expr)});
    // Once a block's axes are replaced by their values, a test of one holds all the arithmetic of an index.
    if (!store.has_axes && !(form(expr).doubts & kData)) return;
    double before = work.on_integers(), tested = work.in_tests;
    size_t accesses = store.accesses.size();
    each({ir.a(expr), ir.b(expr)});
    if (store.has_axes && store.accesses.size() == accesses) work.in_tests = tested + work.on_integers() - before;
  }

  static bool is_peeled(const Loop& loop) { return loop.peeled; }

  Mask loops_that(auto are) const {
    Mask mask = 0;
    for (size_t i = 0; i < nest_.size(); ++i) mask |= are(*nest_[i]) ? bit(i) : 0;
    return mask;
  }

  // Whether unrolling leaves the condition a constant in each copy.
  bool is_settled(Node condition) {
    Mask unrolled = loops_that([](const Loop& loop) { return loop.kind == kUnrolled; });
    if (!unrolled) return false;
    Form test = form(condition);
    return !test.doubts && test.variables && !(test.variables & ~unrolled);
  }

  // Each copy keeps one side of a settled choice. All count as the side with more work.
  void visit_dearer(Store& store, Node select, Work& work) {
    Work sides[2];
    visit(store, ir.select_true(select), sides[0]);
    visit(store, ir.select_false(select), sides[1]);
    auto size = [](const Work& side) { return std::reduce(side.total, side.total + kOperations); };
    work.add(sides[size(sides[1]) > size(sides[0])], false);
  }

  const Layout& ir;
  const Bindings& bindings_;
  Program& program_;
  Algebra& algebra_;
  std::pmr::vector<Value> values_;
  std::pmr::unordered_map<Node, size_t> places_;  // Where in `values_` each variable was last bound.
  std::pmr::vector<Form> guards_;
  std::pmr::vector<Loop*> nest_;
  std::vector<Node> unseen_;  // Calls with unknown work that `form` has come across.
  bool is_legalized_ = false;  // The function is far enough along for TVM to have put library calls in it.
  int depth_ = 0;

 private:
  // One number for a size that may vary.
  static Form settled(const Form& size) {
    if (size.is_constant()) return size;
    return Form(size.doubts & kData ? kGuessedSize : size.range.hi).doubted(kGuessed);
  }

  Form variable(Node var) {
    if (Value* value = lookup(var)) return value->form;
    if (!is_integer(ir.dtype(var))) return algebra_.unknown(0);
    auto bound = bindings_.find(view(ir.var_name(var)));
    if (bound != bindings_.end()) return bound->second;
    return Form(ir.dtype(var).code == kDLBool ? 1 : kGuessedSize).doubted(kGuessed);
  }

  Form unknown(Nodes inputs) {
    Form sum;
    for (size_t i = 0; i < inputs.size(); ++i) sum = algebra_.add(sum, form(inputs[i]));
    return algebra_.unknown(sum);
  }

  Form cast(const Form& value, DLDataType to) {
    if (!is_integer(to)) return algebra_.unknown(value);
    if (to.code == kDLBool) return negate(equal(value, 0));
    if (to.bits > 32 || (to.bits == 32 && (to.code == kDLInt || value.doubts))) return value;
    Int half = to.code == kDLInt ? Int{1} << (to.bits - 1) : 0;
    return algebra_.add(algebra_.digit(algebra_.add(value, half), 1, Int{1} << to.bits), -half);
  }

  Form choose(Node condition, Node when_true, Node when_false) {
    Form chosen = form(condition), otherwise = form(when_false);
    return algebra_.add(otherwise, algebra_.operate(Op::kMul, chosen, algebra_.add(form(when_true), otherwise, -1)));
  }

  Form binary(Kind kind, Node expr) {
    using enum Kind;
    __builtin_prefetch(&ir.a(ir.b(expr)));
    Form a = form(ir.a(expr)), b = form(ir.b(expr));
    if (a.doubts & kData && !is_integer(ir.dtype(ir.a(expr)))) {
      Form unknown = algebra_.unknown(algebra_.add(a, b));
      return is_comparison(kind) ? less(0, unknown) : unknown;
    }
    auto remainder = [&](Op division) {
      if (b.is_constant() && b.constant > 0 && (division == Op::kFloorDiv || a.range.lo >= 0)) {
        return algebra_.digit(a, 1, b.constant).doubted(b.doubts);
      }
      return algebra_.add(a, algebra_.operate(Op::kMul, algebra_.operate(division, a, b), b), -1);
    };
    switch (kind) {
      case kAdd: return algebra_.add(a, b);
      case kSub: return algebra_.add(a, b, -1);
      case kMul: return algebra_.operate(Op::kMul, a, b);
      case kDiv: return algebra_.operate(Op::kTruncDiv, a, b);
      case kFloorDiv: return algebra_.operate(Op::kFloorDiv, a, b);
      case kMod: return remainder(Op::kTruncDiv);
      case kFloorMod: return remainder(Op::kFloorDiv);
      case kMin: case kAnd: return algebra_.operate(Op::kMin, a, b);
      case kMax: case kOr: return algebra_.operate(Op::kMax, a, b);
      case kEQ: return equal(a, b);
      case kNE: return negate(equal(a, b));
      case kLT: return less(a, b);
      case kGT: return less(b, a);
      case kLE: return less(a, algebra_.add(b, 1));
      case kGE: return less(b, algebra_.add(a, 1));
      case kBitAnd: return algebra_.operate(Op::kAnd, a, b);
      case kBitOr: return algebra_.operate(Op::kOr, a, b);
      case kBitXor: return algebra_.operate(Op::kXor, a, b);
      case kShiftLeft: return algebra_.operate(Op::kShiftLeft, a, b);
      default: return algebra_.operate(Op::kShiftRight, a, b);
    }
  }

  // Each store that uses a let has its loads. Its work is done once: the first store in the same loop pays.
  void visit_let(Store& store, Node var, Work& work) {
    Value* value = lookup(var);
    int user = program_.stores.size();
    if (!value || !value->expr || value->last_user == user) return;
    bool pays = std::exchange(value->last_user, user) < 0 && value->depth == nest_.size();
    Work ignored;
    // The let ran before any if_then_else of this store was decided.
    std::span<Form> inner = program_.keep<Form>(std::span(guards_).subspan(store.guards.size()));
    guards_.resize(store.guards.size());
    visit(store, value->expr, pays ? work : ignored);
    guards_.insert(guards_.end(), inner.begin(), inner.end());
  }

  void visit_call(Store& store, Node call, Work& work) {
    std::string_view name = callee(call);
    Nodes args = ir.call_args(call);
    int width = lanes(ir.dtype(call));
    if (name == "prim.if_then_else") {
      work.add(kSelection, width);
      visit(store, args[0], work);
      Form condition = form(args[0]);
      store.conditions |= condition.variables & ~loops_that(is_peeled);
      for (int branch : {1, 2}) {
        Kind kind = ir.kind(args[branch]);
        if (kind == Kind::kFloat || kind == Kind::kInt) continue;
        size_t before = guards_.size();
        assume(branch == 1 ? condition : negate(condition));
        visit(store, args[branch], work);
        guards_.resize(before);
      }
      return;
    }
    if (name == "tirx.masked_load") return visit_access(store, args[0], args, 1, true, width, false);
    if (name == "tirx.address_of") return;  // Its operand looks like a load, but reads nothing.
    int type = is_float(ir.dtype(call)) ? 0 : kOnIntegers;
    Callee kind = classify(call);
    if (kind == Callee::kMultiplyAdd) {
      work.add_products(type == 0, width);
    } else if (name == "tirx.reinterpret") {
      work.add(kConversion, width);
    } else if (name != "prim.likely" && name != "tirx.buffer_data") {
      work.add(type + (kind == Callee::kInstruction || kind == Callee::kLibrary ? kMath : kOtherCall), width);
    }
    if (kind == Callee::kDot) work.add(kDotProduct, width * ir.dtype(call).bits / 32.0);
    store.calls_out |= kind == Callee::kDot || (kind == Callee::kOpaque && name.starts_with("tirx.call_"));
    store.is_dot |= kind == Callee::kDot;
    store.opaque |= kind == Callee::kOpaque;
    bool names_a_routine = kind == Callee::kLibrary && name.starts_with("tirx.call_");
    visit_operands(store, kind, names_a_routine ? routine(ir, call) : name, [&] {
      for (size_t i = 0; i < args.size(); ++i) visit(store, args[i], work);
    });
  }

  // Runs `visit_all`. A library call is noted with the loops that its operands follow, by a load or by their value.
  template <typename Visit>
  void visit_operands(Store& store, Callee kind, std::string_view name, Visit visit_all) {
    if (kind != Callee::kLibrary) return visit_all();
    size_t first_operand = store.accesses.size();
    std::optional<Mask> outer = std::exchange(operand_loops_, Mask{0});
    visit_all();
    Mask follows = *operand_loops_;
    for (const Access& operand : store.accesses | std::views::drop(first_operand)) {
      for (const Form& index : operand.simple_indices) follows |= index.variables;
    }
    store.library_calls.push_back({follows, library_cost(name)});
    operand_loops_ = outer ? std::optional(*outer | follows) : std::nullopt;
  }

  // While a library call's operands are visited, the loops whose variables they use as numbers.
  std::optional<Mask> operand_loops_;
};

}  // namespace tircost
