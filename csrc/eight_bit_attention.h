// A tower's attention with both products on 8-bit codes. It needs a single sequence, and a KV head
// for each query head.
//
// First the threads quantize the keys and values (quantized_keys.h). Then each task takes one panel
// of queries through all keys, a block at a time, with an online softmax as in FlashAttention.
//
// Queries lie along the lanes. So the softmax needs no reduction across a vector, and its weights
// come out as the panel that the second product reads. Weights are quantized against the largest in
// their block of keys rather than the largest of all. Otherwise one dominant key would round all
// the small weights to zero, though together they may matter as much.
#pragma once

#include "quantized_keys.h"

namespace lorgnette {
namespace {

class EightBitAttention {
 public:
  EightBitAttention(const AttentionOp& op, Context& context) : op_(op), keys_(op, context) {
    queries_ = private_scratch<QueryPanel>(context, keys_.channel_groups());
    results_ = private_scratch<PanelFloats>(context, op.head_dim);
  }

  void run(Context& context) const {
    keys_.quantize_all(context);
    int panels_per_head = ceil_div(op_.num_queries, kPanelWidth);
    parallel_for(context, op_.num_heads * panels_per_head, [&](int task) {
      attend(task / panels_per_head, task % panels_per_head * kPanelWidth);
    });
  }

 private:
  // The rows of a tile are keys in the first product and channels in the second. More than 8 would
  // leave a small tile at the end of a group.
  static constexpr int kTileRows = AttentionDot::kTileRows < 8 ? AttentionDot::kTileRows : 8;

  // Weights are relative to 2^reference. A float has range to spare, so the reference may lie this
  // far below the largest score, and the results seldom need to be scaled to a new one.
  static constexpr float kMaxReferenceLag = 24;

  // One group of the channels of a task's queries.
  struct QueryPanel {
    PanelInts codes[kStepsPerGroup];
    PanelFloats scales;  // with the factors that make scores into arguments for `exp2`
  };

  // What is left of a block's weights beside their codes, for a vector of queries.
  struct WeightSummary {
    Floats scale;
    // The sum of the codes before they were rounded. Whatever weight the rounding drops thus goes
    // to the values' centre, which is nearer the truth than giving it to the largest weights.
    Floats total;
  };

  // Runs one task: up to kPanelWidth queries of one head.
  void attend(int head, int first_query) const {
    int num_queries = min(kPanelWidth, op_.num_queries - first_query);
    for (int group = 0; group < keys_.channel_groups(); ++group) {
      quantize_queries(head, first_query, num_queries, group);
    }

    memset(results_, 0, op_.head_dim * sizeof(PanelFloats));
    PanelFloats references = {splat(kLowestFloat), splat(kLowestFloat)};
    PanelFloats total_weights = {};
    for (int index = 0; index < keys_.num_blocks(); ++index) {
      const KeyBlock* block = keys_.block_at(head, index);
      PanelFloats scores[kGroupSize];
      PanelFloats maxima;
      compute_scores(block, op_.num_keys - index * kGroupSize, scores, maxima);

      PanelInts weights[kStepsPerGroup];
      PanelFloats weight_scales;
      for (int v = 0; v < kPanelVectors; ++v) {
        raise_reference(v, maxima[v], references[v], total_weights[v]);
        WeightSummary summary = quantize_weights(scores, v, maxima[v], weights);
        weight_scales[v] = summary.scale * exp2(maxima[v] - references[v]);
        total_weights[v] = fma(summary.total, weight_scales[v], total_weights[v]);
      }
      accumulate_values(block, weights, weight_scales);
    }
    write_output(head, first_query, num_queries, total_weights);
  }

  // Quantizes one group of channels, repeating the last query in any spare columns.
  void quantize_queries(int head, int first_query, int num_queries, int group) const {
    constexpr int kSize = kPanelWidth * kGroupSize;
    int first_channel = head * op_.head_dim + group * kGroupSize;
    int num_channels = op_.head_dim - group * kGroupSize;
    const float* centre = keys_.query_centre(head) + group * kGroupSize;
    float values[kSize];
    for (int column = 0; column < kPanelWidth; ++column) {
      const float* q = row(op_.q, first_query + min(column, num_queries - 1)) + first_channel;
      UNROLL
      for (int c = 0; c < kGroupSize; c += kLanes) {
        store(values + column * kGroupSize + c,
              load_partial(q + c, num_channels - c) - load(centre + c));
      }
      // These are the next task's queries, and the memory for this task's results.
      for (int c = 0; c < kGroupSize; c += kCacheLineFloats) {
        prefetch_to_l2(q + kPanelWidth * op_.q.stride + c);
        prefetch_to_l2(row(op_.out, first_query + column) + first_channel + c);
      }
    }

    int8_t codes[kSize];
    Scaling scalings[kPanelWidth];
    QuantizedRow quantized{{codes, kGroupSize}, {scalings, 1}};
    quantize_by_groups<AttentionDot, Side::lanes>(values, nullptr, kSize, values, quantized);
    QueryPanel& panel = queries_[group];
    for (int column = 0; column < kPanelWidth; ++column) {
      copy_into_panel(codes + column * kGroupSize, kGroupSize, (int8_t*)panel.codes, column);
      panel.scales[column / kLanes][column % kLanes] = scalings[column].scale * op_.scale * kLog2e;
    }
  }

