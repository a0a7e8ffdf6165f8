// The integer products of AVX2. Most start with vpmaddubsw, which multiplies unsigned by signed
// bytes, adds pairs of products in 16 bits, and saturates if they do not fit.
#pragma once

#include "isa_avx_common.h"

namespace lorgnette {
namespace {

INLINE __m256i multiply_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

// Adds the two 16-bit halves of each lane, and multiplies their sum by `factor`.
INLINE Ints add_halves(__m256i shorts, int16_t factor = 1) {
  return (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(factor));
}

INLINE Ints add_shorts(Ints sum, __m256i shorts) {
  // With the intrinsic, GCC copies each sum to another register and back in every step.
  asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(shorts));
  return sum;
}

#define HAS_PAIR_PRODUCTS

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  // With an operator, GCC reorders the additions of successive steps and runs out of registers.
  Ints products = (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
  return sum;
}

// Sums that stay in 16 bits until their total is taken. That halves the multiplications.
struct ShortDot : FullRange {
  static constexpr bool kHasShortSums = true;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return add_shorts(sum, multiply_pairs(lanes, broadcast));
  }

  static INLINE Ints total(Ints sum) {
    return add_halves((__m256i)sum);
  }
};

// The weights have all 8 bits, so it is the inputs that keep a pair of products from saturating.
// That costs them a third of a bit on average.
//
// A pair then fills its 16 bits. Dropping the lowest four lets the 16 pairs of half a group be
// summed in 16 bits: once the offset has cancelled, they add up to at most 2 * 127 * 127 and a
// little rounding. That takes a shift, where widening each pair would take a second multiplication.
// It adds about 4% to the variance that rounding the codes has caused.
template <>
struct Dot<NumberFormat::fast> : ShortDot {
  static constexpr int kTileRows = 6;
  static constexpr int kLaneOffset = kLaneLimit;
  static constexpr bool kLimitsPairs = true;
  static constexpr int kDroppedBits = 4;
  static_assert((kLaneLimit + kLaneOffset) * kLargestPair <= INT16_MAX);
  static_assert(kGroupSize / kCodesPerLane <= 1 << kDroppedBits, "a group's sum must fit");

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return add_shorts(sum, _mm256_srai_epi16(multiply_pairs(lanes, broadcast), kDroppedBits));
  }

  static INLINE Ints total(Ints sum) {
    return add_halves((__m256i)sum, 1 << kDroppedBits);
  }
};

// Attention has small enough codes for its short sums to drop nothing.
struct AttentionDot : ShortDot {
  static constexpr bool kLimitsNorms = true;
  static constexpr int kTileRows = 6;
  static constexpr int kBroadcastLimit = 90;
  static constexpr int kLaneLimit = 90;
  static constexpr int kLaneOffset = kLaneLimit;
  static constexpr int kUnsignedLimit = kLaneLimit + kLaneOffset;
  static_assert(2 * kUnsignedLimit * kBroadcastLimit <= INT16_MAX, "a pair must not saturate");
};

// vpmaddubsw would saturate with 8 bits on both sides, and avoiding that costs a third instruction
// on the multipliers. Widening the weights to 16 bits is as quick, and leaves room for finer
// inputs.
template <>
struct Dot<NumberFormat::careful> : FullRange {
  static constexpr int kTileRows = 6;
  static constexpr int kBroadcastBytes = 2;
  static constexpr int kBroadcastLimit = 4095;  // More bits would gain nothing beside 8.
  static constexpr int kLaneOffset = 128;

  static INLINE Ints lanes_of_pass(Ints codes, int pass) {
    return pass == 0 ? codes & 0x00FF00FF : (Ints)_mm256_srli_epi16((__m256i)codes, 8);
  }

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return add_pair_products(sum, lanes, broadcast);
  }
};

// The table's values would saturate with an offset. So they stay signed, and their signs move to
// the other side, which keeps a pair of products within 2 * 127 * 127.
template <>
struct Dot<NumberFormat::table4> : FullRange {
  static constexpr int kTileRows = 4;
  static constexpr int kLaneOffset = 0;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    Ints with_both_signs = (Ints)_mm256_sign_epi8((__m256i)broadcast, (__m256i)lanes);
    Ints magnitudes = (Ints)_mm256_abs_epi8((__m256i)lanes);
    return sum + add_halves(multiply_pairs(magnitudes, with_both_signs));
  }
};

// A pair of products of 4-bit codes is at most 2 * 15 * 127, so a chunk's eight steps always fit.
template <>
struct Dot<NumberFormat::int4> : ShortDot {
  static constexpr int kTileRows = 4;  // Widening the codes needs more registers.
  static_assert(kChunkSize / kCodesPerLane * 2 * 15 * kLargestCode <= INT16_MAX);
};

}  // namespace
}  // namespace lorgnette
