// Measures stores: their counts, strides and footprints, as the rows of four tables.
#pragma once

#include <tvm/ffi/container/map.h>

#include <ranges>
#include <unordered_map>

#include "memory.h"
#include "table.h"

namespace tircost {

constexpr double kLargestExact = 9007199254740992.0;  // 2^53

inline bool in_doubt(Guards guards) { return std::ranges::any_of(guards, &Form::doubts); }

inline void count_executions(Counter& counter, Store& store) {
  Int held[kDeepest];
  std::span<Int> extents(held, store.nest.size());
  double iterations = 1;
  for (size_t i = 0; i < extents.size(); ++i) iterations *= extents[i] = store.nest[i]->extent;
  std::optional<double> counted = counter.iterations(extents, store.guards, kData);
  store.executions = counted.value_or(iterations);
  bool certain = !store.uncertain && !in_doubt(store.guards);
  store.never = store.executions == 0 && (certain || counter.iterations(extents, store.guards, kData | kGuessed) == 0);
  store.exact = store.never || (counted && certain && store.executions <= kLargestExact);
}

class Tabulator {
 public:
  explicit Tabulator(double line_bytes) : line_bytes_(line_bytes) {}

  // The store must have been located and counted. Returns its row.
  size_t add(Algebra& algebra, Counter& counter, const Store& store, size_t candidate) {
    add_store(algebra, counter, store, candidate);
    return stores_.rows - 1;
  }

  // The buffers of the store that was added last, whose rows of accesses are the last too.
  std::span<const Access* const> buffers() const { return used_; }
  size_t accesses() const { return accesses_.rows; }
  size_t stores() const { return stores_.rows; }

  ffi::Map<ffi::String, ffi::Any> finish() const {
    return {{"stores", stores_.finish()}, {"loops", loops_.finish()},   {"accesses", accesses_.finish()},
            {"levels", levels_.finish()}, {"names", ffi::Bytes(names_)}};
  }

 private:
  // Names are joined by NUL, and tables hold their positions.
  int name(std::string_view text) {
    auto [entry, added] = name_ids_.try_emplace(text, name_ids_.size());
    if (added) {
      std::ranges::replace_copy(text, std::back_inserter(names_), '\0', '?');
      names_.push_back('\0');
    }
    return entry->second;
  }

  static bool can_fail(const Form& guard) { return guard.range.lo < 0; }

  static void count_index_work(const Form& index, Work& work) {
    work.total[kOnIntegers + kAddSub] += std::max<int>(index.terms.size() + (index.constant != 0) - 1, 0);
    for (auto [atom, factor] : index.terms) {
      work.total[kOnIntegers + kMultiply] += std::abs(factor) != 1;
      if (atom->op == Op::kVariable || atom->op == Op::kUnknown) continue;
      work.total[kOnIntegers + kDivMod] += atom->op == Op::kDigit ? (atom->d > 1) + (atom->m > 0) : 0;
      count_index_work(atom->a, work);
      count_index_work(atom->b, work);
    }
  }

  void find_digits(const Form& form) {
    for (Term term : form.terms) {
      if (term.atom->op != Op::kDigit || std::ranges::count(digits_, term.atom)) continue;
      digits_.push_back(term.atom);
      find_digits(term.atom->a);
    }
  }

  // A guard that only bounds a sum of loops from above cuts short the last run of each, as at a ragged tile.
  void find_tails(const Store& store) {
    tails_.clear();
    for (Int extent : extents_) tails_.push_back({extent, 0});
    auto counts_up = [](Term term) { return term.factor < 0 && term.atom->range.lo == 0; };
    for (const Form& guard : store.guards) {
      if (!can_fail(guard) || guard.doubts || guard.constant < 0 || !std::ranges::all_of(guard.terms, counts_up)) continue;
      terms_.assign(guard.terms.begin(), guard.terms.end());
      std::ranges::sort(terms_, {}, &Term::factor);
      Int left = guard.constant + 1;
      double runs = 1;
      for (auto [atom, factor] : terms_) {
        Int whole = atom->range.size(), last = std::min(whole, ceil_div(left, -factor));
        bool is_loop = atom->op == Op::kVariable && size_t(atom->d) < tails_.size();
        if (is_loop && last < tails_[atom->d].extent) tails_[atom->d] = {last, 1 / runs};
        left += (last - 1) * factor;
        runs = (runs - 1) * whole + last;
      }
    }
  }

