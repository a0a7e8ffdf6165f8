// What AVX2 and AVX-VNNI share, which is all but the integer product: 16 registers of 8 lanes, with
// FMA and F16C. isa.h describes what is defined here.
#pragma once

#include <immintrin.h>

#include "isa_common.h"

namespace lorgnette {
namespace {

constexpr int kLanes = 8;
// A tile of 6 x 2 sums leaves 4 registers: 2 for weights, 1 for a broadcast input and 1 to spare.
constexpr int kMaxTileRows = 6;
constexpr int kFloatTileVectors = 2;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));
using Uints = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
using Halves = Half __attribute__((vector_size(kLanes * sizeof(Half))));

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats max(Floats a, Floats b) {
  return _mm256_max_ps(a, b);
}

INLINE Floats min(Floats a, Floats b) {
  return _mm256_min_ps(a, b);
}

INLINE Floats widen(Halves x) {
  return _mm256_cvtph_ps((__m128i)x);
}

INLINE Halves narrow(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE Floats fraction(Floats x) {
  return x - _mm256_floor_ps(x);
}

INLINE Floats scale_by_exponent(Floats y, Floats x) {
  Ints exponent = (Ints)_mm256_cvtps_epi32(_mm256_floor_ps(x));
  Floats power_of_two = (Floats)((exponent + kFloatExponentBias) << kFloatMantissaBits);
  return y * power_of_two;
}

INLINE Bytes look_up(Bytes table, Bytes codes) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

INLINE Ints load_codes(const int8_t* codes) {
  return *reinterpret_cast<const FourCodes*>(codes) + Ints{};
}

}  // namespace
}  // namespace lorgnette
