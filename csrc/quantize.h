// Rounds rows of floats to 8-bit codes, after the transform of hadamard.h.
//
// Rounding is symmetric: a code stands for code * scale, and the scale is chosen so that the value
// of the largest magnitude gets the largest code. Weights and activations go through the same
// function, and differ only in the side of the integer product that they are meant for.
#pragma once

#include "hadamard.h"
#include "tiles.h"

namespace lorgnette {
namespace {

// A row of zeros gets this scale, so that the scale's inverse is finite.
constexpr float kMinScale = 1e-30f;
// The bits of a float that a bfloat16 keeps.
constexpr uint32_t kBFloat16Mask = 0xFFFF0000;

// The two sides of `Dot::add`.
enum class Side {
  lanes,
  broadcast,
};

// What a product needs to know about a run of codes on the broadcast side.
struct Scaling {
  float scale;
  // The codes on the other side carry kLaneOffset, which adds kLaneOffset times the sum of these
  // codes to the product. A sum that starts from this value cancels that.
  int32_t initial_sum;
};

// Starts each row of a tile's sums from that row's `initial_sum`.
template <int NumRows>
INLINE void start_sums(PanelInts (&sums)[NumRows], const Scaling* scalings) {
  UNROLL
  for (int r = 0; r < NumRows; ++r) {
    Ints initial_sum = splat_int(scalings[r].initial_sum);
    sums[r][0] = initial_sum;
    sums[r][1] = initial_sum;
  }
}

// Returns the least float that is not below `scale` and that a bfloat16 holds exactly. Rounding
// down would push the largest code past its limit.
INLINE float round_up_to_bfloat16(float scale) {
  if (__builtin_isnan(scale)) {
    return scale;
  }
  uint32_t bits = (load<uint32_t>(&scale) + ~kBFloat16Mask) & kBFloat16Mask;
  return load<float>(&bits);
}

// Transforms `width` floats into `transformed`, padded with zeros to whole groups, and returns
// their largest magnitude. They are first multiplied by `balance`, unless that is null.
INLINE float transform_row(const float* x, const float* balance, int width, float* transformed) {
  int num_groups = ceil_div(width, kGroupSize);
  Floats magnitudes{};
  for (int g = 0; g < num_groups; ++g) {
    Floats group[kGroupVectors];
    UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      int input = g * kGroupSize + i * kLanes;
      group[i] = load_partial(x + input, width - input);
      if (balance) {
        group[i] *= load(balance + input);
      }
    }
    hadamard(group);
    UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      magnitudes = max_magnitude(magnitudes, group[i]);
      store(transformed + g * kGroupSize + i * kLanes, group[i]);
    }
  }
  return reduce_max_magnitude(magnitudes);
}

// Rounds a vector to signed codes and stores them. Returns them too, as unsigned values, so that
// a sum of the garbage that a NaN gives may wrap around.
INLINE Uints store_codes(int8_t* codes, Floats values, Floats inverse_scale) {
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  Uints rounded = (Uints)fma(values, inverse_scale, splat(kRoundingBias)) - kRoundingBiasBits;
  store(codes, __builtin_convertvector(rounded, Codes));
  return rounded;
}

// Transforms `width` floats and rounds them to signed codes with one scale.
//
// The codes of group g go to `codes + g * group_stride`. `scratch` must hold the padded width. For
// the side of the lanes, the scale fits a bfloat16, which is how a matrix stores it.
template <NumberFormat Format, Side ForSide>
INLINE Scaling quantize(const float* x, const float* balance, int width, float* scratch,
                        int8_t* codes, int64_t group_stride) {
  constexpr int kLimit = ForSide == Side::lanes ? Dot<Format>::kLaneLimit : kBroadcastLimit;

  float largest = transform_row(x, balance, width, scratch);
  float scale = max(kMinScale, largest / kLimit);
  if constexpr (ForSide == Side::lanes) {
    scale = round_up_to_bfloat16(scale);
  }

  int num_groups = ceil_div(width, kGroupSize);
  Floats inverse_scale = splat(1 / scale);
  Uints code_sums{};
  for (int g = 0; g < num_groups; ++g) {
    UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      Floats values = load(scratch + g * kGroupSize + i * kLanes);
      code_sums += store_codes(codes + g * group_stride + i * kLanes, values, inverse_scale);
    }
  }
  int32_t initial_sum = reduce_sum(code_sums) * -Dot<Format>::kLaneOffset;
  return {scale, initial_sum};
}

// Quantizes `width` floats into one of the kPanelWidth columns of a panel, and returns their scale.
// `scratch` must hold twice the padded width.
template <NumberFormat Format>
float quantize_into_panel(const float* x, int width, float* scratch, int8_t* panel, int column) {
  int padded_width = round_up(width, kGroupSize);
  int8_t* codes = reinterpret_cast<int8_t*>(scratch + padded_width);
  Scaling scaling = quantize<Format, Side::lanes>(x, nullptr, width, scratch, codes, kGroupSize);
  for (int i = 0; i < padded_width; ++i) {
    codes[i] += Dot<Format>::kLaneOffset;
  }
  for (int step = 0; step < padded_width / kCodesPerLane; ++step) {
    int8_t* lane = panel + (step * kPanelWidth + column) * kCodesPerLane;
    memcpy(lane, codes + step * kCodesPerLane, kCodesPerLane);
  }
  return scaling.scale;
}

// Returns how many inputs of a row share the scale of this index.
INLINE int inputs_of_scale(const Matrix& matrix, int scale_index) {
  if (matrix.format == NumberFormat::fast) {
    return matrix.inputs;
  }
  return min(kGroupSize, matrix.inputs - scale_index * kGroupSize);
}

}  // namespace
}  // namespace lorgnette
