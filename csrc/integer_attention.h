// A tower's attention on integer products: one sequence, a head size that is a multiple of kGroup.
//
// Queries lie along the lanes, so the softmax needs no reduction across a vector, and its weights come out in the
// layout that the next product reads. Weights are coded against the largest in their group of keys rather than in
// the row, or one dominant key would round all the diffuse ones to zero.
#pragma once

#include "quantize.h"

namespace lorgnette {
namespace {

struct IntegerAttention {
  static constexpr int kRows = kTileRows >= 8 ? 8 : 4;  // divides a group
  static constexpr int kQueries = 2 * kLanes;
  static constexpr int kRowsAhead = 8;

  struct Head {
    int8_t* keys;    // [channel / kGroup][key][kGroup]
    int8_t* values;  // [key / kGroup][channel / kGroup][key / 4][channel][4]
    Scaling* scalings;
    float *value_means, *value_scales;
  };

  const AttentionOp& op;
  int64_t keys;  // padded
  Head all;
  float *copy, *means, *scratch;
  int8_t* queries;
  F (*results)[2];

  IntegerAttention(const AttentionOp& op, Arena& arena) : op(op), keys(round_up(op.keys, kGroup)) {
    int64_t channels = op.heads * op.dim;
    all = {shared<int8_t>(arena, channels * keys), shared<int8_t>(arena, channels * keys),
           shared<Scaling>(arena, op.heads * keys), shared<float>(arena, channels), shared<float>(arena, channels)};
    copy = own<float>(arena, keys * op.dim);
    means = own<float>(arena, op.dim);
    scratch = own<float>(arena, 2 * op.dim);
    queries = own<int8_t>(arena, kQueries * op.dim);
    results = own<F[2]>(arena, op.dim);
  }

  Head head_at(int h) const {
    return {all.keys + h * op.dim * keys, all.values + h * op.dim * keys, all.scalings + h * keys,
            all.value_means + h * op.dim, all.value_scales + h * op.dim};
  }

  // What all keys share moves every score of a query alike, and what all values share passes through the average.
  // Neither deserves any of the 8 bits.
  void copy_centred(Rows<const float> x, int h, float* mean) const {
    memset(mean, 0, op.dim * sizeof(float));
    for (int r = 0; r < op.keys; ++r)
      for (int c = 0; c < op.dim; c += kLanes) {
        prefetch(row(x, r + kRowsAhead) + h * op.dim + c);
        F v = load(row(x, r) + h * op.dim + c);
        store(copy + r * op.dim + c, v);
        store(mean + c, fma(v, splat(1.f / op.keys), load(mean + c)));
      }
    for (int r = 0; r < keys; ++r)
      for (int c = 0; c < op.dim; c += kLanes)
        store(copy + r * op.dim + c, r < op.keys ? load(copy + r * op.dim + c) - load(mean + c) : F{});
  }

  void code_head(int h) const {
    Head head = head_at(h);
    copy_centred(op.k, h, means);
    for (int r = 0; r < keys; ++r)
      head.scalings[r] =
          quantize<false>(copy + r * op.dim, nullptr, op.dim, scratch, head.keys + r * kGroup, keys * kGroup);
    copy_centred(op.v, h, head.value_means);
    for (int c = 0; c < op.dim; c += kLanes) {
      F magnitude{};
      for (int r = 0; r < op.keys; ++r) magnitude = larger_magnitude(magnitude, load(copy + r * op.dim + c));
      F scale = max(splat(1e-30f), magnitude / kBroadcastLimit), inverse = 1 / scale;
      store(head.value_scales + c, scale);
      for (int r = 0; r < keys; r += 4) {
        U word{};
        UNROLL for (int i = 0; i < 4; ++i)
          word |= ((U)fma(load(copy + (r + i) * op.dim + c), inverse, splat(kRound)) & 255) << 8 * i;
        store(value_codes(head, r / kGroup * kGroup, c) + r % kGroup * kGroup, word);
      }
    }
  }

  int8_t* value_codes(const Head& head, int64_t first_key, int channel) const {
    return head.values + first_key * op.dim + channel / kGroup * kGroup * kGroup + channel % kGroup * 4;
  }

  // The scores of a group of keys, still without the queries' scales, and the largest for each query.
  __attribute__((noinline)) void score(const Head& head, int first_key, F (*scores)[2], F* top) const {
    F best[2] = {splat(-__FLT_MAX__), splat(-__FLT_MAX__)};
    for (int first = 0; first < kGroup; first += kRows) {
      const Scaling* scaling = head.scalings + first_key + first;
      I sum[kRows][2];
      UNROLL for (int r = 0; r < kRows; ++r) sum[r][0] = sum[r][1] = I{} + scaling[r].start;
      int g = 0;
      do {
        integer_tile<false, kGroup, 4>(sum, queries + g * kPanelGroupBytes,
                                      head.keys + (g * keys + first_key + first) * kGroup);
      } while (++g < op.dim / kGroup);
      UNROLL for (int r = 0; r < kRows; ++r)
        UNROLL for (int v = 0; v < 2; ++v) {
          scores[first + r][v] = to_float(sum[r][v]) * scaling[r].scale;
          best[v] = max(best[v], scores[first + r][v]);
        }
    }
    for (int v = 0; v < 2; ++v) {
      if (int count = op.keys - first_key; count < kGroup) {
        best[v] = scores[0][v];
        for (int r = 1; r < kGroup; ++r) {
          if (r >= count) scores[r][v] = splat(-__FLT_MAX__);
          best[v] = max(best[v], scores[r][v]);
        }
      }
      top[v] = best[v];
    }
  }

