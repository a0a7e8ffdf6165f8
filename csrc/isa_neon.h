// NEON with `sdot`, which ARM servers from Graviton 2 on and all ARM Macs have: 32 registers of 4
// lanes. isa.h describes what is defined here.
#pragma once

#include <arm_neon.h>

#include "isa_common.h"

namespace lorgnette {
namespace {

constexpr int kLanes = 4;
// An integer tile has 12 x 2 sums and a float tile 6 x 4. Either leaves 8 of the 32 registers for
// weights and broadcast inputs.
constexpr int kMaxTileRows = 12;
constexpr int kFloatTileVectors = 4;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using Uints = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Halves = Half __attribute__((vector_size(kLanes * sizeof(Half))));

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

// NEON's own maximum and minimum treat NaN otherwise than the kernels expect.
INLINE Floats max(Floats a, Floats b) {
  return a > b ? a : b;
}

INLINE Floats min(Floats a, Floats b) {
  return a < b ? a : b;
}

INLINE Floats widen(Halves x) {
  return (Floats)vcvt_f32_f16((float16x4_t)x);
}

INLINE Halves narrow(Floats x) {
  return (Halves)vcvt_f16_f32((float32x4_t)x);
}

INLINE Floats fraction(Floats x) {
  return x - (Floats)vrndmq_f32((float32x4_t)x);
}

INLINE Floats scale_by_exponent(Floats y, Floats x) {
  Ints exponent = (Ints)vcvtmq_s32_f32((float32x4_t)x);  // rounds down
  Floats power_of_two = (Floats)((exponent + kFloatExponentBias) << kFloatMantissaBits);
  return y * power_of_two;
}

INLINE Bytes look_up(Bytes table, Bytes codes) {
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

// `sdot` repeats the first lane by itself. So this is a plain load, which takes no vector unit's
// time. GCC would clear the register first and then insert the lane, which takes it twice.
INLINE Ints load_codes(const int8_t* codes) {
  Ints vector;
  asm("ldr %s0, %1" : "=w"(vector) : "m"(*reinterpret_cast<const FourCodes*>(codes)));
  return vector;
}

// Both sides are signed, and nothing saturates.
template <NumberFormat Format>
struct Dot : FullRange {
  static constexpr int kTileRows = kMaxTileRows;
  static constexpr int kLaneOffset = 0;
  static constexpr int kUnsignedLimit = kLargestCode;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return (Ints)vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)lanes, (int8x16_t)broadcast, 0);
  }
};

using AttentionDot = Dot<NumberFormat::careful>;

}  // namespace
}  // namespace lorgnette
