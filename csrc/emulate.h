// The AVX-512 intrinsics that isa.h uses, lane by lane, so that any CPU can test those kernels.
// Where the CPU has the real ones, a test holds the two builds to the same bits.
#pragma once

#include <cmath>
#include <cstdint>

namespace {

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));

#define EACH_LANE(Result, value)                   \
  Result result;                                   \
  for (int i = 0; i < 16; ++i) result[i] = value;  \
  return result

float half_to_float(uint16_t half) {
  int exponent = half >> 10 & 31, mantissa = half & 1023;
  float magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                    : exponent     ? ldexpf(1024 + mantissa, exponent - 25)
                                   : ldexpf(mantissa, -24);
  return half >> 15 ? -magnitude : magnitude;
}

uint16_t float_to_half(float x) {
  int sign = __builtin_signbit(x) ? 0x8000 : 0;
  if (x != x) return sign | 0x7E00;
  if (fabsf(x) >= 65520) return sign | 0x7C00;
  int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
  return sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(fabsf(x), 10 - exponent))));
}

int32_t dot_bytes(uint32_t sum, int32_t unsigned_bytes, int32_t signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(unsigned_bytes >> shift) * int8_t(signed_bytes >> shift);
  return sum;
}

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH_LANE(__m512, fmaf(a[i], b[i], c[i])); }
__m512 _mm512_max_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] > b[i] ? a[i] : b[i]); }
__m512 _mm512_min_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] < b[i] ? a[i] : b[i]); }
__m512 _mm512_cvtph_ps(__m256i a) { EACH_LANE(__m512, half_to_float(a[i])); }
__m256i _mm512_cvtps_ph(__m512 a, int /* to nearest */) { EACH_LANE(__m256i, float_to_half(a[i])); }
__m512 _mm512_scalef_ps(__m512 a, __m512 b) { EACH_LANE(__m512, a[i] * exp2f(floorf(b[i]))); }
__m512i _mm512_dpbusd_epi32(__m512i s, __m512i a, __m512i b) { EACH_LANE(__m512i, dot_bytes(s[i], a[i], b[i])); }

// The subtraction rounds down too, which matters just below zero.
float above_floor(float x) {
  float whole = floorf(x), rest = x - whole;
  return rest + whole > x ? nextafterf(rest, 0) : rest;
}
__m512 _mm512_reduce_ps(__m512 a, int /* down */) { EACH_LANE(__m512, above_floor(a[i])); }

}  // namespace
