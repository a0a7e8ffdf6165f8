// The two inner loops of every matrix product: one on 8-bit codes and one on floats.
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
// The four codes of row r for a step are at `codes + r * RowBytes + step * StepBytes`. Those
// strides are constants, so that one register addresses all rows. Unless PrefetchBytes is 0, the
// panel is prefetched that far ahead.
template <NumberFormat Format, int RowBytes, int StepBytes, int PrefetchBytes = 0, int NumRows>
INLINE void integer_tile(PanelInts (&sums)[NumRows], const int8_t* panel, const int8_t* codes) {
  NO_UNROLL
  for (int step = 0; step < kStepsPerGroup; ++step) {
    PanelInts lanes = {load<Ints>(panel), load<Ints>(panel + sizeof(Ints))};
    if constexpr (PrefetchBytes > 0) {
      UNROLL
      for (int offset = 0; offset < kPanelStepBytes; offset += kCacheLineBytes) {
        prefetch_to_l2(panel + offset + PrefetchBytes);
      }
    }
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      Ints broadcast = load_codes(codes + r * RowBytes + step * StepBytes);
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = Dot<Format>::add(sums[r][v], lanes[v], broadcast);
      }
    }
    panel += kPanelStepBytes;
  }
}

// A float tile usually has up to this many rows, by kFloatTileVectors vectors.
constexpr int kFloatTileRows = 6;

// Adds a[r][k] * b[v][k] to sums[r][v], for one k after another up to `depth`.
//
// b[v][k] is the vector of halves at `b[v] + k * b_stride`. Each load of it also prefetches the
// address that lies `prefetch_distance` halves further on.
template <int NumRows, int NumVectors>
INLINE void float_tile(Floats (&sums)[NumRows][NumVectors], Rows<const float> a,
                       const Half* const* b, int64_t b_stride, int depth,
                       int64_t prefetch_distance) {
  for (int k = 0; k < depth; ++k) {
    Floats lanes[NumVectors];
    UNROLL
    for (int v = 0; v < NumVectors; ++v) {
      lanes[v] = widen(load<Halves>(b[v] + k * b_stride));
      prefetch_to_l2(b[v] + k * b_stride + prefetch_distance);
    }
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      Floats broadcast = splat(a.data[r * a.stride + k]);
      UNROLL
      for (int v = 0; v < NumVectors; ++v) {
        sums[r][v] = fma(broadcast, lanes[v], sums[r][v]);
      }
    }
  }
}

}  // namespace
}  // namespace lorgnette