  // Computes the scores of a block, and the largest for each query. `keys_left` are not padding.
  INLINE void compute_scores(const KeyBlock* block, int keys_left, PanelFloats* scores,
                             PanelFloats& maxima) const {
    score_channels</*IsFirst=*/true>(block[0], queries_[0], scores, maxima);
    for (int group = 1; group < keys_.channel_groups(); ++group) {
      score_channels</*IsFirst=*/false>(block[group], queries_[group], scores, maxima);
    }
    if (keys_left >= kGroupSize) {
      return;
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      maxima[v] = scores[0][v];
      for (int key = 1; key < kGroupSize; ++key) {
        if (key >= keys_left) {
          scores[key][v] = splat(kLowestFloat);
        }
        maxima[v] = max(maxima[v], scores[key][v]);
      }
    }
  }

  // Adds one group of channels to the scores, and finds their maxima so far.
  template <bool IsFirst>
  static NOINLINE void score_channels(const KeyBlock& block, const QueryPanel& queries,
                                      PanelFloats* scores, PanelFloats& maxima_out) {
    PanelFloats maxima = {splat(kLowestFloat), splat(kLowestFloat)};
    auto score_tile = [&](int key, auto rows) __attribute__((always_inline)) {
      constexpr int kRows = decltype(rows)::value;
      const Scaling* scalings = block.key_scalings + key;
      PanelInts sums[kRows];
      start_sums(sums, scalings);
      integer_tile<AttentionDot>(sums, (const int8_t*)queries.codes,
                                 block.key_codes + key * kGroupSize);
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats product = to_floats(AttentionDot::total(sums[r][v])) * scalings[r].scale;
          Floats& score = scores[key + r][v];
          Floats earlier = IsFirst ? splat(block.centre_scores[key + r]) : score;
          score = fma(product, queries.scales[v], earlier);
          maxima[v] = max(maxima[v], score);
        }
      }
    };
    constexpr int kLastRows = kGroupSize % kTileRows;
    NO_UNROLL
    for (int key = 0; key < kGroupSize - kLastRows; key += kTileRows) {
      score_tile(key, std::integral_constant<int, kTileRows>{});
    }
    if constexpr (kLastRows > 0) {
      score_tile(kGroupSize - kLastRows, std::integral_constant<int, kLastRows>{});
    }
    maxima_out[0] = maxima[0];
    maxima_out[1] = maxima[1];
  }

  // Moves the reference to a block's largest score, for each query of vector `v` where it lags.
  INLINE void raise_reference(int v, Floats max_score, Floats& reference,
                              Floats& total_weight) const {
    Ints lags = max_score - reference > kMaxReferenceLag;
    if (reduce_sum(lags) == 0) {
      return;
    }
    Floats raised = lags ? max_score : reference;
    Floats factor = exp2(reference - raised);
    reference = raised;
    total_weight *= factor;
    for (int c = 0; c < op_.head_dim; ++c) {
      results_[c][v] *= factor;
    }
  }

  // Returns `factor` * 2^x for x up to 0. A parabola is within half a code of it, and is cheaper
  // than `exp2`.
  static INLINE Floats rough_exp2(Floats x, float factor) {
    constexpr float kMinWeightExponent = -16;  // Any lower one would give a code of 0 as well.
    x = max(splat(kMinWeightExponent), x);
    Floats f = fraction(x);
    Floats y = splat(0.33718944f * factor);
    y = fma(y, f, splat(0.65763628f * factor));
    y = fma(y, f, splat(1.00172476f * factor));
    return scale_by_exponent(y, x);
  }

