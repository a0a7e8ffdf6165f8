// The AVX-512 intrinsics that isa_avx512.h uses, computed lane by lane, so that any CPU can test
// those kernels. Where the CPU has the real ones, a test holds both builds to the same bits.
#pragma once

#include <cmath>
#include <cstdint>

namespace {

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));

// Each intrinsic below implements only the rounding that isa_avx512.h asks of it.
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;
constexpr int _MM_FROUND_TO_NEG_INF = 1;
constexpr int _MM_FROUND_NO_EXC = 8;

// Returns the vector whose lane i is `lane_value(i)`.
template <class Vector, class Function>
Vector make_vector(Function lane_value) {
  Vector result;
  for (int i = 0; i < 16; ++i) {
    result[i] = lane_value(i);
  }
  return result;
}

// A half has a sign bit, 5 bits of exponent with a bias of 15, and 10 bits of mantissa.
constexpr int kHalfSignBit = 0x8000;
constexpr int kHalfInfinityBits = 0x7C00;
constexpr int kHalfNanBits = 0x7E00;
constexpr int kHalfMantissaBits = 10;
constexpr int kHalfImplicitOne = 1 << kHalfMantissaBits;
constexpr int kHalfExponentBias = 15;
constexpr int kHalfMinExponent = -14;   // that of the smallest normal value, and of the subnormals
constexpr float kHalfOverflow = 65520;  // the least value that rounds to infinity

float half_magnitude(int bits) {
  if (bits > kHalfInfinityBits) {
    return NAN;
  }
  if (bits == kHalfInfinityBits) {
    return INFINITY;
  }
  int biased_exponent = bits >> kHalfMantissaBits;
  int mantissa = bits & (kHalfImplicitOne - 1);
  if (biased_exponent == 0) {
    return ldexpf(mantissa, kHalfMinExponent - kHalfMantissaBits);
  }
  int exponent = biased_exponent - kHalfExponentBias;
  return ldexpf(kHalfImplicitOne + mantissa, exponent - kHalfMantissaBits);
}

float half_to_float(uint16_t half) {
  float magnitude = half_magnitude(half & ~kHalfSignBit);
  return (half & kHalfSignBit) ? -magnitude : magnitude;
}

uint16_t float_to_half(float x) {
  int sign = __builtin_signbit(x) ? kHalfSignBit : 0;
  float magnitude = fabsf(x);
  if (__builtin_isnan(x)) {
    return sign | kHalfNanBits;
  }
  if (magnitude >= kHalfOverflow) {
    return sign | kHalfInfinityBits;
  }
  bool subnormal = magnitude < 0x1p-14f;
  int exponent = subnormal ? kHalfMinExponent : ilogbf(x);
  int significand = nearbyintf(ldexpf(magnitude, kHalfMantissaBits - exponent));
  // The significand's implicit one, and any carry from its rounding, add to the exponent's field.
  return sign | (((exponent - kHalfMinExponent) << kHalfMantissaBits) + significand);
}

// The sum is unsigned so that it wraps around, as the instruction's does.
int32_t add_byte_products(uint32_t sum, int32_t unsigned_bytes, int32_t signed_bytes) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += uint8_t(unsigned_bytes >> shift) * int8_t(signed_bytes >> shift);
  }
  return sum;
}

// Returns x - floor(x). The instruction also rounds this subtraction down, which matters for an x
// just below zero: the result must not round up to 1.
float fraction_rounded_down(float x) {
  float whole = floorf(x);
  float fraction = x - whole;
  bool rounded_up = fraction + whole > x;
  return rounded_up ? nextafterf(fraction, 0) : fraction;
}

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return make_vector<__m512>([&](int i) { return fmaf(a[i], b[i], c[i]); });
}

__m512 _mm512_max_ps(__m512 a, __m512 b) {
  return make_vector<__m512>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}

__m512 _mm512_min_ps(__m512 a, __m512 b) {
  return make_vector<__m512>([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}

__m512 _mm512_cvtph_ps(__m256i a) {
  return make_vector<__m512>([&](int i) { return half_to_float(a[i]); });
}

__m256i _mm512_cvtps_ph(__m512 a, int /* rounding */) {
  return make_vector<__m256i>([&](int i) { return float_to_half(a[i]); });
}

__m512 _mm512_reduce_ps(__m512 a, int /* rounding */) {
  return make_vector<__m512>([&](int i) { return fraction_rounded_down(a[i]); });
}

__m512 _mm512_scalef_ps(__m512 a, __m512 b) {
  return make_vector<__m512>([&](int i) { return a[i] * exp2f(floorf(b[i])); });
}

// Each byte of `b`, which must be below 16, selects one of the 16 bytes of `a` in its own quarter.
__m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  using ByteVector = uint8_t __attribute__((vector_size(64)));
  ByteVector table = (ByteVector)a;
  ByteVector indices = (ByteVector)b;
  ByteVector result;
  for (int i = 0; i < 64; ++i) {
    result[i] = table[i / 16 * 16 + indices[i]];
  }
  return (__m512i)result;
}

__m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  return make_vector<__m512i>([&](int i) {
    return uint32_t(sum[i]) + int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16);
  });
}

__m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  return make_vector<__m512i>([&](int i) { return add_byte_products(sum[i], a[i], b[i]); });
}

}  // namespace
