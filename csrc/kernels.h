// What the bindings and the kernels share: plain data, and one table of functions per instruction set.
//
// Nothing here or in a kernel may instantiate a function with external linkage (std::vector, std::min): the linker
// keeps one copy of each, and an AVX-512 copy would crash every other CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lorgnette {

using Half = uint16_t;  // IEEE binary16

constexpr int kGroup = 64;      // inputs that are rotated together; widths are padded to a multiple
constexpr int kBlock = 16;      // tokens in a KV block
constexpr int kWidestLanes = 16;

template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

// 8-bit weights in panels of two vectors of outputs: [panel][input / 4][2][lane][4].
struct Matrix {
  int outputs, inputs;
  bool gated;  // outputs are gates, then values; a panel holds a vector of each
  bool fast;   // one scale a row, and 7-bit weights where that is quicker; otherwise 8 bits and a scale per group
  int8_t* codes;
  uint16_t* scales;      // [panel][span of groups][lane][2], each the upper half of a float
  const float* balance;  // inputs are multiplied by this, and the weights were divided by it
};

// The term up * (down * x). Fused layers give a block-diagonal `up`, so each vector of outputs keeps only the ranks
// that reach it.
struct LowRank {
  struct Span {
    int first, count;
    int64_t offset;
  };
  int rank;
  float down_scale, up_scale;  // the halves are stored normalised, clear of their narrow range
  Half* down;                  // [rank / lanes][input][lane]
  Half* up;                    // per span: [count][lane]
  Span* spans;                 // [panel][2]
};

// y = scale * (matrix * x + low_rank(x)) + bias. Both vectors are readable for a vector past their end.
struct Projection {
  const Matrix* matrix;
  const LowRank* low_rank;  // may be null
  const float *scale, *bias;
};

struct Norm {
  int width;
  bool centred;  // LayerNorm rather than RMSNorm
  float eps;
  const float *weight, *bias;
};

// A choice of weights for each row. Without `slots` every row takes the first.
template <class T>
struct PerRow {
  const T* const* choices;
  const int32_t* slots;
};

enum class Activation { none, silu, gelu, gelu_tanh, soft_cap };

struct LinearOp {
  int rows;
  Rows<const float> x, residual;
  Rows<float> out;
  PerRow<Norm> norm;  // no choices: no norm
  PerRow<Projection> projection;
  int widest_rank;
  Activation activation;
  float cap;
};

struct NormOp {
  int rows;
  Rows<const float> x, residual;
  Rows<float> out;
  PerRow<Norm> norm;
};

struct RotateOp {
  int rows, heads, dim;
  Rows<float> x;
  Rows<const float> cos, sin;  // dim / 2 a row
  PerRow<Norm> norm;           // of each head, first
};

struct AttentionOp {
  int heads, kv_heads, dim, sequences;
  Rows<const float> q, k, v;
  Rows<float> out;
  float scale, cap;

  // Without a cache: sequences of equal size that see all of their own keys.
  int queries, keys;

  // With one: causal, over [block][kv head]{keys [dim][token], values [token][dim]}, dim padded to kWidestLanes.
  Half* cache;
  const int32_t *starts, *lengths;  // each sequence's first row, and its tokens with those rows
  Rows<const int32_t> tables;
  int window;
};

struct Team {
  alignas(64) int arrived;
  alignas(64) unsigned round;
  alignas(64) int tickets;
};

// Every thread of the team calls a kernel with the same arena. Called once with a null `base`, a kernel only counts
// the bytes it needs, so that nothing is allocated, and nothing can throw, inside a parallel region.
struct Arena {
  char* base;
  int thread, threads;
  size_t used;
  Team* team;
};

struct Level {
  const char* name;
  int lanes;
  void (*pack)(const Matrix&, int first, int count, Rows<const float> weights, Arena&);
  void (*pack_bfloat16)(const Matrix&, int first, int count, Rows<const uint16_t> weights, Arena&);
  void (*to_half)(const float*, Half*, int64_t count);
  void (*linear)(const LinearOp&, Arena&);
  void (*norm)(const NormOp&, Arena&);
  void (*rotate)(const RotateOp&, Arena&);
  void (*attention)(const AttentionOp&, Arena&);
  void (*integer_attention)(const AttentionOp&, Arena&);
};

extern const Level portable, avx2, avx512, avx512_emulated;

static inline int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
static inline int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

static inline int result_width(const Matrix& m) { return m.gated ? m.outputs / 2 : m.outputs; }
static inline int span_count(const Matrix& m) { return m.fast ? 1 : ceil_div(m.inputs, kGroup); }
static inline int panel_count(const Matrix& m, int lanes) {
  return ceil_div(result_width(m), m.gated ? lanes : 2 * lanes);
}

// The first output in vector `v` of a panel.
static inline int first_output(const Matrix& m, int panel, int v, int lanes) {
  return m.gated ? v * (m.outputs / 2) + panel * lanes : (2 * panel + v) * lanes;
}

}  // namespace lorgnette
