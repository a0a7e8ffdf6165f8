// The 16-bit codes of careful attention, and the tile that multiplies them.
//
// A code stands for code * scale. x86 multiplies a pair of them in each lane at the rate at which
// it multiplies one float, and they need no conversion when they are read from the KV cache.
//
// A sum has only 32 bits, so each product's scales bound it:
//   Scores  A query's codes and a key's each have a norm of at most kLargestWideCode. By the
//           Cauchy-Schwarz inequality, their product is then at most its square, which is 2^30.
//   Values  A value's codes are each at most kLargestWideCode, and so is the sum of a chunk's
//           weights. That gives the same bound.
// Rounding adds a little to these, and the last bit has room for it.
#pragma once

#include "quantize.h"
#include "tiles.h"

namespace lorgnette {
namespace {

constexpr int kLargestWideCode = INT16_MAX;

// `add(sum, lanes, broadcast)` is one pass over a vector of `CodePair`s and a pair of inputs, which
// `lanes_of_pass` and `broadcast_of_pass` have put in its form.
#ifdef HAS_PAIR_PRODUCTS

struct WideDot {
  using Input = int16_t;
  using Sums = Ints;
  static constexpr int kPasses = 1;

  static INLINE void store_inputs(Input* to, Floats values, Floats inverse_scale) {
    using Codes = uint16_t __attribute__((vector_size(kLanes * sizeof(Input))));
    store(to, __builtin_convertvector(round_with_bias(values, inverse_scale), Codes));
  }

  static INLINE Ints lanes_of_pass(Ints pairs, int) {
    return pairs;
  }

  static INLINE Ints broadcast_of_pass(const Input* pair, int) {
    return splat_int(load<int32_t>(pair));
  }

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return add_pair_products(sum, lanes, broadcast);
  }

  static INLINE Floats total(Ints sum) {
    return to_floats(sum);
  }
};

#else

// The other levels multiply floats at least as fast as 16-bit integers. So the cache's codes are
// widened to floats, and the inputs are not rounded at all.
struct WideDot : FloatProduct {
  using Input = float;
  using Sums = Floats;
  static constexpr int kPasses = 2;

  static INLINE void store_inputs(Input* to, Floats values, Floats inverse_scale) {
    store(to, values * inverse_scale);
  }

  static INLINE Floats lanes_of_pass(Ints pairs, int pass) {
    Ints in_upper_half = pass == 0 ? (Ints)((Uints)pairs << 16) : pairs;
    return to_floats(in_upper_half >> 16);
  }

  static INLINE Floats broadcast_of_pass(const Input* pair, int pass) {
    return splat(pair[pass]);
  }

  static INLINE Floats total(Floats sum) {
    return sum;
  }
};

#endif

// Returns the scale that gives the codes of a query or a key the largest norm that they may have.
INLINE float wide_scale_by_norm(const float* x, int count) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    Floats values = load_partial(x + i, count - i);
    squares = fma(values, values, squares);
  }
  // Below this norm the squares lose their precision, and the codes could overflow. Above 1e19
  // the squares themselves overflow, and the scores become NaN.
  constexpr float kMinNorm = 1e-15f;
  return max(kMinNorm, __builtin_sqrtf(reduce_sum(squares))) * (1.f / kLargestWideCode);
}

// Returns the scale that gives the largest code to the largest of a value's channels.
INLINE float wide_scale_by_magnitude(const float* x, int count) {
  Floats magnitudes{};
  for (int i = 0; i < count; i += kLanes) {
    magnitudes = max_magnitude(magnitudes, load_partial(x + i, count - i));
  }
  return max(kMinScale, reduce_max_magnitude(magnitudes) * (1.f / kLargestWideCode));
}

// The vectors of `CodePair`s in a cache line.
constexpr int kVectorsPerLine = kCacheLineBytes / sizeof(Ints);

// Adds to sums[r][v] the products of the first 2 * num_pairs inputs of row r with the codes of
// vector v.
//
// The vectors fill whole cache lines, and those of pair k start at `lines[i] + k * stride`. Loading
// a line also prefetches the one that lies `prefetch_distance` further on.
template <int NumRows, int NumVectors>
INLINE void wide_tile(WideDot::Sums (&sums)[NumRows][NumVectors], Rows<const WideDot::Input> inputs,
                      const CodePair* const* lines, int64_t stride, int num_pairs,
                      int64_t prefetch_distance) {
  NO_UNROLL
  for (int k = 0; k < num_pairs; ++k) {
    UNROLL
    for (int pass = 0; pass < WideDot::kPasses; ++pass) {
      auto load_row = [&](int r) {
        return WideDot::broadcast_of_pass(row(inputs, r) + 2 * k, pass);
      };
      auto load_vector = [&](int v) {
        const CodePair* line = lines[v / kVectorsPerLine] + k * stride;
        if (pass == 0 && v % kVectorsPerLine == 0) {
          prefetch_to_l2(line + prefetch_distance);
        }
        return WideDot::lanes_of_pass(load<Ints>(line + v % kVectorsPerLine * kLanes), pass);
      };
      add_outer_product<WideDot>(sums, load_row, load_vector);
    }
  }
}

}  // namespace
}  // namespace lorgnette
