// What keeps the sums of attention's products within 16 bits, on a level that has short sums.
//
// Its `Dot` sums one group of inputs in the two halves of a lane. The low half gets the first two
// of every four codes, and the high half the other two. By the Cauchy-Schwarz inequality, a half's
// sum is at most the product of the Euclidean norms of its codes on the two sides. So each group's
// scale is chosen to bound those norms. That leaves about 7.3 bits on each side, and is safe for
// any input. On the way a sum may wrap around, which does not change where it ends.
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
INLINE float scale_for_short_sums(const float* group, float scale) {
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

// Takes low + high * 2^16 for two small signed numbers. Returns each times `factor`, wrapped around
// in its own half as `Dot` holds it.
INLINE int32_t multiply_short_sums(uint32_t both, int factor) {
  uint32_t low = int16_t(both);
  uint32_t shifted_high = both - low;
  return ((low * factor) & 0xFFFF) | (shifted_high * factor);
}

}  // namespace
}  // namespace lorgnette
