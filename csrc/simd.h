// Loads, reductions and small tools on the vectors of isa.h.
#pragma once

#include <utility>

#include "isa.h"
#include "team.h"

namespace lorgnette {
namespace {

template <class T>
INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T>
INLINE T greater(T a, T b) { return a > b ? a : b; }

template <class T>
INLINE T* row(Rows<T> rows, int64_t index) { return rows.data + index * rows.stride; }
template <class T>
INLINE const T* choose(PerRow<T> from, int index) { return from.choices[from.slots ? from.slots[index] : 0]; }

// Calls `body` with n, 1 to Most, as a compile-time constant, so that a tile's accumulators stay in registers.
template <int Most, class Body>
INLINE void with_constant(int n, Body body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body(std::integral_constant<int, Most>{});
}
#define VALUE(constant) decltype(constant)::value

template <class V = F>
INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}
template <class V>
INLINE void store(void* to, V v) { memcpy(to, &v, sizeof v); }

// Only the first `count` lanes, which may be none or more than all.
INLINE F load(const float* from, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  float lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}
INLINE void store(float* to, F v, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

INLINE F splat(float x) { return x - F{}; }
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
INLINE F abs(F x) { return (F)((I)x & 0x7FFFFFFF); }

// Like the instructions, max and min return their second argument if either is NaN, so this lets NaN through.
INLINE F clamp(F x, float limit) { return min(splat(limit), max(splat(-limit), x)); }

// Compares bit patterns, under which NaN is the largest: a poisoned row stays poisoned through quantization.
INLINE F larger_magnitude(F magnitude, F x) { return (F)((I)magnitude > (I)abs(x) ? (I)magnitude : (I)abs(x)); }

template <size_t... Lane>
constexpr I lane_numbers(std::index_sequence<Lane...>) { return I{Lane...}; }
constexpr I kLaneNumbers = lane_numbers(std::make_index_sequence<kLanes>{});

// Exchanges lanes that lie `Distance` apart.
template <int Distance, class V, size_t... Lane>
INLINE V exchange(V v, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, I{(Lane ^ Distance)...});
#endif
}
template <int Distance, class V>
INLINE V exchange(V v) { return exchange<Distance>(v, std::make_index_sequence<kLanes>{}); }

template <int Distance = kLanes / 2, class V, class Combine>
INLINE auto reduce(V v, Combine combine) {
  if constexpr (Distance == 0) return v[0];
  else return reduce<Distance / 2>(combine(v, exchange<Distance>(v)), combine);
}
template <class V>
INLINE auto sum_of(V v) { return reduce(v, [](V a, V b) { return a + b; }); }
INLINE float max_of(F v) { return reduce(v, [](F a, F b) { return max(a, b); }); }
INLINE float largest_magnitude(F v) { return reduce(v, [](F a, F b) { return larger_magnitude(a, b); }); }

constexpr float kLog2e = 1.44269504f;
constexpr float kLeastExponent = -80;  // far enough from subnormals, which are slow, for products too

// 2^x to 2e-7, for x up to 127. It is exactly 1 at 0.
INLINE F exp2(F x) {
  x = max(splat(kLeastExponent), x);
  F f = fraction(x), y = splat(1.8671301e-3f);
  y = fma(y, f, splat(9.0170307e-3f));
  y = fma(y, f, splat(5.5799913e-2f));
  y = fma(y, f, splat(2.4016444e-1f));
  y = fma(y, f, splat(6.9315131e-1f));
  return times_two_to_floor(fma(y, f, splat(1)), x);
}

INLINE Halves to_halves(F x) { return narrow(clamp(x, 65504)); }

void to_half(const float* from, Half* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, to_halves(load(from + i)));
}

// sum[r][v] += a[r][k] * b[v][k], one k after another whatever the tile's size. `ahead` of b is fetched meanwhile.
template <int R, int V>
INLINE void float_tile(F (&sum)[R][V], const float* a, int64_t a_stride, const Half* const* b, int64_t b_stride,
                       int depth, int64_t ahead) {
  for (int k = 0; k < depth; ++k) {
    F column[V];
    UNROLL for (int v = 0; v < V; ++v) {
      column[v] = widen(load<Halves>(b[v] + k * b_stride));
      prefetch(b[v] + k * b_stride + ahead);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      F factor = splat(a[r * a_stride + k]);
      UNROLL for (int v = 0; v < V; ++v) sum[r][v] = fma(factor, column[v], sum[r][v]);
    }
  }
}

}  // namespace
}  // namespace lorgnette
