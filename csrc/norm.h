// LayerNorm and RMSNorm, a row at a time. The linear layer and rope also call `normalize`.
#pragma once

#include "simd.h"
#include "threads.h"

namespace lorgnette {
namespace {

// Writes norm(x) to `out`, which may be `x` itself, and adds `residual` unless that is null.
INLINE void normalize(const Norm& norm, const float* x, float* out,
                      const float* residual = nullptr) {
  int width = norm.width;
  float mean = 0;
  if (norm.centred) {
    Floats sums{};
    for (int i = 0; i < width; i += kLanes) {
      sums += load_partial(x + i, width - i);
      prefetch_to_l2(x + i + kInputPrefetchFloats);
    }
    mean = reduce_sum(sums) / width;
  }

  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    // Lanes past the end of the row hold -mean after the subtraction, so they are masked.
    Floats deviation = load_partial(x + i, width - i) - mean;
    deviation = kLaneIndices < width - i ? deviation : Floats{};
    squares = fma(deviation, deviation, squares);
  }
  float inverse_rms = 1 / __builtin_sqrtf(reduce_sum(squares) / width + norm.eps);

  for (int i = 0; i < width; i += kLanes) {
    Floats normalized = (load_partial(x + i, width - i) - mean) * inverse_rms;
    Floats y = fma(normalized, load(norm.weight + i), load(norm.bias + i));
    if (residual) {
      y += load_partial(residual + i, width - i);
    }
    store_partial(out + i, y, width - i);
  }
}

void norm(const NormOp& op, Context& context) {
  parallel_for(context, op.num_rows, [&](int r) {
    const float* residual = op.residual.data ? row(op.residual, r) : nullptr;
    normalize(weights_of_row(op.norm, r), row(op.x, r), row(op.out, r), residual);
  });
}

}  // namespace
}  // namespace lorgnette
