// AVX-512 with VNNI: 32 registers of 16 lanes. isa.h describes what is defined here.
#pragma once

#include "isa_common.h"

#ifdef EMULATE_AVX512
#include "emulate.h"
#else
#include <immintrin.h>
#endif

namespace lorgnette {
namespace {

constexpr int kLanes = 16;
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
  return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
}

INLINE Floats max(Floats a, Floats b) {
  return (Floats)_mm512_max_ps((__m512)a, (__m512)b);
}

INLINE Floats min(Floats a, Floats b) {
  return (Floats)_mm512_min_ps((__m512)a, (__m512)b);
}

INLINE Floats widen(Halves x) {
  return (Floats)_mm512_cvtph_ps((__m256i)x);
}

INLINE Halves narrow(Floats x) {
  return (Halves)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE Floats fraction(Floats x) {
  return (Floats)_mm512_reduce_ps((__m512)x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

INLINE Floats scale_by_exponent(Floats y, Floats x) {
  return (Floats)_mm512_scalef_ps((__m512)y, (__m512)x);
}

INLINE Bytes look_up(Bytes table, Bytes codes) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

INLINE Ints load_codes(const int8_t* codes) {
  return *reinterpret_cast<const FourCodes*>(codes) + Ints{};
}

#define HAS_PAIR_PRODUCTS

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

// vpdpbusd multiplies unsigned by signed bytes and sums them in 32 bits. Nothing saturates, so
// every format can have all 8 bits.
template <NumberFormat Format>
struct Dot : FullRange {
  static constexpr int kTileRows = kMaxTileRows;
  static constexpr int kLaneOffset = 128;
  static constexpr int kUnsignedLimit = 255;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)lanes, (__m512i)broadcast);
  }
};

using AttentionDot = Dot<NumberFormat::careful>;

}  // namespace
}  // namespace lorgnette
