// Selects the header for the instruction set that is being compiled. Only those headers differ
// between levels: all else is written once, with the compiler's operators on vector types.
//
// Each of them defines:
//   kLanes                        the 32-bit values in a vector
//   Floats, Ints, Uints, Halves   vectors of kLanes values
//   Bytes                         the bytes of a vector of Ints
//   kMaxTileRows                  the most rows that a tile of any `Dot` has
//   kFloatTileVectors             the width of a float tile in tiles.h, which must fit in registers
//   fma(a, b, c)                  a * b + c
//   max(a, b), min(a, b)          which return b if either is NaN, as x86 does
//   widen(halves), narrow(floats) conversions between 16 and 32 bits, rounding to nearest
//   fraction(x)                   x - floor(x)
//   scale_by_exponent(y, x)       y * 2^floor(x)
//   look_up(table, codes)         table[code] for each byte, from a table of 16 that is repeated
//   load_codes(address)           four codes, in the form that `Dot::add` takes as `broadcast`
//   Dot<NumberFormat>             the product of 8-bit codes, which isa_common.h describes
//   AttentionDot                  the same for both products of eight_bit_attention.h
//
// One that multiplies pairs of 16-bit integers faster than floats also defines HAS_PAIR_PRODUCTS
// and
//   add_pair_products(sum, a, b)  which adds both products of each lane's signed halves to `sum`
//
// To add an instruction set, write its header and select it below. Then add its level to
// CMakeLists.txt, to the end of kernels.h, to levels.h, and to the names in ops/native.py.
#pragma once

// GCC 12 takes the undefined operands in its own intrinsics for bugs.
#if defined(__AVX2__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#if defined(__AVX512VNNI__) || defined(EMULATE_AVX512)
#include "isa_avx512.h"
#elif defined(__AVXVNNI__) || defined(EMULATE_AVX_VNNI)
#include "isa_avx_vnni.h"
#elif defined(__AVX2__)
#include "isa_avx2.h"
#elif defined(USE_NEON)
#include "isa_neon.h"
#else
#include "isa_portable.h"
#endif