  void add_store(Algebra& algebra, Counter& counter, const Store& store, size_t candidate) {
    extents_.clear();
    double iterations = 1;
    for (const Loop* loop : store.nest) {
      extents_.push_back(loop->extent);
      iterations *= loop->extent;
    }
    bool exact = store.exact;
    size_t first_access = accesses_.rows, first_loop = loops_.rows;
    used_.clear();
    Work indexing;
    digits_.clear();
    for (const Access& access : store.accesses) {
      for (const Form& index : access.simple_indices) count_index_work(index, indexing);
      if (&*std::ranges::find(store.accesses, access.named, &Access::named) != &access) continue;
      exact &= add_access(algebra, counter, store, access);
    }
    find_tails(store);
    for (int loop = int(store.nest.size()) - 1; loop >= -1; --loop) add_loop(store, loop);

    const double *floats = store.work.total, *integers = floats + kOnIntegers;
    bool continues = last_.candidate == candidate && last_.kernel == store.kernel;
    size_t in_common = continues ? loops_in_common(last_.nest, store.nest) : 0;
    if (continues) stores_.last_cell() = in_common;
    kernels_ += !continues;
    last_ = {candidate, store.kernel, store.nest};
    stores_.add({
        {"kernel", kernels_},
        {"loops_in_common", in_common},
        {"candidate", candidate},
        {"nest", store.kernel},
        {"block_name", name(store.block)},
        {"on_threads", store.on_threads},
        {"depth", store.nest.size()},
        {"first_loop", first_loop},
        {"first_access", first_access},
        {"executions", store.executions},
        {"nest_iterations", store.empty_loop ? 0 : iterations},
        {"exact", exact},
        {"untimed", store.untimed},
        {"tensorized", store.tensorized},
        {"by_warpgroup", store.by_warpgroup},
        {"is_init", store.is_init},
        {"lanes", store.lanes},
        {"guards", std::ranges::count_if(store.guards, can_fail) + store.lost_guards},
        {"test_operations", store.work.in_tests},
        {"is_call", store.is_call},
        {"opaque", store.opaque},
        {"max_unroll_step", store.max_unroll_step},
        {"float_addsub", floats[kAddSub]},
        {"float_mul", floats[kMultiply]},
        {"float_divmod", floats[kDivMod]},
        {"float_cmp", floats[kCompare]},
        {"float_math", floats[kMath]},
        {"float_other", floats[kOtherCall]},
        {"float_mad", floats[kMultiplyAdd]},
        {"int_addsub", integers[kAddSub]},
        {"int_mul", integers[kMultiply]},
        {"int_divmod", integers[kDivMod]},
        {"int_cmp", integers[kCompare]},
        {"int_math", integers[kMath]},
        {"int_other", integers[kOtherCall]},
        {"int_mad", integers[kMultiplyAdd]},
        {"bool_ops", floats[kBoolean]},
        {"selects", floats[kSelection]},
        {"casts", floats[kConversion]},
        {"dots", floats[kDotProduct]},
        {"index_addsub", indexing.total[kOnIntegers + kAddSub]},
        {"index_mul", indexing.total[kOnIntegers + kMultiply]},
        {"index_divmod", indexing.total[kOnIntegers + kDivMod]},
        {"loops_in_common_with_next", 0},  // The next store fills this in.
    });
  }

  // Loop -1 stands for the function's body. Work is done in the innermost loop that its operands follow.
  void add_loop(const Store& store, int position) {
    Loop loop = position < 0 ? Loop{"", 1, kSerial} : *store.nest[position];
    Mask mine = position < 0 ? 0 : bit(position);
    auto is_here = [&](Mask follows) { return std::bit_floor(follows & kLoops) == mine; };
    Tail tail = position < 0 ? Tail{1, 0} : tails_[position];
    int own = 0, shared = 0;
    for (const Atom* digit : digits_) (digit->variables == mine ? own : shared) += is_here(digit->variables);
    int calls = 0, cost = 0;
    for (const LibraryCall& call : store.library_calls) {
      if (!is_here(call.follows)) continue;
      ++calls;
      cost += call.cost;
    }
    loops_.add({
        {"name", name(loop.name)}, {"extent", loop.extent}, {"kind", loop.kind}, {"auto_unrolled", loop.auto_unrolled},
        {"reduces", (store.reductions & mine) != 0}, {"branches", (store.conditions & mine) != 0},
        {"stages", loop.stages}, {"own_divisions", own}, {"shared_divisions", shared},
        {"library_calls", calls}, {"library_cost", cost}, {"copies_async", loop.copies_async},
        {"tail", tail.extent}, {"tail_share", tail.share},
    });
  }

