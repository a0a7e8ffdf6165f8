// Integer products whose sums have 16 bits.
//
// Such a `Dot` sums one group of inputs in the two halves of a lane. The low half gets the first
// two of every four codes, and the high half the other two. On the way a sum may wrap around, which
// does not change where it ends. But it must end within 16 bits, for any input.
//
// A matrix's product sees to that by dropping low bits.
//
// Attention's does so by limiting norms. By the
// Cauchy-Schwarz inequality, a half's sum is at most the product of the Euclidean norms of its
// codes on the two sides. So each group's scale is chosen to bound those norms, which leaves
// about 7.3 bits on each side.
#pragma once

#include "hadamard.h"

namespace lorgnette {
namespace {

// This is 31 * sqrt(32). The Hadamard transform turns a lone outlier into 64 values of one
// magnitude, whose errors would add up. With this norm they become exactly 31.
constexpr float kMaxNorm = 175.3625f;
// Rounding moves each of a half's 32 codes by up to 0.5, and so their norm by up to sqrt(8).
constexpr float kMaxRoundedNorm = kMaxNorm + 2.83f;
static_assert(kGroupSize == 64 && kMaxRoundedNorm * kMaxRoundedNorm < INT16_MAX);

// Returns the half, 0 or 1, that the code at this place of a group is summed in.
constexpr int half_of_code(int place) {
  return place % kCodesPerLane / 2;
}

// Returns the factor, at least 1, by which a scale must grow if codes have this squared norm in it.
INLINE Floats scale_growth(Floats squared_norm) {
  return max(splat(1), sqrt(squared_norm * (1 / (kMaxNorm * kMaxNorm))));
}

// Returns `scale`, raised if the codes of a group would otherwise have too large a norm. The values
// are divided by the scale before they are squared, so that their squares cannot overflow.
//
// Each of four successive vectors goes to its own byte of the lanes (`join_codes` in quantize.h).
INLINE float scale_for_norm(const float* group, float scale) {
  Floats inverse_scale = splat(1 / scale);
  Floats squares[2] = {};
  UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    Floats codes = load(group + i * kLanes) * inverse_scale;
    squares[half_of_code(i)] = fma(codes, codes, squares[half_of_code(i)]);
  }
  float squared_norm = max(reduce_sum(squares[0]), reduce_sum(squares[1]));
  return scale * scale_growth(splat(squared_norm))[0];
}

// Returns what one half of a sum starts from, if its codes on the broadcast side add up to
// `code_sum`. That cancels the offset of the other side, and what the dropped bits hold on average.
template <class Product>
INLINE uint16_t initial_half(int16_t code_sum) {
  constexpr int kUnit = 1 << Product::kDroppedBits;
  // A product is more often even than odd. So the low bits of a pair of products are not spread
  // evenly, and their mean is a little below the middle of their range. This formula gives the mean
  // over all codes, as counting them confirms for up to four bits.
  constexpr float kMeanDroppedOfPair = (kUnit - 1) * (0.5f - 0.25f / kUnit);
  constexpr int kMeanDropped = kGroupSize / kCodesPerLane * kMeanDroppedOfPair;
  int correction = kMeanDropped - Product::kLaneOffset * code_sum;
  return (correction + kUnit / 2) >> Product::kDroppedBits;
}

// Takes the signed sums of both halves' codes as low + high * 2^16, and returns both initial
// halves.
template <class Product>
INLINE int32_t initial_short_sums(uint32_t code_sums) {
  int16_t low = code_sums;
  int16_t high = (code_sums - low) >> 16;
  return initial_half<Product>(low) | uint32_t(initial_half<Product>(high)) << 16;
}

}  // namespace
}  // namespace lorgnette
