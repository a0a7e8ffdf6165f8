// What the headers of all instruction sets build on: hints to the compiler, the fields of a float,
// and the contract of the integer product.
#pragma once

#include "kernels.h"

// A tile's sums stay in registers only if every function that touches them is inlined and every
// loop over them is unrolled.
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
// This marks a function whose inner loop needs all the registers, and so is compiled on its own.
#define NOINLINE __attribute__((noinline))

namespace lorgnette {
namespace {

constexpr int kFloatMantissaBits = 23;
constexpr int kFloatExponentBias = 127;
constexpr int32_t kFloatMagnitudeMask = 0x7FFFFFFF;
constexpr float kLowestFloat = -__FLT_MAX__;

// Floats near 1.5 * 2^23 lie exactly 1 apart. So adding this to a value of magnitude below 2^22
// rounds it to the nearest integer, and the sum's bits are kRoundingBiasBits plus that integer.
constexpr float kRoundingBias = 0x1.8p23f;
constexpr int32_t kRoundingBiasBits = 0x4B400000;

// The integer product works on 8-bit codes, of which a 32-bit lane holds this many.
constexpr int kCodesPerLane = 4;
using FourCodes __attribute__((may_alias)) = int32_t;

// The integer product of a number format, which each instruction set defines.
//
// `add(sum, lanes, broadcast)` multiplies the four codes in each lane of `lanes` by the four of
// `broadcast`, and adds the four products to that lane of `sum`. In a matmul, `lanes` has weights
// of a different output in each lane, and `broadcast` has four inputs of one row. A sum may be in a
// form of its own until `total(sum)` turns it into 32 bits.
//
// It also states these constants:
//   kTileRows        The rows of a tile (tiles.h) whose sums fit in registers.
//   kBroadcastLimit  Codes on the side of `broadcast` are signed, and lie within this limit.
//   kLaneLimit       Those on the side of `lanes` lie within plus or minus this limit.
//   kLaneOffset      They are stored with this added, because x86 wants that side unsigned.
//   kUnsignedLimit   In attention, lanes that are never negative may instead run from 0 to
//                    this limit, without an offset.
//   kHasShortSums    Whether a sum has 16 bits, which short_sums.h explains.
//   kDroppedBits     The low bits that a short sum drops of each pair of products.
//   kLimitsNorms     Whether the codes of both sides must have the norms of short_sums.h.
//   kLimitsPairs     Whether two neighbours on the side of `broadcast` must also add up to no more
//                    than kLargestPair.
//   kBroadcastBytes  The size of a code on the side of `broadcast`. If it is 2, `add` multiplies
//                    two codes of 16 bits, and so takes two passes: one for the first and third of
//                    every four inputs, and one for the others. `lanes_of_pass` widens those.
//
// In the format int4, the lanes hold codes from 0 to 15 without an offset, and a sum starts from 0
// and covers one chunk.
template <NumberFormat Format>
struct Dot;

constexpr int kLargestCode = 127;
constexpr int kLargestPair = 129;

// The base of a `Dot` that takes any codes of 8 bits, and sums them exactly in 32.
struct FullRange {
  static constexpr int kBroadcastLimit = kLargestCode;
  static constexpr int kLaneLimit = kLargestCode;
  static constexpr bool kHasShortSums = false;
  static constexpr int kDroppedBits = 0;
  static constexpr bool kLimitsNorms = false;
  static constexpr bool kLimitsPairs = false;
  static constexpr int kBroadcastBytes = 1;

  template <class Sum>
  static INLINE Sum total(Sum sum) {
    return sum;
  }
};

}  // namespace
}  // namespace lorgnette
