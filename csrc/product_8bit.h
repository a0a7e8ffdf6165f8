// The product of 8-bit weights and quantized rows, both balanced and rotated. `Linear` (matmul.h)
// says which thread computes which part of it.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

template <NumberFormat Format>
class EightBitProduct {
 public:
  static constexpr int kTileRows = Dot<Format>::kTileRows;
  static constexpr int kCodeBytes = Dot<Format>::kBroadcastBytes;  // of one input

  EightBitProduct(const Matrix& shape, int num_rows, Context& context) {
    num_groups_ = ceil_div(shape.inputs, kGroupSize);
    num_scales_ = scales_per_row(shape);
    int64_t padded_rows = round_up(num_rows, kTileRows);
    int64_t padded_inputs = num_groups_ * kGroupSize;
    codes_ = shared_scratch<int8_t>(context, padded_rows * num_groups_ * kGroupBytes);
    scalings_ = shared_scratch<Scaling>(context, padded_rows * num_scales_);
    transformed_ = private_scratch<float>(context, padded_inputs);
  }

  // Keeps `values` as row `r`, which is to be multiplied by `matrix`.
  INLINE void quantize_row(const Matrix& matrix, int r, const float* values) const {
    QuantizedRow out{{row_codes(r), kTileGroupBytes}, {row_scalings(r), kTileRows}};
    quantize<Format, Side::broadcast>(values, matrix.balance, matrix.inputs, transformed_, out);
  }

  // Sets `y` to the product of one panel with NumRows rows of one tile. Products are summed as
  // integers for as long as they share their scales, and only then converted to floats.
  template <int NumRows>
  NOINLINE void multiply(const Matrix& matrix, int panel, int first_row, PanelFloats* y) const {
    const int8_t* weights = panel_codes(matrix, panel);
    const int8_t* inputs = row_codes(first_row);
    const Scaling* input_scalings = row_scalings(first_row);
    const BFloat16* weight_scales = matrix.scales + int64_t(panel) * num_scales_ * kPanelWidth;
    // If these were `y` itself, GCC would store each of them twice for every scale.
    PanelFloats totals[NumRows];
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      totals[r][0] = Floats{};
      totals[r][1] = Floats{};
    }
    for (int s = 0; s < num_scales_; ++s) {
      prefetch_to_l2(weight_scales + kScalePrefetchDistance);
      PanelInts sums[NumRows];
      start_sums(sums, input_scalings);
      int groups_left = kOneScalePerRow ? num_groups_ : 1;
      do {
        integer_tile<Dot<Format>, kPrefetchBytes>(sums, weights, inputs);
        weights += kPanelGroupBytes;
        inputs += kTileGroupBytes;
        --groups_left;
      } while (groups_left != 0);

      // Each 32-bit lane holds the bfloat16 scales of both vectors, so one load gives them all.
      Uints scale_pairs = load<Uints>(weight_scales);
      PanelFloats scales = {lower_bfloat16s(scale_pairs), upper_bfloat16s(scale_pairs)};
      UNROLL
      for (int r = 0; r < NumRows; ++r) {
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats product = to_floats(Dot<Format>::total(sums[r][v]));
          Floats scale = scales[v] * input_scalings[r].scale;
          if constexpr (kOneScalePerRow) {
            y[r][v] = product * scale;
          } else {
            totals[r][v] = fma(product, scale, totals[r][v]);
          }
        }
      }
      input_scalings += kTileRows;
      weight_scales += kPanelWidth;
    }
    if constexpr (!kOneScalePerRow) {
      UNROLL
      for (int r = 0; r < NumRows; ++r) {
        y[r][0] = totals[r][0];
        y[r][1] = totals[r][1];
      }
    }
  }

  INLINE const int8_t* panel_codes(const Matrix& matrix, int panel) const {
    return matrix.codes + int64_t(panel) * num_groups_ * kPanelGroupBytes;
  }

 private:
  static constexpr bool kOneScalePerRow = kHasOneScale<Format>;
  // The codes of one group of inputs, for one row and for all rows of a tile.
  static constexpr int kGroupBytes = kGroupSize * kCodeBytes;
  static constexpr int kTileGroupBytes = kTileRows * kGroupBytes;

  INLINE int8_t* row_codes(int r) const {
    int64_t tile = r / kTileRows;
    return codes_ + (tile * num_groups_ * kTileRows + r % kTileRows) * kGroupBytes;
  }

  INLINE Scaling* row_scalings(int r) const {
    int64_t tile = r / kTileRows;
    return scalings_ + tile * num_scales_ * kTileRows + r % kTileRows;
  }

  int num_groups_;
  int num_scales_;  // in a row

  // All threads share these. The layout of the codes lets a tile read its rows at constant offsets.
  int8_t* codes_;      // [tile][group][row][kGroupBytes]
  Scaling* scalings_;  // [tile][scale of the row][row]

  float* transformed_;  // one row, after the Hadamard transform. Each thread has its own.
};

}  // namespace
}  // namespace lorgnette