  // Adds all of a store's accesses to one buffer as one row, and returns whether that row is exact.
  bool add_access(Algebra& algebra, Counter& counter, const Store& store, const Access& first) {
    const Buffer* named = first.named;
    double executions = store.executions;
    sites_.clear();
    sets_.clear();
    int reads = 0, writes = 0, moved = 0;
    bool counted = true, certain = !store.uncertain, indirect = false;
    Mask selecting = 0;
    for (const Access& access : store.accesses) {
      if (access.named != named) continue;
      ++(access.is_write ? writes : reads);
      moved += access.lanes;
      auto same = [&](const Access* other) { return std::ranges::equal(other->indices, access.indices); };
      auto seen = std::ranges::find_if(sites_, same);
      bool repeated = seen != sites_.end() && (*seen)->guards.data() == store.guards.data();
      if (seen == sites_.end()) find_digits(sites_.emplace_back(&access)->address);
      if (repeated) continue;
      Form address = declared_address(algebra, *access.buffer, access.indices);
      selecting |= access.selecting;
      indirect |= address.doubts & kData;
      certain &= !address.doubts && !in_doubt(access.guards);
      counted = counted && !indirect && counter.addresses(extents_, access.guards, address, sets_);
    }
    const Buffer& buffer = *sites_[0]->buffer;
    std::optional<double> unique = executions == 0 ? 0 : counted ? union_size(sets_) : std::nullopt;
    bool exact = (store.never && !indirect) || (unique && certain && *unique <= kLargestExact);
    double declared = 1;
    for (const Form& size : buffer.shape) declared *= std::max<Int>(size.constant, 0);
    double most = exact ? unique.value_or(0) : std::min({unique.value_or(declared), declared, executions * moved});
    if (store.is_raised) most = std::min({most, declared, std::ceil(executions * moved / first.tiles)});

    size_t first_level = levels_.rows;
    Footprint whole = add_levels(store, selecting, std::min<double>(most, buffer.real_size));
    if (!unique && !buffer.shrunk) most = whole.elements;
    auto [stride, innermost] = strides(store);
    if (!exact) stride = std::min(stride, std::max<Int>(buffer.real_size - 1, 1));
    bool scalar = is_scalar(*named);
    const Buffer& storage = *buffer.storage;
    accesses_.add({
        {"store", stores_.rows},
        {"name", name(named->name)},
        {"namesakes", std::ranges::count(used_, named->name, [](auto used) { return used->named->name; })},
        {"storage", storage.id},
        {"allocation", storage.text_id},
        {"scalar", scalar},
        {"first_level", first_level},
        {"warp_spread", warp_spread(store)},
        {"reads", reads},
        {"writes", writes},
        {"tile_pitch", store.tensorized ? step(sites_[0]->address, kLane) : 0},
        {"moved", moved},
        {"offset", sites_[0]->address.constant},
        {"element_lanes", buffer.lanes},
        {"element_bytes", buffer.element_bytes},
        {"scalar_bytes", std::max(buffer.element_bits / 8.0, 1.0)},
        {"space", storage.scope},
        {"stride", scalar ? 1 : stride},
        {"innermost_stride", scalar      ? 1
                             : innermost ? stride
                                         : 0},
        {"unique_elements", most * first.tiles},
        {"exact", exact},
        {"indirect", indirect},
        {"allocated", storage.allocated},
        {"allocation_depth", storage.depth},
        {"storage_bytes", storage.real_size * storage.element_bytes * storage.copies},
    });
    used_.push_back(&first);
    return exact;
  }

  // The smallest step of any site in the innermost loop that moves it, and whether that is the innermost loop.
  std::pair<Int, bool> strides(const Store& store) const {
    std::pair<Int, bool> best{kHuge, true};
    for (const Access* site : sites_) {
      int loop = std::bit_width(site->moving & kLoops) - 1;
      best = std::min(best, {loop < 0 ? 0 : step(site->address, loop), loop + 1 != int(store.nest.size())});
    }
    return {best.first, !best.second};
  }

  Footprint united(Mask running, double most) {
    const Buffer& buffer = *sites_[0]->buffer;
    double per_line = std::max(line_bytes_ / buffer.element_bytes, 1.0);
    Footprint sum;
    for (const Access* site : sites_) {
      Mask mine = running & site->moving;
      Footprint one = footprint(site->address, mine, parts_, per_line);
      double visits = site->lanes;
      each_bit(mine & kLoops, [&](int id) { visits *= extents_[id]; });
      double share = std::min(visits / one.elements, 1.0);
      sum = {sum.elements + std::min(one.elements, visits), sum.lines + std::ceil(one.lines * share),
             std::max(sum.run, one.run)};
    }
    // Sites that differ only by constants, as in a stencil, also fit in one slightly larger box.
    auto shifted = [&](const Access* site) { return site->address.same_terms(sites_[0]->address); };
    if (sites_.size() > 1 && std::ranges::all_of(sites_, shifted)) {
      for (size_t axis = 0; axis < std::min(buffer.shape.size(), sites_[0]->indices.size()); ++axis) {
        auto offset = [axis](const Access* site) { return site->simple_indices[axis].constant; };
        auto [low, high] = std::ranges::minmax(sites_ | std::views::transform(offset));
        if (high > low && buffer.real_strides[axis])
          parts_.push_back({std::abs(buffer.real_strides[axis]), high - low, {}});
      }
      Footprint box = footprint(sites_[0]->address, running & sites_[0]->moving, parts_, per_line);
      if (box.elements <= sum.elements) sum.elements = box.elements, sum.run = box.run;
      sum.lines = std::min(sum.lines, box.lines);
    }
    if (sum.elements > most) {
      sum.lines = std::max(std::ceil(sum.lines * most / sum.elements), std::ceil(most / per_line));
      sum.elements = most;
    }
    return {sum.elements, sum.lines * std::ceil(buffer.element_bytes / line_bytes_), std::min(sum.run, sum.elements)};
  }

