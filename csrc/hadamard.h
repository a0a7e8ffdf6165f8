// The Hadamard transform of one group of 64 inputs, computed in registers.
//
// Both sides of a product go through this same orthogonal transform before they are rounded, as in
// QuaRot. That leaves their product unchanged. But an outlier is spread over its whole group, so it
// does not set a coarse scale for all the other values.
#pragma once

#include "simd.h"

namespace lorgnette {
namespace {

constexpr int kGroupVectors = kGroupSize / kLanes;

// The factors by which the inputs are multiplied before the transform.
//
// A Hadamard matrix alone would gather a constant input, such as white paper, into one outlier. The
// signs of these factors prevent that. They are a bent function of the index (the parity of its
// upper three bits AND its lower three), whose transform has the same magnitude everywhere.
struct HadamardFactors {
  float values[kGroupSize];

  constexpr HadamardFactors() : values() {
    constexpr float kNormalizer = 0.125f;  // 1 / sqrt(kGroupSize), which keeps a vector's length
    for (int i = 0; i < kGroupSize; ++i) {
      bool negative = __builtin_popcount((i >> 3) & i) % 2 == 1;
      values[i] = negative ? -kNormalizer : kNormalizer;
    }
  }
};
constexpr HadamardFactors kHadamardFactors;

// Runs the stages of the transform that pair lanes of one vector, from those Distance apart upward.
// Each stage replaces a pair (a, b) by (a + b, a - b).
template <int Distance = 1>
INLINE Floats hadamard_within_vector(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    Floats signs = (kLaneIndices & Distance) ? splat(-1) : splat(1);
    return hadamard_within_vector<Distance * 2>(fma(x, signs, swap_lanes<Distance>(x)));
  }
}

// Multiplies a group in place by the Hadamard matrix, whose entries are 1 and -1.
INLINE void butterflies(Floats (&group)[kGroupVectors]) {
  UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    group[i] = hadamard_within_vector(group[i]);
  }
  // The remaining stages pair whole vectors.
  UNROLL
  for (int distance = 1; distance < kGroupVectors; distance *= 2) {
    UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      if ((i & distance) == 0) {
        Floats a = group[i];
        Floats b = group[i + distance];
        group[i] = a + b;
        group[i + distance] = a - b;
      }
    }
  }
}

INLINE void apply_hadamard_factors(Floats (&group)[kGroupVectors]) {
  UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    group[i] *= load(kHadamardFactors.values + i * kLanes);
  }
}

// Transforms a group in place.
INLINE void hadamard(Floats (&group)[kGroupVectors]) {
  apply_hadamard_factors(group);
  butterflies(group);
}

INLINE void inverse_hadamard(Floats (&group)[kGroupVectors]) {
  butterflies(group);
  apply_hadamard_factors(group);
}

}  // namespace
}  // namespace lorgnette
