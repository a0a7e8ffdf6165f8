// The inner loops of matrix products: one on 8-bit codes and one on floats. wide_codes.h has a
// third, with the float tile's shape.
//
// A tile is a few rows by a few vectors of sums, which stay in registers throughout. Each step
// loads the vectors of one operand once, and multiplies them by a broadcast value of every row.
// Each lane thus sums one output by itself, in an order that does not depend on the tile's size.
#pragma once

#include "simd.h"

namespace lorgnette {
namespace {

// A panel is the operand that lies along the lanes, laid out as [step][vector][lane][4]. A step is
// one `Dot::add` for each of its vectors, and covers four inputs.
constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kPanelStepBytes = kPanelWidth * kCodesPerLane;
constexpr int kStepsPerGroup = kGroupSize / kCodesPerLane;
constexpr int kPanelGroupBytes = kStepsPerGroup * kPanelStepBytes;

// A panel of 4-bit codes has two steps in each of its bytes.
constexpr int kPanelChunkBytes = kPanelWidth * kChunkSize / 2;

// The weights stream in from memory, and are prefetched this far ahead.
constexpr int kPrefetchBytes = 4096;
// Their scales are prefetched four scales ahead, for each output of a panel.
constexpr int kScalePrefetchDistance = 4 * kPanelWidth;

// The values of one row across a panel.
using PanelFloats = Floats[kPanelVectors];
using PanelInts = Ints[kPanelVectors];

// Adds to `sums` the products of one group of inputs, between a panel and NumRows rows of codes.
//
// `Product` is a `Dot`. The rows' codes lie one group after another, so that one register addresses
// them all, and a group has kGroupSize bytes for each pass. Unless PrefetchBytes is 0, the panel is
// prefetched that far ahead.
template <class Product, int PrefetchBytes = 0, int NumRows>
INLINE void integer_tile(PanelInts (&sums)[NumRows], const int8_t* panel, const int8_t* codes) {
  constexpr int kPasses = Product::kBroadcastBytes;
  NO_UNROLL
  for (int step = 0; step < kStepsPerGroup; ++step) {
    if constexpr (PrefetchBytes > 0) {
      UNROLL
      for (int offset = 0; offset < kPanelStepBytes; offset += kCacheLineBytes) {
        prefetch_to_l2(panel + offset + PrefetchBytes);
      }
    }
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      PanelInts lanes = {load<Ints>(panel), load<Ints>(panel + sizeof(Ints))};
      if constexpr (kPasses > 1) {
        lanes[0] = Product::lanes_of_pass(lanes[0], pass);
        lanes[1] = Product::lanes_of_pass(lanes[1], pass);
      }
      const int8_t* step_codes = codes + pass * kGroupSize + step * kCodesPerLane;
      UNROLL
      for (int r = 0; r < NumRows; ++r) {
        Ints broadcast = load_codes(step_codes + r * kPasses * kGroupSize);
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = Product::add(sums[r][v], lanes[v], broadcast);
        }
      }
    }
    panel += kPanelStepBytes;
  }
}

// A float tile usually has up to this many rows, by kFloatTileVectors vectors.
constexpr int kFloatTileRows = 6;

// A tile with few rows is wider. An FMA takes four cycles and two start in each, so fewer than
// eight sums would leave the multipliers idle.
constexpr int float_tile_vectors(int num_rows) {
  return num_rows <= kFloatTileRows / 2 ? 4 : kFloatTileVectors;
}

// One step of such a tile: it adds `load_row(r)` times `load_vector(v)` to each of the sums.
template <class Product, class Sums, int NumRows, int NumVectors, class LoadRow, class LoadVector>
INLINE void add_outer_product(Sums (&sums)[NumRows][NumVectors], LoadRow load_row,
                              LoadVector load_vector) {
  // The shorter side is held in registers while the longer passes by, since both may not fit.
  constexpr bool kHoldsRows = NumRows < NumVectors;
  constexpr int kNumHeld = kHoldsRows ? NumRows : NumVectors;
  constexpr int kNumPassing = kHoldsRows ? NumVectors : NumRows;
  Sums held[kNumHeld];
  UNROLL
  for (int i = 0; i < kNumHeld; ++i) {
    held[i] = kHoldsRows ? load_row(i) : load_vector(i);
  }
  UNROLL
  for (int j = 0; j < kNumPassing; ++j) {
    Sums passing = kHoldsRows ? load_vector(j) : load_row(j);
    UNROLL
    for (int i = 0; i < kNumHeld; ++i) {
      Sums& sum = kHoldsRows ? sums[i][j] : sums[j][i];
      sum = Product::add(sum, held[i], passing);
    }
  }
}

struct FloatProduct {
  static INLINE Floats add(Floats sum, Floats a, Floats b) {
    return fma(a, b, sum);
  }
};

// Adds a[r][k] * b[v][k] to sums[r][v], for one k after another up to `depth`.
//
// Each of `b` is a stream of vectors of halves, which is prefetched `prefetch_distance` ahead.
template <int NumRows, int NumVectors>
INLINE void float_tile(Floats (&sums)[NumRows][NumVectors], Rows<const float> a,
                       const Half* const* b, int depth, int64_t prefetch_distance) {
  for (int k = 0; k < depth; ++k) {
    auto load_row = [&](int r) { return splat(a.data[r * a.stride + k]); };
    auto load_vector = [&](int v) {
      const Half* halves = b[v] + int64_t(k) * kLanes;
      prefetch_to_l2(halves + prefetch_distance);
      return widen(load<Halves>(halves));
    };
    add_outer_product<FloatProduct>(sums, load_row, load_vector);
  }
}

}  // namespace
}  // namespace lorgnette
