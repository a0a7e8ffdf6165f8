// The few operations that differ by instruction set. All else is written once, on the compiler's vector types.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(EMULATE_AVX512)
#include "emulate.h"
#elif defined(__AVX2__)
#ifndef __clang__  // GCC 12 mistakes its own intrinsics' undefined operands for bugs
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace lorgnette {
namespace {

// A matmul tile is kTileRows by two vectors of accumulators, leaving registers for weights and broadcasts.
// A float tile is kFloatRows by kFloatVectors.
#if defined(__AVX512VNNI__) || defined(EMULATE_AVX512)
#define ISA_AVX512
constexpr int kLanes = 16, kTileRows = 12, kFloatVectors = 4;
#elif defined(__AVX2__)
#define ISA_AVX2
constexpr int kLanes = 8, kTileRows = 4, kFloatVectors = 2;
#else
constexpr int kLanes = 4, kTileRows = 4, kFloatVectors = 2;
#endif
constexpr int kFloatRows = 6;

using F = float __attribute__((vector_size(kLanes * 4)));
using I = int32_t __attribute__((vector_size(kLanes * 4)));
using U = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = Half __attribute__((vector_size(kLanes * 2)));

// Adding this to a float below 2^22 rounds it and leaves the integer in the low bits.
constexpr float kRound = 12582912.f;
constexpr int32_t kRoundBits = 0x4B400000;

// Integer products take four bytes from each lane of one operand and four broadcast bytes of the other.
// Codes in lanes lie within +-kLaneLimit and are stored plus kOffset, because x86 wants that side unsigned.
constexpr int kBroadcastLimit = 127;
template <bool Fast>
struct Dot;

#if defined(ISA_AVX512)

INLINE F fma(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE F max(F a, F b) { return (F)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE F min(F a, F b) { return (F)_mm512_min_ps((__m512)a, (__m512)b); }
INLINE F widen(Halves h) { return (F)_mm512_cvtph_ps((__m256i)h); }
INLINE Halves narrow(F x) { return (Halves)_mm512_cvtps_ph((__m512)x, 0); }
INLINE F fraction(F x) { return (F)_mm512_reduce_ps((__m512)x, 9); }
INLINE F times_two_to_floor(F y, F x) { return (F)_mm512_scalef_ps((__m512)y, (__m512)x); }

template <bool Fast>
struct Dot {
  static constexpr int kLaneLimit = 127, kOffset = 128, kUnsignedLimit = 255;
  static INLINE I add(I sum, I lanes, I broadcast) {
    return (I)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)lanes, (__m512i)broadcast);
  }
};

#elif defined(ISA_AVX2)

INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
INLINE F widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves narrow(F x) { return (Halves)_mm256_cvtps_ph(x, 0); }
INLINE F fraction(F x) { return x - _mm256_floor_ps(x); }
INLINE F times_two_to_floor(F y, F x) { return y * (F)(((I)_mm256_cvtps_epi32(_mm256_floor_ps(x)) + 127) << 23); }

// vpmaddubsw saturates at 16 bits unless one side has 7. Giving both 7 would be quicker, but fails the quality gate.
template <>
struct Dot<true> {
  static constexpr int kLaneLimit = 63, kOffset = 64, kUnsignedLimit = 127;
  static INLINE I add(I sum, I lanes, I broadcast) {
    return sum + (I)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)lanes, (__m256i)broadcast), _mm256_set1_epi16(1));
  }
};

// With 8 bits, moving the sign across keeps a pair of products within 2 * 127 * 127.
template <>
struct Dot<false> {
  static constexpr int kLaneLimit = 127, kOffset = 0;
  static INLINE I add(I sum, I lanes, I broadcast) {
    __m256i w = (__m256i)lanes;
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)broadcast, w));
    return sum + (I)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  }
};

#else

INLINE F fma(F a, F b, F c) { return a * b + c; }
INLINE F max(F a, F b) { return a > b ? a : b; }
INLINE F min(F a, F b) { return a < b ? a : b; }

// Shifted into place, a half is the right float divided by 2^112, subnormals included.
INLINE F widen(Halves h) {
  U bits = __builtin_convertvector(h, U), magnitude = (bits & 0x7FFF) << 13;
  U value = magnitude >= (0x7C00 << 13) ? magnitude | 0x7F800000 : (U)((F)magnitude * 0x1p112f);
  return (F)(value | (bits & 0x8000) << 16);
}
INLINE Halves narrow(F x) {
  U magnitude = (U)x & 0x7FFFFFFF, scaled = (U)((F)magnitude * 0x1p-112f);
  U half = magnitude >= 0x7F800000 ? U{} + 0x7E00 : (scaled + 0xFFF + (scaled >> 13 & 1)) >> 13;
  return __builtin_convertvector(half | ((U)x >> 16 & 0x8000), Halves);
}

INLINE F floor(F x) {
  F nearest = (x + kRound) - kRound;
  return nearest > x ? nearest - 1 : nearest;
}
INLINE F fraction(F x) { return x - floor(x); }
INLINE F times_two_to_floor(F y, F x) { return y * (F)(((U)(floor(x) + kRound) + 127) << 23); }

template <bool Fast>
struct Dot {
  static constexpr int kLaneLimit = 127, kOffset = 0, kUnsignedLimit = 127;
  static INLINE I add(I sum, I lanes, I broadcast) {
    using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
    Shorts a = (Shorts)lanes, b = (Shorts)broadcast;
    I pairs = (I)((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
    return sum + (pairs << 16 >> 16) + (pairs >> 16);
  }
};

#endif

}  // namespace
}  // namespace lorgnette
