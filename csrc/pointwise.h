// Norms, activations and rotary positions.
#pragma once

#include "simd.h"

namespace lorgnette {
namespace {

// 1 + 2^x, kept finite.
INLINE F one_plus_exp2(F x) { return exp2(min(splat(100), x)) + 1; }

INLINE F soft_cap(F x, float cap) { return cap - 2 * cap / one_plus_exp2(x * (2 * kLog2e / cap)); }

INLINE F activate(F x, Activation activation, float cap) {
  switch (activation) {
    case Activation::silu:
      return x / one_plus_exp2(x * -kLog2e);
    case Activation::gelu_tanh: {  // (1 + tanh(u)) / 2 is the logistic function of 2u
      constexpr float slope = -2 * 0.79788456f * kLog2e;
      return x / one_plus_exp2(x * fma(x * x, splat(slope * 0.044715f), splat(slope)));
    }
    case Activation::gelu: {  // erfc to 1.5e-7: Abramowitz and Stegun, formula 7.1.26
      F t = 1 / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1)), y = splat(1.061405429f);
      y = fma(y, t, splat(-1.453152027f));
      y = fma(y, t, splat(1.421413741f));
      y = fma(y, t, splat(-0.284496736f));
      y = fma(y, t, splat(0.254829592f));
      F tail = 0.5f * y * t * exp2(x * x * (-0.5f * kLog2e));
      return x * (x > 0 ? 1 - tail : tail);
    }
    case Activation::soft_cap:
      return soft_cap(x, cap);
    default:
      return x;
  }
}

INLINE void normalize(const Norm& norm, const float* x, float* out, const float* residual = nullptr) {
  int width = norm.width;
  float mean = 0;
  if (norm.centred) {
    F sum{};
    for (int i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
    mean = sum_of(sum) / width;
  }
  F squares{};
  for (int i = 0; i < width; i += kLanes) {
    F centred = kLaneNumbers < width - i ? load(x + i, width - i) - mean : F{};
    squares = fma(centred, centred, squares);
  }
  float inverse = 1 / __builtin_sqrtf(sum_of(squares) / width + norm.eps);
  for (int i = 0; i < width; i += kLanes) {
    F y = fma((load(x + i, width - i) - mean) * inverse, load(norm.weight + i), load(norm.bias + i));
    store(out + i, residual ? y + load(residual + i, width - i) : y, width - i);
  }
}

void norm(const NormOp& op, Arena& arena) {
  if (!arena.base) return;
  share(arena, op.rows, [&](int r) {
    normalize(*choose(op.norm, r), row(op.x, r), row(op.out, r), op.residual.data ? row(op.residual, r) : nullptr);
  });
}

// Channel i of a head turns with channel i + dim / 2.
void rotate(const RotateOp& op, Arena& arena) {
  if (!arena.base) return;
  int half = op.dim / 2;
  share(arena, op.rows, [&](int r) {
    for (int head = 0; head < op.heads; ++head) {
      float* x = row(op.x, r) + head * op.dim;
      if (op.norm.choices) normalize(*choose(op.norm, r), x, x);
      for (int i = 0; i < half; i += kLanes) {
        int n = half - i;
        F a = load(x + i, n), b = load(x + half + i, n);
        F cos = load(row(op.cos, r) + i, n), sin = load(row(op.sin, r) + i, n);
        store(x + i, a * cos - b * sin, n);
        store(x + half + i, b * cos + a * sin, n);
      }
    }
  });
}

}  // namespace
}  // namespace lorgnette
