// Quantizes a checkpoint's weights into the panels of a `Matrix`, whose layout kernels.h gives.
// That runs once, when a model or an adapter is loaded. `unpack` reads rows back.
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

// Writes the codes and scales of one output. It overwrites `weights`, which are padded to whole
// groups, and uses `quantized` as scratch memory.
template <NumberFormat Format>
void pack_output(const Matrix& matrix, int output, float* weights, QuantizedRow quantized) {
  int64_t padded_inputs = round_up(matrix.inputs, kGroupSize);
  quantize<Format, Side::lanes>(weights, nullptr, padded_inputs, weights, quantized);

  PanelPlace place = place_of_output(matrix, output);
  int8_t* panel_codes = matrix.codes + place.panel * padded_inputs * kPanelWidth;
  int column = place.vector * kLanes + place.lane;
  copy_into_panel(quantized.codes.data, padded_inputs, panel_codes, column);

  int64_t num_scales = scales_per_row(matrix);
  BFloat16* panel_scales = matrix.scales + place.panel * num_scales * kPanelWidth;
  BFloat16* output_scales = panel_scales + place.lane * kPanelVectors + place.vector;
  for (int s = 0; s < num_scales; ++s) {
    output_scales[s * kPanelWidth] = to_bfloat16(row(quantized.scalings, s)->scale);
  }
}

// Packs `num_rows` rows of weights as the matrix's outputs from `first_row` on.
template <class T>
void pack(const Matrix& matrix, int first_row, int num_rows, Rows<const T> weights,
          Context& context) {
  int64_t padded_inputs = round_up(matrix.inputs, kGroupSize);
  QuantizedRow quantized{{private_scratch<int8_t>(context, padded_inputs), kGroupSize},
                         {private_scratch<Scaling>(context, scales_per_row(matrix)), 1}};
  float* balanced = private_scratch<float>(context, padded_inputs);
  parallel_for(context, num_rows, [&](int r) {
    const T* source = row(weights, r);
    int inputs = matrix.inputs;
    for (int i = 0; i < inputs; ++i) {
      balanced[i] = to_float(source[i]) / matrix.balance[i];
    }
    memset(balanced + inputs, 0, (padded_inputs - inputs) * sizeof(float));
    if (matrix.format == NumberFormat::fast) {
      pack_output<NumberFormat::fast>(matrix, first_row + r, balanced, quantized);
    } else {
      pack_output<NumberFormat::careful>(matrix, first_row + r, balanced, quantized);
    }
  });
}

// Writes the codes of one output, which `codes` holds in the matrix's order and padded to chunks.
INLINE void pack_four_bit_codes(const Matrix& matrix, PanelPlace place, const uint8_t* codes) {
  int64_t num_chunks = matrix.four_bit.num_chunks;
  int8_t* lane = matrix.codes + place.panel * num_chunks * kPanelChunkBytes +
                 (place.vector * kLanes + place.lane) * kCodesPerLane;
  for (int i = 0; i < num_chunks * kChunkSize; i += 2 * kCodesPerLane) {
    uint32_t low = load<uint32_t>(codes + i);
    uint32_t high = load<uint32_t>(codes + i + kCodesPerLane);
    store(lane, low | (high << 4));
    lane += kPanelStepBytes;
  }
}

// Rounds a scale to the 16 significant bits that a zero point leaves it. That changes no scale of
// a 16-bit type.
INLINE uint32_t join_scale_and_zero_point(float scale, uint8_t zero_point) {
  uint32_t rounded = (load<uint32_t>(&scale) + kZeroPointMask / 2) & ~kZeroPointMask;
  return rounded | zero_point;
}

// Packs `num_rows` rows of 4-bit weights as the matrix's outputs from `first_row` on.
void pack_four_bit(const Matrix& matrix, int first_row, int num_rows, FourBitRows weights,
                   Context& context) {
  const FourBitLayout& layout = matrix.four_bit;
  int num_places = layout.num_chunks * kChunkSize;
  uint8_t* ordered = private_scratch<uint8_t>(context, num_places);
  int64_t num_scales = scales_per_row(matrix);
  parallel_for(context, num_rows, [&](int r) {
    const uint8_t* codes = row(weights.codes, r);
    if (const int32_t* order = layout.order) {
      for (int i = 0; i < num_places; ++i) {
        ordered[i] = order[i] < 0 ? 0 : codes[order[i]];
      }
    } else {
      memcpy(ordered, codes, matrix.inputs);
      memset(ordered + matrix.inputs, 0, num_places - matrix.inputs);
    }
    PanelPlace place = place_of_output(matrix, first_row + r);
    pack_four_bit_codes(matrix, place, ordered);
    uint32_t* scales =
        layout.scales + place.panel * num_scales * kPanelWidth + place.vector * kLanes + place.lane;
    for (int s = 0; s < num_scales; ++s) {
      scales[s * kPanelWidth] =
          join_scale_and_zero_point(row(weights.scales, r)[s], row(weights.zeros, r)[s]);
    }
  });
}

// Undoes `pack_output` and the balancing, for one output of a matrix in the careful format.
void unpack_output(const Matrix& matrix, int output, float* weights) {
  PanelPlace place = place_of_output(matrix, output);
  int column = place.vector * kLanes + place.lane;
  int64_t num_groups = scales_per_row(matrix);
  for (int g = 0; g < num_groups; ++g) {
    int64_t panel_group = place.panel * num_groups + g;
    const int8_t* lane = matrix.codes + panel_group * kPanelGroupBytes + column * kCodesPerLane;
    const BFloat16* scales = matrix.scales + panel_group * kPanelWidth;
    float scale = to_float(scales[place.lane * kPanelVectors + place.vector]);
    Floats group[kGroupVectors];
    for (int i = 0; i < kGroupSize; ++i) {
      int index = place_in_group(i);
      int8_t stored = lane[index / kCodesPerLane * kPanelStepBytes + index % kCodesPerLane];
      int8_t code = stored - Dot<NumberFormat::careful>::kLaneOffset;
      group[i / kLanes][i % kLanes] = code * scale;
    }
    inverse_hadamard(group);
    for (int i = 0; i < kGroupVectors; ++i) {
      int input = g * kGroupSize + i * kLanes;
      store_partial(weights + input, group[i] * load(matrix.balance + input),
                    matrix.inputs - input);
    }
  }
}

// Gives row r of `weights` the weights of `outputs[r]`.
void unpack(const Matrix& matrix, const int64_t* outputs, int count, Rows<float> weights,
            Context& context) {
  parallel_for(context, count, [&](int r) { unpack_output(matrix, outputs[r], row(weights, r)); });
}

}  // namespace
}  // namespace lorgnette
