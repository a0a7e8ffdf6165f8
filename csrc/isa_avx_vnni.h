// The integer product of AVX-VNNI, which Intel's laptops and desktops have from Alder Lake on. It
// is that of AVX-512 VNNI on vectors half as wide.
#pragma once

#include "isa_avx_common.h"

namespace lorgnette {
namespace {

#define HAS_PAIR_PRODUCTS

#ifdef EMULATE_AVX_VNNI

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
}

// Gives the bits of vpdpbusd with AVX2, so that tests and the quality gate can run without it.
INLINE Ints add_byte_products(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  __m256i a = (__m256i)unsigned_bytes;
  __m256i b = (__m256i)signed_bytes;
  __m256i even_a = _mm256_and_si256(a, _mm256_set1_epi16(0xFF));
  __m256i even_b = _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8);
  __m256i even = _mm256_madd_epi16(even_a, even_b);
  __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
  return (Ints)_mm256_add_epi32((__m256i)sum, _mm256_add_epi32(even, odd));
}

#else

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

INLINE Ints add_byte_products(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)unsigned_bytes,
                                       (__m256i)signed_bytes);
}

#endif

// Nothing saturates, so every format can have all 8 bits.
template <NumberFormat Format>
struct Dot : FullRange {
  // The instruction takes 5 cycles and two start in each, so 10 sums are needed to keep it busy.
  static constexpr int kTileRows = kMaxTileRows;
  static constexpr int kLaneOffset = 128;
  static constexpr int kUnsignedLimit = 255;

  static INLINE Ints add(Ints sum, Ints lanes, Ints broadcast) {
    return add_byte_products(sum, lanes, broadcast);
  }
};

using AttentionDot = Dot<NumberFormat::careful>;

}  // namespace
}  // namespace lorgnette
