// Quantizes a checkpoint's weights into the panels of a `Matrix`, whose layout kernels.h gives.
// This runs once, when a model or an adapter is loaded.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

INLINE float to_float(float x) {
  return x;
}

INLINE float to_float(BFloat16 x) {
  uint32_t bits = uint32_t(x) << 16;
  return load<float>(&bits);
}

// Drops the lower half of the float, which `quantize` has left empty in a matrix's scale.
INLINE BFloat16 to_bfloat16(float x) {
  return load<uint32_t>(&x) >> 16;
}

// The place of an output in a matrix.
struct PanelPlace {
  int panel;
  int vector;
  int lane;
};

// This is the inverse of `first_output` in kernels.h.
INLINE PanelPlace place_of_output(const Matrix& matrix, int output) {
  if (matrix.gated) {
    int num_gates = matrix.outputs / 2;
    int gate = output % num_gates;
    return {gate / kLanes, output / num_gates, gate % kLanes};
  }
  return {output / kPanelWidth, output % kPanelWidth / kLanes, output % kLanes};
}

// Writes the codes and scales of one output. `scratch` must hold twice the padded width.
template <NumberFormat Format>
void pack_output(const Matrix& matrix, int output, const float* weights, float* scratch) {
  PanelPlace place = place_of_output(matrix, output);
  int column = place.vector * kLanes + place.lane;
  int64_t num_groups = ceil_div(matrix.inputs, kGroupSize);
  int64_t num_scales = scales_per_row(matrix);
  int8_t* panel_codes = matrix.codes + place.panel * num_groups * kPanelGroupBytes;
  BFloat16* panel_scales = matrix.scales + place.panel * num_scales * kPanelWidth;
  BFloat16* output_scales = panel_scales + place.lane * kPanelVectors + place.vector;
  for (int s = 0; s < num_scales; ++s) {
    float scale = quantize_into_panel<Format>(weights + s * kGroupSize, inputs_of_scale(matrix, s),
                                              scratch, panel_codes + s * kPanelGroupBytes, column);
    output_scales[s * kPanelWidth] = to_bfloat16(scale);
  }
}

// Packs `num_rows` rows of weights as the matrix's outputs from `first_row` on.
template <class T>
void pack(const Matrix& matrix, int first_row, int num_rows, Rows<const T> weights,
          Context& context) {
  int64_t padded_inputs = round_up(matrix.inputs, kGroupSize);
  float* scratch = private_scratch<float>(context, 2 * padded_inputs);
  float* balanced = private_scratch<float>(context, padded_inputs);
  if (is_dry_run(context)) {
    return;
  }
  parallel_for_static(context, num_rows, [&](int r) {
    const T* source = row(weights, r);
    int inputs = matrix.inputs;
    for (int i = 0; i < inputs; ++i) {
      balanced[i] = to_float(source[i]) / matrix.balance[i];
    }
    with_format(matrix.format, [&](auto format) {
      pack_output<decltype(format)::value>(matrix, first_row + r, balanced, scratch);
    });
  });
}

}  // namespace
}  // namespace lorgnette
