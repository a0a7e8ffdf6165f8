// An adapter's low-rank term (LoRA), up * (down * x), in floats from the unquantized input.
//
// The linear layer calls `low_rank_down` once for each row, when it quantizes that row. It then
// calls `low_rank_up` for each tile of outputs. kernels.h gives the layout of the two factors.
#pragma once

#include "tiles.h"

namespace lorgnette {
namespace {

// Each factor is read as a stream, which is prefetched this many halves ahead.
constexpr int kLowRankPrefetchHalves = 1024;
// The ranges of ranks are a stream too, and nothing can be loaded from `up` until one has arrived.
constexpr int kRangePrefetchDistance = 16;

// Computes NumVectors vectors of ranks, from `first_vector` on.
template <int NumRows, int NumVectors>
INLINE void low_rank_down_tile(const LowRank& term, int inputs, int first_vector,
                               Rows<const float> x, Rows<float> shrunk) {
  const Half* down[NumVectors];
  for (int v = 0; v < NumVectors; ++v) {
    down[v] = term.down + int64_t(first_vector + v) * inputs * kLanes;
  }
  Floats sums[NumRows][NumVectors] = {};
  float_tile(sums, x, down, inputs, kLowRankPrefetchHalves);
  // The scale of `up` is applied here too, so that `low_rank_up` only has to accumulate.
  float scale = term.down_scale * term.up_scale;
  UNROLL
  for (int r = 0; r < NumRows; ++r) {
    UNROLL
    for (int v = 0; v < NumVectors; ++v) {
      store(row(shrunk, r) + (first_vector + v) * kLanes, sums[r][v] * scale);
    }
  }
}

// Writes down * x to `shrunk`, for up to kFloatTileRows rows.
void low_rank_down(const LowRank& term, int inputs, int num_rows, Rows<const float> x,
                   Rows<float> shrunk) {
  int num_vectors = ceil_div(term.rank, kLanes);
  for (int first_vector = 0; first_vector < num_vectors; first_vector += kFloatTileVectors) {
    with_constant<kFloatTileRows>(num_rows, [&](auto rows) {
      with_constant<kFloatTileVectors>(num_vectors - first_vector, [&](auto vectors) {
        constexpr int kNumRows = decltype(rows)::value;
        constexpr int kNumVectors = decltype(vectors)::value;
        low_rank_down_tile<kNumRows, kNumVectors>(term, inputs, first_vector, x, shrunk);
      });
    });
  }
}

// Adds the term to NumVectors vectors of a panel, from `first_vector` on. `ranges` are those of the
// panel, and these vectors must have the same range of ranks.
template <int NumVectors>
INLINE void low_rank_up_tile(const LowRank& term, const LowRank::RankRange* ranges,
                             int first_vector, int num_rows, Rows<const float> shrunk,
                             PanelFloats* y) {
  with_constant<kMaxTileRows>(num_rows, [&](auto rows) {
    constexpr int kNumRows = decltype(rows)::value;
    const Half* up[NumVectors];
    Floats sums[kNumRows][NumVectors];
    UNROLL
    for (int v = 0; v < NumVectors; ++v) {
      up[v] = term.up + ranges[first_vector + v].offset;
      UNROLL
      for (int r = 0; r < kNumRows; ++r) {
        sums[r][v] = y[r][first_vector + v];
      }
    }
    const LowRank::RankRange& range = ranges[first_vector];
    Rows<const float> ranks{shrunk.data + range.first, shrunk.stride};
    float_tile(sums, ranks, up, range.count, kLowRankPrefetchHalves);
    UNROLL
    for (int v = 0; v < NumVectors; ++v) {
      UNROLL
      for (int r = 0; r < kNumRows; ++r) {
        y[r][first_vector + v] = sums[r][v];
      }
    }
  });
}

// Adds up * shrunk to the outputs `y` of one panel, for up to kMaxTileRows rows.
void low_rank_up(const LowRank& term, int panel, int num_rows, Rows<const float> shrunk,
                 PanelFloats* y) {
  const LowRank::RankRange* ranges = term.ranges + panel * kPanelVectors;
  prefetch_to_l1(ranges + kRangePrefetchDistance);
  bool same_ranks = ranges[0].first == ranges[1].first && ranges[0].count == ranges[1].count;
  if (same_ranks) {
    low_rank_up_tile<kPanelVectors>(term, ranges, 0, num_rows, shrunk, y);
    return;
  }
  for (int v = 0; v < kPanelVectors; ++v) {
    low_rank_up_tile<1>(term, ranges, v, num_rows, shrunk, y);
  }
}

}  // namespace
}  // namespace lorgnette
