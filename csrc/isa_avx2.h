// The integer products of AVX2. All start with vpmaddubsw, which multiplies unsigned by signed
// bytes, adds pairs of products in 16 bits, and saturates if they do not fit.
#pragma once

#include "isa_avx_common.h"

namespace lorgnette {
namespace {

INLINE __m256i multiply_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

// Adds the two 16-bit halves of each lane.
INLINE Ints add_halves(__m256i shorts) {
  return (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

// With 7 bits on the unsigned side, a pair of products is at most 2 * 127 * 127, which fits. Giving
// both sides 7 bits would be quicker still, but fails the quality gate (docs/number-formats.md).
template <>
struct Dot<NumberFormat::fast> {
  static constexpr int kTileRows = 4;  // The steps of `add` need registers too.
  static constexpr int kLaneLimit = 63;
  static constexpr int kLaneOffset = 64;
  static constexpr int kUnsignedLimit = 127;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return sum + add_halves(multiply_pairs(lanes, broadcast));
  }
};

// Codes of 8 bits with an offset would saturate. So they stay signed, and their signs move to the
// other side, which again keeps a pair of products within 2 * 127 * 127.
template <>
struct Dot<NumberFormat::careful> {
  static constexpr int kTileRows = 4;
  static constexpr int kLaneLimit = kLargestCode;
  static constexpr int kLaneOffset = 0;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    Ints with_both_signs = (Ints)_mm256_sign_epi8((__m256i)broadcast, (__m256i)lanes);
    Ints magnitudes = (Ints)_mm256_abs_epi8((__m256i)lanes);
    return sum + add_halves(multiply_pairs(magnitudes, with_both_signs));
  }

  static INLINE Ints total(Ints sum) {
    return sum;
  }
};

// A pair of products of 4-bit codes is at most 2 * 15 * 127, so the eight steps of a chunk can be
// summed in 16 bits. Only their total is widened.
template <>
struct Dot<NumberFormat::int4> {
  static constexpr int kTileRows = 4;
  static_assert(kChunkSize / kCodesPerLane * 2 * 15 * kLargestCode <= INT16_MAX);

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    // With the intrinsic, GCC copies each sum to another register and back in every step.
    asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(multiply_pairs(lanes, broadcast)));
    return sum;
  }

  static INLINE Ints total(Ints sum) {
    return add_halves((__m256i)sum);
  }
};

}  // namespace
}  // namespace lorgnette
