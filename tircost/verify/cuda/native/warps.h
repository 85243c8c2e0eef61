// What a warp does together: votes, shuffles and wmma.
#pragma once

inline void __syncwarp(unsigned mask = ~0u) { simt::warp_barrier(mask); }
inline unsigned __activemask() { return simt::active_mask(); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return simt::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return simt::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return simt::ballot(mask, !vote) == 0; }

#define SIMT_SHUFFLE(name, kind)                                      \
  template <class T>                                                  \
  T name(unsigned mask, T value, int operand, int width = 32) {       \
    simt::shuffle(simt::kind, mask, &value, sizeof value, operand, width); \
    return value;                                                     \
  }
SIMT_SHUFFLE(__shfl_sync, FROM_LANE)
SIMT_SHUFFLE(__shfl_up_sync, UP)
SIMT_SHUFFLE(__shfl_down_sync, DOWN)
SIMT_SHUFFLE(__shfl_xor_sync, XOR)

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class T> struct Element;
template <> struct Element<half> { static constexpr simt::Type type = simt::F16; };
template <> struct Element<nv_bfloat16> { static constexpr simt::Type type = simt::BF16; };
template <> struct Element<float> { static constexpr simt::Type type = simt::F32; };
template <> struct Element<signed char> { static constexpr simt::Type type = simt::S8; };
template <> struct Element<unsigned char> { static constexpr simt::Type type = simt::U8; };
template <> struct Element<int> { static constexpr simt::Type type = simt::S32; };

template <class Use, int m, int n, int k, class T, class Layout = void>
struct fragment : simt::Tile {
  static_assert(k == 16 && m * n == 256 && m >= 8 && n >= 8, "wmma has no such shape");
  using element_type = T;
  static constexpr simt::Type type = Element<T>::type;
  static constexpr int rows = __is_same(Use, matrix_b) ? k : m;
  static constexpr int columns = __is_same(Use, matrix_a) ? k : n;
  static constexpr layout_t layout = __is_same(Layout, col_major) ? mem_col_major : mem_row_major;

  float x[8];  // A lane's own sums, which only wgmma uses.
};

template <class F, class T>
void fill_fragment(F& tile, const T& value) {
  simt::fill_tile(tile, F::type, F::rows * F::columns, value);
  for (float& each : tile.x) each = value;
}

template <class F>
void load_matrix_sync(F& tile, const typename F::element_type* from, unsigned stride, layout_t layout = F::layout) {
  simt::load_tile(tile, F::type, F::rows, F::columns, from, stride, layout == mem_col_major);
}

template <class F>
void store_matrix_sync(typename F::element_type* to, const F& tile, unsigned stride, layout_t layout) {
  simt::store_tile(tile, F::type, F::rows, F::columns, to, stride, layout == mem_col_major);
}

template <class C, class A, class B>
void mma_sync(C& d, const A& a, const B& b, const C& c) {
  simt::multiply_tiles(d, a, b, c, C::type, C::rows, C::columns, A::columns);
}

}  // namespace nvcuda::wmma
