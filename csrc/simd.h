// Loads, stores, reductions and other small tools on the vectors of isa.h.
//
// These are the compiler's vector types. Operators work lane by lane, a scalar operand is repeated
// in every lane, a comparison gives a mask, and `mask ? a : b` selects by lane. A cast between
// vectors keeps their bits, while `__builtin_convertvector` converts their values.
#pragma once

#include <cstring>
#include <utility>

#include "isa.h"

namespace lorgnette {
namespace {

constexpr int kCacheLineFloats = kCacheLineBytes / sizeof(float);

// These take the place of std::min and std::max, which a kernel may not use (see kernels.h). Like
// the versions for vectors, they return `b` if either value is NaN.
template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <class T>
INLINE T* row(Rows<T> rows, int64_t index) {
  return rows.data + index * rows.stride;
}

// Returns the rows from `first` on.
template <class T>
INLINE Rows<const T> rows_from(Rows<T> rows, int64_t first) {
  return {row(rows, first), rows.stride};
}

template <class T>
INLINE const T& weights_of_row(PerRow<T> weights, int index) {
  int slot = weights.slots ? weights.slots[index] : 0;
  return *weights.choices[slot];
}

// Calls `body` with min(count, Max), which must be at least 1, as a std::integral_constant. A
// tile's sums can stay in registers only if their number is known when it is compiled.
template <int Max, class Body>
INLINE void with_constant(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) {
      with_constant<Max - 1>(count, body);
      return;
    }
  }
  body(std::integral_constant<int, Max>{});
}

// Loads a value of any type from an address of any alignment.
template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Loads the first `count` lanes and sets the rest to zero. `count` is what remains of a row, so it
// may also be negative or more than kLanes.
INLINE Floats load_partial(const float* from, int count) {
  if (__builtin_expect(count >= kLanes, 1)) {
    return load(from);
  }
  float lanes[kLanes] = {};
  for (int i = 0; i < count; ++i) {
    lanes[i] = from[i];
  }
  return load(lanes);
}

// Stores the first `count` lanes. As above, `count` may be negative or more than kLanes.
INLINE void store_partial(float* to, Floats value, int count) {
  if (__builtin_expect(count >= kLanes, 1)) {
    store(to, value);
    return;
  }
  float lanes[kLanes];
  store(lanes, value);
  for (int i = 0; i < count; ++i) {
    to[i] = lanes[i];
  }
}

// A row of inputs is read in a burst and then worked on for long, so a hardware prefetcher would
// idle. The kernels prefetch this far ahead, which is usually in a later row.
constexpr int kInputPrefetchFloats = 2048;

// A prefetch never faults, so its address may lie past the end of an array.
INLINE void prefetch_to_l2(const void* address) {
  __builtin_prefetch(address, /*rw=*/0, /*locality=*/2);
}

INLINE void prefetch_to_l1(const void* address) {
  __builtin_prefetch(address, /*rw=*/0, /*locality=*/3);
}

INLINE void prefetch_for_writing(const void* address) {
  __builtin_prefetch(address, /*rw=*/1, /*locality=*/3);
}

// Repeats a value in every lane. Subtracting zero leaves every float as it is, so the compiler
// drops the subtraction. Adding zero would turn -0 into 0, and would have to be computed.
INLINE Floats splat(float x) {
  return x - Floats{};
}

INLINE Ints splat_int(int32_t x) {
  return x + Ints{};
}

INLINE Floats to_floats(Ints x) {
  return __builtin_convertvector(x, Floats);
}

INLINE Floats abs(Floats x) {
  return (Floats)((Ints)x & kFloatMagnitudeMask);
}

// The compiler makes one instruction of this loop.
INLINE Floats sqrt(Floats x) {
  Floats roots;
  for (int i = 0; i < kLanes; ++i) {
    roots[i] = __builtin_sqrtf(x[i]);
  }
  return roots;
}

// NaN passes through, because `x` is the second argument of both `max` and `min`.
INLINE Floats clamp(Floats x, float limit) {
  return min(splat(limit), max(splat(-limit), x));
}

// Returns the larger of `magnitude` and |x|. It compares their bits as integers, by which NaN is
// the largest. A row that holds NaN thus gets a scale of NaN, and quantizing does not hide it.
INLINE Floats max_magnitude(Floats magnitude, Floats x) {
  return (Floats)max((Ints)magnitude, (Ints)abs(x));
}

template <size_t... Lane>
constexpr Ints lane_indices(std::index_sequence<Lane...>) {
  return Ints{Lane...};
}

// The vector {0, 1, 2, ...}.
constexpr Ints kLaneIndices = lane_indices(std::make_index_sequence<kLanes>{});

template <int Distance, class Vector, size_t... Lane>
INLINE Vector swap_lanes(Vector x, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

// Swaps each lane i with lane i ^ Distance, where Distance is a power of two.
template <int Distance, class Vector>
INLINE Vector swap_lanes(Vector x) {
  return swap_lanes<Distance>(x, std::make_index_sequence<kLanes>{});
}

// Combines all lanes into one value, always in the same order.
template <int Distance = kLanes / 2, class Vector, class Combine>
INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return reduce<Distance / 2>(combine(x, swap_lanes<Distance>(x)), combine);
  }
}

template <class Vector>
INLINE auto reduce_sum(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

INLINE float reduce_max(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

INLINE float reduce_max_magnitude(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max_magnitude(a, b); });
}

// e^x is exp2(x * kLog2e).
constexpr float kLog2e = 1.44269504f;
// Arithmetic on subnormal floats is slow. 2^-80 is far enough above them that products with it do
// not become subnormal either.
constexpr float kMinExponent = -80;

// Returns 2^x with a relative error of 2e-7, for x up to 127. It is exactly 1 at 0.
INLINE Floats exp2(Floats x) {
  x = max(splat(kMinExponent), x);
  // A polynomial gives 2^f for the fraction f, and the whole part goes into the exponent.
  Floats f = fraction(x);
  Floats y = splat(1.8671301e-3f);
  y = fma(y, f, splat(9.0170307e-3f));
  y = fma(y, f, splat(5.5799913e-2f));
  y = fma(y, f, splat(2.4016444e-1f));
  y = fma(y, f, splat(6.9315131e-1f));
  y = fma(y, f, splat(1));
  return scale_by_exponent(y, x);
}

constexpr float kLargestHalf = 65504;

// Values beyond the range of a half become its largest value rather than infinity.
INLINE Halves to_halves(Floats x) {
  return narrow(clamp(x, kLargestHalf));
}

// `count` must be a multiple of kLanes.
void convert_to_halves(const float* from, Half* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, to_halves(load(from + i)));
  }
}

}  // namespace
}  // namespace lorgnette
