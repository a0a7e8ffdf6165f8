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

// Up to kTileRows rows, and V vectors that share their ranks, from vector `first` of the panel.
template <int V>
INLINE void low_rank_up(const LowRank& term, const LowRank::Span* spans, int first, int rows, Rows<const float> x,
                        F (*y)[2]) {
  with_constant<kTileRows>(rows, [&](auto r_count) {
    constexpr int R = VALUE(r_count);
    const Half* up[V];
    F sum[R][V];
    UNROLL for (int v = 0; v < V; ++v) {
      up[v] = term.up + spans[first + v].offset;
      UNROLL for (int r = 0; r < R; ++r) sum[r][v] = y[r][first + v];
    }
    float_tile(sum, x.data + spans[first].first, x.stride, up, kLanes, spans[first].count, kHalvesAhead);
    UNROLL for (int v = 0; v < V; ++v)
      UNROLL for (int r = 0; r < R; ++r) y[r][first + v] = sum[r][v];
  });
}

void low_rank_up(const LowRank& term, int panel, int rows, Rows<const float> x, F (*y)[2]) {
  const LowRank::Span* spans = term.spans + panel * 2;
  if (spans[0].first == spans[1].first && spans[0].count == spans[1].count)
    return low_rank_up<2>(term, spans, 0, rows, x, y);
  for (int v = 0; v < 2; ++v) low_rank_up<1>(term, spans, v, rows, x, y);
}

}  // namespace
}  // namespace lorgnette