  // Codes the weights of one vector of queries, and returns their sum. A parabola is within half a code of 2^x.
  INLINE F weigh(const F (*scores)[2], int v, F top, F scale, I (*weights)[2]) const {
    constexpr float limit = Dot<true>::kUnsignedLimit - 0.5f, whole = 0x1p23f;
    I total{};
    for (int step = 0; step < kGroupSteps; ++step) {
      U word{};
      UNROLL for (int i = 0; i < 4; ++i) {
        F x = max(splat(-16), (scores[step * 4 + i][v] - top) * scale), f = fraction(x);
        F y = fma(fma(splat(0.33718944f * limit), f, splat(0.65763628f * limit)), f, splat(1.00172476f * limit));
        U code = (U)(times_two_to_floor(y, x) + whole);  // its exponent bits are shifted out or masked
        word |= i ? code << 8 * i : code & 255;
      }
      weights[step][v] = (I)word;
      total = Dot<true>::add(total, (I)word, I{} + 0x01010101);
    }
    return to_float(total);
  }

  __attribute__((noinline)) void gather(const Head& head, int first_key, const I (*weights)[2], const F* old,
                                        const F* fresh) const {
    for (int c = 0; c < op.dim; c += kRows) {
      I sum[kRows][2] = {};
      integer_tile<true, 4, 4 * kGroup>(sum, reinterpret_cast<const int8_t*>(weights), value_codes(head, first_key, c));
      UNROLL for (int r = 0; r < kRows; ++r)
        UNROLL for (int v = 0; v < 2; ++v)
          results[c + r][v] = fma(to_float(sum[r][v]), fresh[v], results[c + r][v] * old[v]);
    }
  }

  void attend(int h, int first_query) const {
    Head head = head_at(h);
    int count = lesser(kQueries, op.queries - first_query);
    float scales[kQueries];
    for (int r = 0; r < kQueries; ++r) {
      const float* q = row(op.q, first_query + lesser(r, count - 1)) + h * op.dim;
      scales[r] = quantize_into_panel<false>(q, op.dim, scratch, queries, r) * op.scale * kLog2e;
      for (int c = 0; c < op.dim; c += 16) {
        prefetch(q + kQueries * op.q.stride + c);
        prefetch(row(op.out, first_query + r) + h * op.dim + c);
      }
    }
    memset(results, 0, op.dim * sizeof(*results));
    F best[2] = {splat(-__FLT_MAX__), splat(-__FLT_MAX__)}, total[2] = {};
    for (int first_key = 0; first_key < op.keys; first_key += kGroup) {
      F scores[kGroup][2], top[2], old[2], fresh[2];
      I weights[kGroupSteps][2];
      score(head, first_key, scores, top);
      for (int v = 0; v < 2; ++v) {
        F scale = load(scales + v * kLanes), merged = max(best[v], top[v]);
        old[v] = exp2((best[v] - merged) * scale), fresh[v] = exp2((top[v] - merged) * scale);
        total[v] = fma(weigh(scores, v, top[v], scale, weights), fresh[v], total[v] * old[v]);
        best[v] = merged;
      }
      gather(head, first_key, weights, old, fresh);
    }
    F inverse[2] = {1 / total[0], 1 / total[1]};
    for (int c = 0; c < op.dim; ++c)
      for (int v = 0; v < 2; ++v)
        results[c][v] = fma(results[c][v] * inverse[v], splat(head.value_scales[c]), splat(head.value_means[c]));
    for (int r = 0; r < count; ++r) {
      float* out = row(op.out, first_query + r) + h * op.dim;
      for (int c = 0; c < op.dim; ++c) out[c] = reinterpret_cast<const float*>(results[c])[r];
    }
  }

  void run(const Arena& arena) const {
    deal(arena, op.heads, 1, [&](int h) { code_head(h); });
    int parts = ceil_div(op.queries, kQueries);
    deal(arena, op.heads * parts, 8, [&](int task) { attend(task / parts, task % parts * kQueries); });
  }
};

void integer_attention(const AttentionOp& op, Arena& arena) {
  IntegerAttention kernel(op, arena);
  if (arena.base) kernel.run(arena);
}

}  // namespace
}  // namespace lorgnette