  // Row k has the footprint of the innermost k loops, and the stride of the next one.
  Footprint add_levels(const Store& store, Mask selecting, double most) {
    Mask moves = 0, running = ~kLoops;
    for (const Access* site : sites_) moves |= site->moving;
    Footprint touched = united(running, most);
    for (int loop = int(store.nest.size()) - 1;; --loop) {
      Mask mine = loop < 0 ? 0 : bit(loop);
      Int stride = moves & mine ? kHuge : 0;
      for (const Access* site : sites_) {
        if (site->moving & mine) stride = std::min(stride, step(site->address, loop));
      }
      levels_.add({{"elements", touched.elements}, {"lines", touched.lines}, {"run", touched.run}, {"stride", stride},
                   {"moves", (moves & mine) != 0}, {"selects", (selecting & mine) != 0}});
      if (loop < 0) return touched;
      running |= mine;
      if (moves & mine) touched = united(running, most);
    }
  }

  // For one request of the first warp: the 32-byte sectors of global memory that it touches, or the most words
  // that it asks of one of the 32 banks of shared memory.
  int warp_spread(const Store& store) const {
    const Access& access = *sites_[0];
    Scope scope = access.buffer->storage->scope;
    int axes[kDeepest], count = 0;
    Mask threads = 0;
    for (LoopKind kind : {kThreadX, kThreadY, kThreadZ}) {
      for (size_t i = 0; store.on_threads && i < store.nest.size(); ++i) {
        if (store.nest[i]->kind == kind) threads |= bit(axes[count++] = i);
      }
    }
    if (scope > kShared || !(access.address.variables & threads)) return 1;
    std::vector<Term> terms;
    for (Term term : access.address.terms) {
      if (term.atom->variables & threads) terms.push_back(term);
    }
    Form address;
    address.terms = terms;
    Int values[kVariables] = {}, start = evaluate(address, values);
    double scale = access.buffer->element_bytes / (scope == kShared ? 4 : 32);
    int32_t units[kWarp];
    for (int32_t& unit : units) {
      unit = std::clamp<double>((evaluate(address, values) - start) * scale, -(1 << 30), 1 << 30);
      for (int id : std::span(axes, count)) {
        if (++values[id] < extents_[id]) break;
        values[id] = 0;
      }
    }
    if (!std::ranges::is_sorted(units)) std::ranges::sort(units);
    std::span<int32_t> distinct(units, std::ranges::unique(units).begin());
    int banks[32] = {};
    for (int32_t unit : distinct) ++banks[unit & 31];
    return scope == kShared ? std::ranges::max(banks) : distinct.size();
  }

  // Loops of the text are told apart by name and extent.
  static size_t loops_in_common(Nest a, Nest b) {
    auto same = [](const Loop* x, const Loop* y) {
      return x == y || (!x->recovered && !y->recovered && x->name == y->name && x->extent == y->extent);
    };
    return std::ranges::mismatch(a, b, same).in1 - a.begin();
  }

  struct Tail {
    Int extent;    // Of a loop's last run.
    double share;  // Of its runs that are so short.
  };

  struct {
    size_t candidate = -1;
    int kernel = -1;
    Nest nest;
  } last_;
  int kernels_ = 0;
  double line_bytes_;
  Table stores_, loops_, accesses_, levels_;
  std::string names_;
  std::unordered_map<std::string_view, int> name_ids_;
  // Scratch space, kept to save allocations.
  std::vector<Int> extents_;
  std::vector<Tail> tails_;
  std::vector<Term> terms_;
  std::vector<const Access*> sites_, used_;  // A store's distinct addresses in one buffer, and its buffers.
  std::vector<const Atom*> digits_;
  std::vector<Set> sets_;
  std::vector<Part> parts_;
};

}  // namespace tircost
