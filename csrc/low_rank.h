// An adapter's term, in floats from the unquantized input: down to the rank with the rows, up with each panel.
#pragma once

#include "simd.h"

namespace lorgnette {
namespace {

constexpr int kHalvesAhead = 1024;

// Up to kFloatRows rows.
void low_rank_down(const LowRank& term, int inputs, int rows, Rows<const float> x, Rows<float> out) {
  int vectors = ceil_div(term.rank, kLanes);
  for (int first = 0; first < vectors; first += kFloatVectors)
    with_constant<kFloatRows>(rows, [&](auto r_count) {
      with_constant<kFloatVectors>(vectors - first, [&](auto v_count) {
        constexpr int R = VALUE(r_count), V = VALUE(v_count);
        const Half* down[V];
        for (int v = 0; v < V; ++v) down[v] = term.down + int64_t(first + v) * inputs * kLanes;
        F sum[R][V] = {};
        float_tile(sum, x.data, x.stride, down, kLanes, inputs, kHalvesAhead);
        UNROLL for (int r = 0; r < R; ++r)
          UNROLL for (int v = 0; v < V; ++v)
            store(row(out, r) + (first + v) * kLanes, sum[r][v] * (term.down_scale * term.up_scale));
      });
    });
}

// Up to kTileRows rows.
void low_rank_up(const LowRank& term, int panel, int rows, Rows<const float> x, F (*y)[2]) {
  with_constant<kTileRows>(rows, [&](auto r_count) {
    constexpr int R = VALUE(r_count);
    for (int v = 0; v < 2; ++v) {
      LowRank::Span span = term.spans[panel * 2 + v];
      const Half* up = term.up + span.offset;
      F sum[R][1];
      UNROLL for (int r = 0; r < R; ++r) sum[r][0] = y[r][v];
      float_tile(sum, x.data + span.first, x.stride, &up, kLanes, span.count, kHalvesAhead);
      UNROLL for (int r = 0; r < R; ++r) y[r][v] = sum[r][0];
    }
  });
}

}  // namespace
}  // namespace lorgnette
