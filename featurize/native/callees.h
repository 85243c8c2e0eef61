// What a call does, by the name of what it calls.
#pragma once

#include <tvm/ffi/function.h>

#include <algorithm>
#include <unordered_map>

#include "layout.h"

namespace tircost {

enum class Callee {
  kInstruction,  // Mathematics that a processor does in an instruction or a few.
  kLibrary,      // Mathematics that goes to a library.
  kMultiplyAdd,
  kDot,       // One of the instructions of which dot products are made.
  kPlumbing,  // It moves a value or a pointer, or waits: there is no work behind it.
  kOpaque,
};

using Names = std::initializer_list<std::string_view>;

inline bool is_among(std::string_view name, Names names) { return std::ranges::count(names, name); }
inline bool has_any(std::string_view name, Names parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return name.find(part) != name.npos; });
}

inline std::optional<Callee> mathematics(std::string_view name) {
  if (is_among(name, {"fma", "fmuladd"})) return Callee::kMultiplyAdd;
  if (is_among(name, {"ceil", "clz", "ctlz", "copysign", "ctpop", "fabs", "floor", "isfinite", "isinf", "isnan",
                      "nearbyint", "popc", "popcount", "rint", "round", "roundeven", "rsqrt", "sqrt", "trunc"})) {
    return Callee::kInstruction;
  }
  if (is_among(name, {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "exp", "exp10",
                      "exp2", "fmod", "hypot", "ldexp", "log", "log10", "log1p", "log2", "nextafter", "pow",
                      "q_multiply_shift", "q_multiply_shift_per_axis", "sigmoid", "sin", "sinh", "tan", "tanh"})) {
    return Callee::kLibrary;
  }
  return std::nullopt;
}

// The time of a routine of libm, in tenths of exp's, as measured with glibc on a Zen 5. `name` may have a prefix
// or a suffix, so the longer names come first.
inline int library_cost(std::string_view name) {
  static constexpr std::pair<std::string_view, int> kCosts[] = {
      {"asinh", 50}, {"acosh", 50}, {"tanh", 10}, {"sinh", 40}, {"cosh", 25}, {"atan", 30}, {"asin", 20}, {"acos", 20},
      {"log1p", 30}, {"log10", 15}, {"pow", 20},  {"tan", 20},  {"sin", 15},  {"cos", 15}};
  for (auto [part, cost] : kCosts) {
    if (name.find(part) != name.npos) return cost;
  }
  return 10;
}

// A routine of libm or CUDA, as in `exp`, `expf`, `__expf` and `hexp`.
inline std::optional<Callee> c_mathematics(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
  if (std::optional<Callee> plain = mathematics(name)) return plain;
  if (name.ends_with('f')) return mathematics(name.substr(0, name.size() - 1));
  return name.starts_with('h') ? mathematics(name.substr(1)) : std::nullopt;
}

inline Callee llvm_intrinsic(std::string_view name) {
  if (has_any(name, {".vpdpbusd", ".vpdpwssd", ".pmadd", ".neon.sdot", ".neon.udot", ".neon.usdot", ".neon.smull",
                     ".neon.saddlp", ".neon.addp"})) {
    return Callee::kDot;
  }
  if (!name.starts_with("llvm.")) return Callee::kOpaque;
  name = name.substr(5, name.find('.', 5) - 5);
  return is_among(name, {"assume", "prefetch"}) ? Callee::kPlumbing : mathematics(name).value_or(Callee::kOpaque);
}

// The routine that a call names in its first argument, in words or by LLVM's number.
inline std::string_view routine(const Layout& ir, Node call) {
  Node id = ir.kind(call) == Kind::kCall && ir.call_args(call).size() ? ir.call_args(call)[0] : nullptr;
  if (ir.kind(id) != Kind::kInt) return ir.string(id);
  thread_local std::unordered_map<int64_t, std::string> known;
  auto [entry, is_new] = known.try_emplace(ir.integer(ir.int_value(id)).value_or(0));
  if (!is_new || entry->first <= 0) return entry->second;
  auto name_of = ffi::Function::GetGlobal("target.llvm_get_intrinsic_name");
  auto number_of = ffi::Function::GetGlobal("target.llvm_lookup_intrinsic_id");
  // LLVM does not check the number that it is asked about. This intrinsic is the last in its table.
  if (name_of && number_of && entry->first <= (*number_of)("llvm.xcore.waitevent").cast<int64_t>()) {
    entry->second = (*name_of)(entry->first).cast<std::string>();
  }
  return entry->second;
}

