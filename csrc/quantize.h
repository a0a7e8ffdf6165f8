// Rounds rows of floats to integer codes, after the transform of hadamard.h.
//
// Rounding is symmetric: a code stands for code * scale, and the scale is the finest that keeps the
// codes within the limits of their `Dot`. Weights and activations go through the same function, and
// differ only in the side of the integer product that they are meant for.
#pragma once

#include "hadamard.h"
#include "short_sums.h"
#include "tiles.h"

namespace lorgnette {
namespace {

// A row of zeros gets this scale, so that the scale's inverse is finite.
constexpr float kMinScale = 1e-30f;
// The bits of a float that a bfloat16 keeps.
constexpr uint32_t kBFloat16Mask = 0xFFFF0000;

// Whether a whole row shares one scale. The largest pair of a whole row would make that too coarse.
template <NumberFormat Format>
constexpr bool kHasOneScale = Format == NumberFormat::fast && !Dot<Format>::kLimitsPairs;

// The two sides of `Dot::add`.
enum class Side {
  lanes,
  broadcast,
};

// What a product needs to know about a run of codes on the broadcast side.
struct Scaling {
  float scale;
  // The codes on the other side carry kLaneOffset, which adds kLaneOffset times the sum of these
  // codes to the product. A sum that starts from this value cancels that. Short sums have a value
  // for each of their halves here (short_sums.h).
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

// These widen one of the two bfloat16s in each lane.
INLINE Floats lower_bfloat16s(Uints pairs) {
  return (Floats)(pairs << 16);
}

INLINE Floats upper_bfloat16s(Uints pairs) {
  return (Floats)(pairs & kBFloat16Mask);
}

// Transforms the next group of a row, of which `count` values remain, and pads it with zeros. The
// values are first multiplied by `balance`, unless that is null. Returns their largest magnitudes.
INLINE Floats transform_group(const float* x, const float* balance, int count, float* transformed) {
  if (__builtin_expect(count < kGroupSize, 0)) {
    memset(transformed, 0, kGroupSize * sizeof(float));
    memcpy(transformed, x, count * sizeof(float));
    x = transformed;
  }
  Floats group[kGroupVectors];
  UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    group[i] = load(x + i * kLanes);
    prefetch_to_l2(x + i * kLanes + kInputPrefetchFloats);
    if (balance) {
      group[i] *= load(balance + i * kLanes);
    }
  }
  hadamard(group);
  Floats magnitudes{};
  UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    magnitudes = max_magnitude(magnitudes, group[i]);
    store(transformed + i * kLanes, group[i]);
  }
  return magnitudes;
}

// The result's lowest bits are the code, and all of it is kRoundingBiasBits plus the code.
INLINE Uints round_with_bias(Floats values, Floats inverse_scales) {
  return (Uints)fma(values, inverse_scales, splat(kRoundingBias));
}

// Joins the lowest 16 bits of two vectors, so that each lane has its own two.
INLINE Uints join_wide_codes(Uints low, Uints high) {
  return (low & 0xFFFF) | (high << 16);
}

// Joins the lowest bytes of four vectors, so that each lane has its own four.
INLINE Uints join_codes(const Uints (&rounded)[kCodesPerLane]) {
  Uints low = (rounded[0] & 0xFF) | (rounded[1] << 8);
  Uints high = (rounded[2] & 0xFF) | (rounded[3] << 8);
  return join_wide_codes(low, high);
}

// `join_codes` needs no shuffle, but leaves a group's codes in this order. That changes no product,
// because both sides have the same.
constexpr int place_in_group(int input) {
  int vector = input / kLanes;
  int lane = input % kLanes;
  return (vector / kCodesPerLane * kLanes + lane) * kCodesPerLane + vector % kCodesPerLane;
}

// Rounds a transformed group and stores its codes. Returns values that add up to their sum. Those
// are unsigned, so that a sum of the garbage that a NaN gives may wrap around.
template <class Product, Side ForSide>
INLINE Uints round_group(const float* group, Floats inverse_scale, int8_t* codes) {
  constexpr uint8_t kOffset = ForSide == Side::lanes ? Product::kLaneOffset : 0;
  Uints half_sums[2] = {};
  UNROLL
  for (int first = 0; first < kGroupVectors; first += kCodesPerLane) {
    Uints rounded[kCodesPerLane];
    UNROLL
    for (int i = 0; i < kCodesPerLane; ++i) {
      rounded[i] = round_with_bias(load(group + (first + i) * kLanes), inverse_scale);
      half_sums[half_of_code(i)] += rounded[i] - kRoundingBiasBits;
    }
    if constexpr (ForSide == Side::broadcast && Product::kBroadcastBytes == 2) {
      store(codes + first * kLanes, join_wide_codes(rounded[0], rounded[2]));
      store(codes + kGroupSize + first * kLanes, join_wide_codes(rounded[1], rounded[3]));
    } else {
      store(codes + first * kLanes, (Bytes)join_codes(rounded) + kOffset);
    }
  }
  if constexpr (Product::kHasShortSums) {
    return half_sums[0] + (half_sums[1] << 16);
  } else {
    return half_sums[0] + half_sums[1];
  }
}

// Takes what `round_group` has returned, and gives the `initial_sum` of a `Scaling`.
template <class Product>
INLINE int32_t initial_sum(Uints code_sums) {
  if constexpr (Product::kHasShortSums) {
    return initial_short_sums<Product>(reduce_sum(code_sums));
  } else {
    return reduce_sum(code_sums) * -Product::kLaneOffset;
  }
}

// Returns the scale that gives the largest code to the largest of these magnitudes.
template <class Product, Side ForSide>
INLINE float scale_for(Floats magnitudes) {
  constexpr int kLimit = ForSide == Side::lanes ? Product::kLaneLimit : Product::kBroadcastLimit;
  return max(kMinScale, reduce_max_magnitude(magnitudes) / kLimit);
}

// Returns the largest sums of two neighbouring codes' values, shrunk to count as magnitudes: one
// that gets the largest code leaves the two, after their rounding, within kLargestPair.
INLINE Floats pair_magnitudes(const float* group) {
  Floats magnitudes{};
  UNROLL
  for (int i = 0; i < kGroupSize; i += 2 * kLanes) {
    magnitudes = max_magnitude(magnitudes, load(group + i) + load(group + i + kLanes));
  }
  return magnitudes * (float(kLargestCode) / (kLargestPair - 1));
}

// A matrix stores its scales as bfloat16.
template <Side ForSide>
INLINE float storable_scale(float scale) {
  return ForSide == Side::lanes ? round_up_to_bfloat16(scale) : scale;
}

// Where a quantized row goes. Each of the two has a row for each group, or for the one scale.
struct QuantizedRow {
  Rows<int8_t> codes;
  Rows<Scaling> scalings;
};

// Each step of a group waits long for the one before. So these loops take all groups through one
// step, which lets the CPU overlap the groups.
template <class Product, Side ForSide>
INLINE void quantize_by_groups(const float* x, const float* balance, int width, float* scratch,
                               QuantizedRow out) {
  int num_groups = ceil_div(width, kGroupSize);
  for (int g = 0; g < num_groups; ++g) {
    int first = g * kGroupSize;
    Floats magnitudes = transform_group(x + first, balance ? balance + first : nullptr,
                                        width - first, scratch + first);
    if constexpr (Product::kLimitsPairs && ForSide == Side::broadcast) {
      magnitudes = max_magnitude(magnitudes, pair_magnitudes(scratch + first));
    }
    row(out.scalings, g)->scale = scale_for<Product, ForSide>(magnitudes);
  }
  for (int g = 0; g < num_groups; ++g) {
    float& scale = row(out.scalings, g)->scale;
    if constexpr (Product::kLimitsNorms) {
      scale = scale_for_norm(scratch + g * kGroupSize, scale);
    }
    scale = storable_scale<ForSide>(scale);
  }
  for (int g = 0; g < num_groups; ++g) {
    Scaling& scaling = *row(out.scalings, g);
    Uints code_sums = round_group<Product, ForSide>(scratch + g * kGroupSize,
                                                    splat(1 / scaling.scale), row(out.codes, g));
    scaling.initial_sum = initial_sum<Product>(code_sums);
  }
}

template <class Product, Side ForSide>
INLINE void quantize_with_one_scale(const float* x, const float* balance, int width, float* scratch,
                                    QuantizedRow out) {
  int num_groups = ceil_div(width, kGroupSize);
  Floats magnitudes{};
  for (int g = 0; g < num_groups; ++g) {
    int first = g * kGroupSize;
    Floats group_magnitudes = transform_group(x + first, balance ? balance + first : nullptr,
                                              width - first, scratch + first);
    magnitudes = max_magnitude(magnitudes, group_magnitudes);
  }
  float scale = storable_scale<ForSide>(scale_for<Product, ForSide>(magnitudes));
  Floats inverse_scale = splat(1 / scale);
  Uints code_sums{};
  for (int g = 0; g < num_groups; ++g) {
    code_sums +=
        round_group<Product, ForSide>(scratch + g * kGroupSize, inverse_scale, row(out.codes, g));
  }
  *out.scalings.data = {scale, initial_sum<Product>(code_sums)};
}

// Transforms `width` floats and rounds them to codes for one side of a product. `scratch` must hold
// the padded width, and may be `x` itself if that is whole groups.
template <NumberFormat Format, Side ForSide>
void quantize(const float* x, const float* balance, int width, float* scratch, QuantizedRow out) {
  if constexpr (kHasOneScale<Format>) {
    quantize_with_one_scale<Dot<Format>, ForSide>(x, balance, width, scratch, out);
  } else {
    quantize_by_groups<Dot<Format>, ForSide>(x, balance, width, scratch, out);
  }
}

// Copies `count` codes into one of the kPanelWidth columns of a panel.
INLINE void copy_into_panel(const int8_t* codes, int count, int8_t* panel, int column) {
  for (int step = 0; step < count / kCodesPerLane; ++step) {
    int8_t* lane = panel + (step * kPanelWidth + column) * kCodesPerLane;
    memcpy(lane, codes + step * kCodesPerLane, kCodesPerLane);
  }
}

}  // namespace
}  // namespace lorgnette
