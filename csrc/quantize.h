// Floats to 8-bit codes, and the products of codes.
//
// Both sides of a product are first turned by the same orthogonal matrix, a group at a time. The product is unchanged,
// but an outlier is spread over its group and no longer sets the step for everything else.
#pragma once

#include "simd.h"

namespace lorgnette {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr int kGroupSteps = kGroup / 4;
constexpr int kPanelGroupBytes = kGroup * 2 * kLanes;

// A Hadamard matrix alone would gather a constant input, such as white paper, into one outlier.
// These signs, a bent function of the index, make its transform perfectly flat instead.
struct Signs {
  float value[kGroup];
  constexpr Signs() : value() {
    for (int i = 0; i < kGroup; ++i) value[i] = __builtin_popcount(i >> 3 & i) % 2 ? -0.125f : 0.125f;
  }
};
constexpr Signs kSigns;

template <int Distance = 1>
INLINE F butterflies(F v) {
  if constexpr (Distance == kLanes) return v;
  else return butterflies<Distance * 2>(fma(v, (kLaneNumbers & Distance) ? splat(-1) : splat(1), exchange<Distance>(v)));
}

INLINE void turn_group(F (&v)[kGroupVectors]) {
  UNROLL for (int i = 0; i < kGroupVectors; ++i) v[i] = butterflies(v[i] * load(kSigns.value + i * kLanes));
  UNROLL for (int distance = 1; distance < kGroupVectors; distance *= 2)
    UNROLL for (int i = 0; i < kGroupVectors; ++i)
      if (!(i & distance)) {
        F a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
      }
}

// Codes stand for code * scale. A product starts from `start`, which cancels the offset of the other side.
struct Scaling {
  float scale;
  int32_t start;
};

// Turns `width` floats, padded with zeros, and codes them with one scale. Group g goes to codes + g * stride.
// The floats are first multiplied by `factors`, if given. A scale for `Lanes` fits the upper half of a float.
template <bool Fast, bool Lanes = false>
INLINE Scaling quantize(const float* x, const float* factors, int width, float* turned, int8_t* codes, int64_t stride) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  int groups = ceil_div(width, kGroup);
  F magnitude{};
  for (int g = 0; g < groups; ++g) {
    F v[kGroupVectors];
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      int at = g * kGroup + i * kLanes;
      v[i] = load(x + at, width - at);
      if (factors) v[i] *= load(factors + at);
    }
    turn_group(v);
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      magnitude = larger_magnitude(magnitude, v[i]);
      store(turned + g * kGroup + i * kLanes, v[i]);
    }
  }
  float scale = greater(1e-30f, largest_magnitude(magnitude) / (Lanes ? Dot<Fast>::kLaneLimit : kBroadcastLimit));
  if (Lanes && scale == scale) store(&scale, (load<uint32_t>(&scale) + 0xFFFF) & 0xFFFF0000);
  F inverse = splat(1 / scale);
  U total{};
  for (int g = 0; g < groups; ++g)
    UNROLL for (int i = 0; i < kGroupVectors; ++i) {
      U code = (U)fma(load(turned + g * kGroup + i * kLanes), inverse, splat(kRound)) - kRoundBits;
      total += code;
      store(codes + g * stride + i * kLanes, __builtin_convertvector(code, Bytes));
    }
  return {scale, int32_t(sum_of(total) * -Dot<Fast>::kOffset)};
}

// Codes one row into lane `lane` (of 2 * kLanes) of a panel. `scratch` holds twice the padded width.
template <bool Fast>
float quantize_into_panel(const float* x, int width, float* scratch, int8_t* panel, int lane) {
  int depth = round_up(width, kGroup);
  auto codes = reinterpret_cast<int8_t*>(scratch + depth);
  float scale = quantize<Fast, true>(x, nullptr, width, scratch, codes, kGroup).scale;
  for (int i = 0; i < depth; ++i) codes[i] += Dot<Fast>::kOffset;
  for (int step = 0; step < depth / 4; ++step) memcpy(panel + (step * 2 * kLanes + lane) * 4, codes + step * 4, 4);
  return scale;
}

// Adds the products of one group: a panel's two vectors with R rows of codes. `Ahead` of the panel is fetched meanwhile.
template <bool Fast, int RowBytes, int StepBytes, int Ahead = 0, int R>
INLINE void integer_tile(I (&sum)[R][2], const int8_t* panel, const int8_t* codes) {
#pragma GCC unroll 1
  for (int step = 0; step < kGroupSteps; ++step, panel += 2 * sizeof(I)) {
    I lanes[2] = {load<I>(panel), load<I>(panel + sizeof(I))};
    if (Ahead) UNROLL for (size_t at = 0; at < 2 * sizeof(I); at += 64) prefetch(panel + at + Ahead);
    UNROLL for (int r = 0; r < R; ++r) {
      I broadcast = I{} + load<int32_t>(codes + r * RowBytes + step * StepBytes);
      UNROLL for (int v = 0; v < 2; ++v) sum[r][v] = Dot<Fast>::add(sum[r][v], lanes[v], broadcast);
    }
  }
}

}  // namespace
}  // namespace lorgnette
