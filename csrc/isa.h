// Selects the header for the instruction set that is being compiled. Only those headers differ
// between levels: all else is written once, with the compiler's operators on vector types.
//
// Each of them defines:
//   kLanes                        the 32-bit values in a vector
//   Floats, Ints, Uints, Halves   vectors of kLanes values
//   Bytes                         the bytes of a vector of Ints
//   kTileRows, kFloatTileVectors  the sizes of the tiles in tiles.h, which must fit in registers
//   fma(a, b, c)                  a * b + c
//   max(a, b), min(a, b)          which return b if either is NaN, as x86 does
//   widen(halves), narrow(floats) conversions between 16 and 32 bits, rounding to nearest
//   fraction(x)                   x - floor(x)
//   scale_by_exponent(y, x)       y * 2^floor(x)
//   look_up(table, codes)         table[code] for each byte, from a table of 16 that is repeated
//   Dot<NumberFormat>             the product of 8-bit codes, which isa_common.h describes
//
// To add an instruction set, such as NEON, write its header and select it below. One that differs
// from another only in its integer product, as AVX-VNNI does from AVX2, needs only another `Dot`.
// Then add its level to CMakeLists.txt, to the end of kernels.h, and to `usable_levels` in
// runtime.h.
#pragma once

// GCC 12 takes the undefined operands in its own intrinsics for bugs.
#if defined(__AVX2__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#if defined(__AVX512VNNI__) || defined(EMULATE_AVX512)
#include "isa_avx512.h"
#elif defined(__AVX2__)
#include "isa_avx2.h"
#else
#include "isa_portable.h"
#endif
