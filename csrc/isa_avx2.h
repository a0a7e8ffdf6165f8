// AVX2 with FMA and F16C: 16 registers of 8 lanes. isa.h describes what is defined here.
#pragma once

#include <immintrin.h>

#include "isa_common.h"

namespace lorgnette {
namespace {

constexpr int kLanes = 8;
// An integer tile has 4 x 2 sums, which leaves 8 of the 16 registers for weights, broadcast inputs
// and the intermediate values of `Dot`. A float tile needs only 3 besides its 6 x 2 sums.
constexpr int kTileRows = 4;
constexpr int kFloatTileVectors = 2;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using Uints = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Halves = Half __attribute__((vector_size(kLanes * sizeof(Half))));

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats max(Floats a, Floats b) {
  return _mm256_max_ps(a, b);
}

INLINE Floats min(Floats a, Floats b) {
  return _mm256_min_ps(a, b);
}

INLINE Floats widen(Halves x) {
  return _mm256_cvtph_ps((__m128i)x);
}

INLINE Halves narrow(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE Floats fraction(Floats x) {
  return x - _mm256_floor_ps(x);
}

INLINE Floats scale_by_exponent(Floats y, Floats x) {
  Ints exponent = (Ints)_mm256_cvtps_epi32(_mm256_floor_ps(x));
  Floats power_of_two = (Floats)((exponent + kFloatExponentBias) << kFloatMantissaBits);
  return y * power_of_two;
}

INLINE Bytes look_up(Bytes table, Bytes codes) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

// Multiplies unsigned by signed bytes, and returns the sum of the four products in each lane. The
// first step, vpmaddubsw, adds pairs of products in 16 bits and saturates if they do not fit.
INLINE Ints dot_bytes(__m256i unsigned_bytes, __m256i signed_bytes) {
  __m256i pairs = _mm256_maddubs_epi16(unsigned_bytes, signed_bytes);
  return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// With 7 bits on the unsigned side, a pair of products is at most 2 * 127 * 127, which fits. Giving
// both sides 7 bits would be quicker still, but fails the quality gate (docs/number-formats.md).
template <>
struct Dot<NumberFormat::fast> {
  static constexpr int kLaneLimit = 63;
  static constexpr int kLaneOffset = 64;
  static constexpr int kUnsignedLimit = 127;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return sum + dot_bytes((__m256i)lanes, (__m256i)broadcast);
  }
};

// Codes of 8 bits with an offset would saturate. So they stay signed, and their signs move to the
// other side, which again keeps a pair of products within 2 * 127 * 127.
template <>
struct Dot<NumberFormat::careful> {
  static constexpr int kLaneLimit = 127;
  static constexpr int kLaneOffset = 0;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    __m256i with_both_signs = _mm256_sign_epi8((__m256i)broadcast, (__m256i)lanes);
    __m256i magnitudes = _mm256_abs_epi8((__m256i)lanes);
    return sum + dot_bytes(magnitudes, with_both_signs);
  }

  static INLINE Ints total(Ints sum) {
    return sum;
  }
};

// A pair of products of 4-bit codes is at most 2 * 15 * 127, so the eight steps of a chunk can be
// summed in 16 bits. Only their total is widened.
template <>
struct Dot<NumberFormat::int4> {
  static_assert(kChunkSize / kCodesPerLane * 2 * 15 * kBroadcastLimit <= INT16_MAX);

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)lanes, (__m256i)broadcast);
    return (Ints)_mm256_add_epi16((__m256i)sum, pairs);
  }

  static INLINE Ints total(Ints sum) {
    return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
  }
};

}  // namespace
}  // namespace lorgnette
