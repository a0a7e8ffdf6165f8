// Any CPU: vectors of 4 lanes without intrinsics, which the compiler maps to SSE2 or NEON. isa.h
// describes what is defined here.
#pragma once

#include "isa_common.h"

namespace lorgnette {
namespace {

constexpr int kLanes = 4;
// An integer tile of 4 x 2 sums leaves 8 of SSE2's 16 registers for the many steps of `Dot`.
constexpr int kMaxTileRows = 4;
constexpr int kFloatTileVectors = 2;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using Uints = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Halves = Half __attribute__((vector_size(kLanes * sizeof(Half))));

// This rounds twice, because not every CPU has a fused instruction.
INLINE Floats fma(Floats a, Floats b, Floats c) {
  return a * b + c;
}

INLINE Floats max(Floats a, Floats b) {
  return a > b ? a : b;
}

INLINE Floats min(Floats a, Floats b) {
  return a < b ? a : b;
}

// A half has 13 fewer bits of mantissa than a float, and the bias of its exponent is 112 less. So
// its magnitude, shifted into the place of a float's, reads as the right value divided by 2^112.
// That holds for subnormals too.
constexpr int kExtraMantissaBits = 13;
constexpr uint32_t kHalfSignBit = 0x8000;
constexpr uint32_t kHalfMagnitudeMask = 0x7FFF;
constexpr uint32_t kHalfInfinityBits = 0x7C00;
constexpr uint32_t kHalfNanBits = 0x7E00;
constexpr uint32_t kFloatInfinityBits = 0x7F800000;

INLINE Floats widen(Halves x) {
  Uints bits = __builtin_convertvector(x, Uints);
  Uints shifted = (bits & kHalfMagnitudeMask) << kExtraMantissaBits;
  Uints if_finite = (Uints)((Floats)shifted * 0x1p112f);
  Uints if_not_finite = shifted | kFloatInfinityBits;
  Ints is_not_finite = shifted >= (kHalfInfinityBits << kExtraMantissaBits);
  Uints magnitude = is_not_finite ? if_not_finite : if_finite;
  Uints sign = (bits & kHalfSignBit) << 16;
  return (Floats)(magnitude | sign);
}

// The caller has clamped `x` to the range of a half, so a value that is not finite is NaN.
INLINE Halves narrow(Floats x) {
  Uints magnitude = (Uints)x & kFloatMagnitudeMask;
  Uints scaled = (Uints)((Floats)magnitude * 0x1p-112f);
  // Adding just under a half of the last place, and one more if that place is odd, rounds to the
  // nearest value and ties to the even one.
  constexpr uint32_t kJustUnderHalf = (1 << (kExtraMantissaBits - 1)) - 1;
  Uints is_odd = (scaled >> kExtraMantissaBits) & 1;
  Uints rounded = (scaled + kJustUnderHalf + is_odd) >> kExtraMantissaBits;
  Uints half = magnitude >= kFloatInfinityBits ? Uints{} + kHalfNanBits : rounded;
  Uints sign = ((Uints)x >> 16) & kHalfSignBit;
  return __builtin_convertvector(half | sign, Halves);
}

INLINE Floats floor(Floats x) {
  Floats nearest = (x + kRoundingBias) - kRoundingBias;
  return nearest > x ? nearest - 1 : nearest;
}

INLINE Floats fraction(Floats x) {
  return x - floor(x);
}

INLINE Floats scale_by_exponent(Floats y, Floats x) {
  // The low bits hold floor(x). The shift drops the high ones, which are kRoundingBiasBits.
  Uints exponent = (Uints)(floor(x) + kRoundingBias);
  Floats power_of_two = (Floats)((exponent + kFloatExponentBias) << kFloatMantissaBits);
  return y * power_of_two;
}

INLINE Bytes look_up(Bytes table, Bytes codes) {
  Bytes values;
  for (size_t i = 0; i < sizeof(Bytes); ++i) {
    values[i] = table[codes[i]];
  }
  return values;
}

INLINE Ints load_codes(const int8_t* codes) {
  return *reinterpret_cast<const FourCodes*>(codes) + Ints{};
}

// Both sides are signed. A pair of products is at most 2 * 127 * 127, so it is summed in 16 bits.
template <NumberFormat Format>
struct Dot : FullRange {
  static constexpr int kTileRows = kMaxTileRows;
  static constexpr int kLaneOffset = 0;
  static constexpr int kUnsignedLimit = kLargestCode;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
    Shorts a = (Shorts)lanes;
    Shorts b = (Shorts)broadcast;
    // A shift to the left and back extends the sign of a value's low half.
    Shorts low_products = ((a << 8) >> 8) * ((b << 8) >> 8);
    Shorts high_products = (a >> 8) * (b >> 8);
    Ints pairs = (Ints)(low_products + high_products);
    return sum + ((pairs << 16) >> 16) + (pairs >> 16);
  }
};

using AttentionDot = Dot<NumberFormat::careful>;

}  // namespace
}  // namespace lorgnette