struct Application {
  Node operand = nullptr;
  Callee kind = Callee::kLibrary;
  std::string_view name;  // Only where it makes a difference to `library_cost`.
};

// The last pass writes rsqrt, sigmoid, tanh and tan out in terms of other routines. This finds the one call that
// such a formula was.
inline Application written_out(const Layout& ir, Node expr) {
  using enum Kind;
  auto is = [&](Node node, double value) {
    if (ir.kind(node) == kBroadcast) node = ir.broadcast_value(node);
    return ir.kind(node) == kFloat && ir.float_value(node) == value;
  };
  auto after = [&](Node node, Kind kind, double first) {
    return ir.kind(node) == kind && is(ir.a(node), first) ? ir.b(node) : nullptr;
  };
  auto operand = [&](Node call, std::string_view name) {
    return has_any(routine(ir, call), {name}) && ir.call_args(call).size() == 2 ? ir.call_args(call)[1] : nullptr;
  };
  if (Node below = after(expr, kDiv, 1)) {
    if (Node root = operand(below, "sqrt")) return {root, Callee::kInstruction};
    return {after(operand(after(below, kAdd, 1), "exp"), kSub, 0)};
  }
  if (ir.kind(expr) == kDiv) {
    Node sine = operand(ir.a(expr), "llvm.sin");
    return {sine && operand(ir.b(expr), "llvm.cos") ? sine : nullptr, Callee::kLibrary, "tan"};
  }
  if (ir.kind(expr) != kSelect || ir.kind(ir.select_true(expr)) != kDiv) return {};
  return {after(operand(after(ir.a(ir.select_true(expr)), kSub, 1), "exp"), kMul, -2)};
}

// Before a function `is_legalized`, a call of `expf` by name is the author's own, and counts as any other call.
inline Callee classify(const Layout& ir, Node call, bool is_legalized) {
  if (ir.kind(ir.call_op(call)) != Kind::kOp) return Callee::kOpaque;
  std::string_view name = view(ir.op_name(ir.call_op(call)));
  name.remove_prefix(name.find('.') + 1);
  if (std::optional<Callee> found = mathematics(name)) return *found;
  Nodes args = ir.call_args(call);
  Node first = args.size() ? args[0] : nullptr;
  if (name.starts_with("call_llvm_")) return llvm_intrinsic(routine(ir, call));
  if (name == "dp4a" || has_any(ir.string(first), {"__dp4a", "_dpbf16ps_", "_bfdot_"})) return Callee::kDot;
  if (name == "call_pure_extern" || name == "call_extern") {
    std::optional<Callee> found = c_mathematics(ir.string(first));
    return !found ? Callee::kOpaque : is_legalized ? *found : Callee::kPlumbing;
  }
  bool is_plumbing =
      ir.string(first) == "__tvm_set_device" ||
      is_among(name, {"address_of", "assume", "buffer_data", "buffer_offset", "get_active_lane_mask", "if_then_else",
                      "ignore_loop_partition", "isnullptr", "likely", "prefetch", "reinterpret", "tvm_access_ptr",
                      "tvm_context_id", "tvm_static_handle", "tvm_storage_sync", "tvm_thread_invariant",
                      "tvm_throw_last_error", "tvm_tuple", "type_annotation", "undef", "vscale"}) ||
      has_any(name, {"_byte_offset", "Workspace", "tvm_stack_", "tvm_struct_", "tvm_warp_", "vector", "__shfl",
                     "activemask", "_commit_group", "_wait_", "barrier", "fence", "_profile_intrinsic"});
  return is_plumbing ? Callee::kPlumbing : Callee::kOpaque;
}

}  // namespace tircost