  // Writes 2^(score - max_score) for vector `v` of the queries as codes, which are never negative
  // and so need no offset. It may overwrite those scores.
  static INLINE WeightSummary quantize_weights(PanelFloats* scores, int v, Floats max_score,
                                               PanelInts* weights) {
    if constexpr (AttentionDot::kLimitsNorms) {
      Floats squares[2] = {};
      for (int key = 0; key < kGroupSize; key += kCodesPerLane) {
        UNROLL
        for (int i = 0; i < kCodesPerLane; ++i) {
          Floats weight = rough_exp2(scores[key + i][v] - max_score, 1);
          scores[key + i][v] = weight;
          squares[half_of_code(i)] = fma(weight, weight, squares[half_of_code(i)]);
        }
      }
      // No code is larger than the norm, so this keeps them within their limit too.
      static_assert(!AttentionDot::kLimitsNorms || kMaxNorm <= AttentionDot::kUnsignedLimit);
      Floats scale = sqrt(max(squares[0], squares[1])) * (1 / kMaxNorm);
      Floats inverse_scale = 1 / scale;
      auto code = [&](int key) { return scores[key][v] * inverse_scale; };
      return {scale, round_weights(weights, v, code)};
    } else {
      // The parabola is slightly above 1 at 0, so half a code is left spare.
      constexpr float kLargest = AttentionDot::kUnsignedLimit - 0.5f;
      auto code = [&](int key) { return rough_exp2(scores[key][v] - max_score, kLargest); };
      return {splat(1 / kLargest), round_weights(weights, v, code)};
    }
  }

  // Rounds and stores `code(key)` for all keys of a block, and returns their sum before rounding.
  template <class Code>
  static INLINE Floats round_weights(PanelInts* weights, int v, Code code) {
    // Adding this rounds a value that is not negative, and leaves it in the float's lowest byte.
    constexpr float kByteRoundingBias = 0x1p23f;
    Floats total{};
    for (int step = 0; step < kStepsPerGroup; ++step) {
      Floats codes[kCodesPerLane];
      Uints joined{};
      UNROLL
      for (int i = 0; i < kCodesPerLane; ++i) {
        codes[i] = code(step * kCodesPerLane + i);
        Uints bits = (Uints)(codes[i] + kByteRoundingBias);
        // Only the top byte holds anything but the code. A shift drops it without a mask.
        joined = i == 0 ? bits & 0xFF : joined | (bits << (8 * i));
      }
      weights[step][v] = (Ints)joined;
      total += (codes[0] + codes[1]) + (codes[2] + codes[3]);
    }
    return total;
  }

  // Sums a block's values under its weights, and adds the sums to `results_`.
  NOINLINE void accumulate_values(const KeyBlock* block, const PanelInts* weights,
                                  const PanelFloats& weight_scales) const {
    for (int first_channel = 0; first_channel < op_.head_dim; first_channel += kGroupSize) {
      int num_channels = min(kGroupSize, op_.head_dim - first_channel);
      for (int c = 0; c < num_channels; c += kTileRows) {
        with_constant<kTileRows>(num_channels - c, [&](auto rows) {
          accumulate_tile<decltype(rows)::value>(*block, c, weights, weight_scales,
                                                 results_ + first_channel + c);
        });
      }
      ++block;
    }
  }

  template <int NumRows>
  static INLINE void accumulate_tile(const KeyBlock& block, int c, const PanelInts* weights,
                                     const PanelFloats& weight_scales, PanelFloats* results) {
    PanelInts sums[NumRows] = {};
    integer_tile<AttentionDot>(sums, (const int8_t*)weights, block.value_codes + c * kGroupSize);
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats product = to_floats(AttentionDot::total(sums[r][v])) * block.value_scales[c + r];
        results[r][v] = fma(product, weight_scales[v], results[r][v]);
      }
    }
  }

  INLINE void write_output(int head, int first_query, int num_queries,
                           const PanelFloats& total_weights) const {
    const float* centre = keys_.value_centre(head);
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats inverse_total = 1 / total_weights[v];
      for (int c = 0; c < op_.head_dim; ++c) {
        results_[c][v] = fma(results_[c][v], inverse_total, splat(centre[c]));
      }
    }
    // The results have a query in each lane, so they are transposed on the way out.
    for (int query = 0; query < num_queries; ++query) {
      float* out = row(op_.out, first_query + query) + head * op_.head_dim;
      for (int c = 0; c < op_.head_dim; ++c) {
        out[c] = reinterpret_cast<const float*>(results_[c])[query];
      }
    }
  }

  const AttentionOp& op_;
  QuantizedKeys keys_;

  // Each thread has its own of these.
  QueryPanel* queries_;   // [group of channels]
  PanelFloats* results_;  // [channel], the weighted sums of the centred values
};

void eight_bit_attention(const AttentionOp& op, Context& context) {
  EightBitAttention(op, context).run(context);
}

}  // namespace
}  // namespace lorgnette
