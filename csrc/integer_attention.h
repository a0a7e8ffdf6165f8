// A tower's attention in the fast format, with both products on 8-bit codes. It needs a single
// sequence, a KV head for each query head, and a head size that is a multiple of kGroupSize.
//
// First the threads quantize the keys and values of each head. Then each task takes one panel of
// queries through all keys, a group of 64 at a time, with an online softmax as in FlashAttention.
//
// Queries lie along the lanes. So the softmax needs no reduction across a vector, and its weights
// come out as the panel that the second product reads. Weights are quantized against the largest in
// their group of keys rather than the largest of all. Otherwise one dominant key would round all
// the small weights to zero, though together they may matter as much.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

class IntegerAttention {
 public:
  IntegerAttention(const AttentionOp& op, Context& context)
      : op_(op), padded_keys_(round_up(op.num_keys, kGroupSize)) {
    int64_t num_channels = op.num_heads * op.head_dim;
    heads_.key_codes = shared_scratch<int8_t>(context, num_channels * padded_keys_);
    heads_.value_codes = shared_scratch<int8_t>(context, num_channels * padded_keys_);
    heads_.key_scalings = shared_scratch<Scaling>(context, op.num_heads * padded_keys_);
    heads_.value_means = shared_scratch<float>(context, num_channels);
    heads_.value_scales = shared_scratch<float>(context, num_channels);
    centred_ = private_scratch<float>(context, padded_keys_ * op.head_dim);
    key_means_ = private_scratch<float>(context, op.head_dim);
    scratch_ = private_scratch<float>(context, op.head_dim);
    query_codes_ = private_scratch<int8_t>(context, op.head_dim);
    query_panel_ = private_scratch<int8_t>(context, kPanelWidth * op.head_dim);
    results_ = private_scratch<PanelFloats>(context, op.head_dim);
  }

  void run(Context& context) const {
    parallel_for(context, op_.num_heads, [&](int head) {
      quantize_keys(head);
      quantize_values(head);
    });
    int panels_per_head = ceil_div(op_.num_queries, kPanelWidth);
    parallel_for(context, op_.num_heads * panels_per_head, [&](int task) {
      int head = task / panels_per_head;
      int panel = task % panels_per_head;
      attend(head, panel * kPanelWidth);
    });
  }

 private:
  // The rows of a tile are keys in the first product and channels in the second. Their number must
  // fit in registers and divide a group.
  static constexpr int kRows = kMaxTileRows >= 8 ? 8 : 4;
  // One head's part of successive rows lies far apart, so it is prefetched this many rows ahead.
  static constexpr int kPrefetchRows = 8;

  // Queries and keys get all 8 bits. The softmax's weights are never negative, so they can use the
  // unsigned codes of the fast format.
  static constexpr NumberFormat kScoreFormat = NumberFormat::careful;
  static constexpr NumberFormat kWeightFormat = NumberFormat::fast;

  // The quantized keys and values of a head. A key has one scale, and so does a channel of values.
  struct Head {
    int8_t* key_codes;    // [channel / kGroupSize][key][kGroupSize]
    int8_t* value_codes;  // [key / kGroupSize][channel / kGroupSize][key / 4][channel][4]
    Scaling* key_scalings;
    float* value_means;
    float* value_scales;
  };
  // The codes of four keys, for a group of channels.
  static constexpr int kValueStepBytes = kGroupSize * kCodesPerLane;

  Head head_at(int index) const {
    Head head = heads_;
    head.key_codes += index * op_.head_dim * padded_keys_;
    head.value_codes += index * op_.head_dim * padded_keys_;
    head.key_scalings += index * padded_keys_;
    head.value_means += index * op_.head_dim;
    head.value_scales += index * op_.head_dim;
    return head;
  }

  // Returns the codes of a channel for the first four keys of the group that starts at `first_key`.
  int8_t* value_codes_at(const Head& head, int64_t first_key, int channel) const {
    int8_t* key_group = head.value_codes + first_key * op_.head_dim;
    int8_t* channel_group = key_group + channel / kGroupSize * kGroupSize * kGroupSize;
    return channel_group + channel % kGroupSize * kCodesPerLane;
  }

  // Copies a head of keys or values to `centred_`, less the mean of each channel, and pads it with
  // rows of zeros.
  //
  // What all keys share moves every score of a query alike, which the softmax ignores. What all
  // values share passes through the weighted average, and is added back at the end. So neither
  // should use up any of the 8 bits.
  void copy_centred(Rows<const float> x, int head_index, float* means) const {
    int dim = op_.head_dim;
    int num_keys = op_.num_keys;
    Floats share = splat(1.f / num_keys);
    memset(means, 0, dim * sizeof(float));
    for (int key = 0; key < num_keys; ++key) {
      for (int c = 0; c < dim; c += kLanes) {
        prefetch_to_l2(row(x, key + kPrefetchRows) + head_index * dim + c);
        Floats values = load(row(x, key) + head_index * dim + c);
        store(centred_ + key * dim + c, values);
        store(means + c, fma(values, share, load(means + c)));
      }
    }
    for (int key = 0; key < num_keys; ++key) {
      for (int c = 0; c < dim; c += kLanes) {
        float* values = centred_ + key * dim + c;
        store(values, load(values) - load(means + c));
      }
    }
    memset(centred_ + num_keys * dim, 0, (padded_keys_ - num_keys) * dim * sizeof(float));
  }

  void quantize_keys(int head_index) const {
    Head head = head_at(head_index);
    copy_centred(op_.k, head_index, key_means_);
    for (int key = 0; key < padded_keys_; ++key) {
      QuantizedRow out{{head.key_codes + key * kGroupSize, padded_keys_ * kGroupSize},
                       {head.key_scalings + key, 1}};
      quantize_with_one_scale<kScoreFormat, Side::broadcast>(centred_ + key * op_.head_dim, nullptr,
                                                             op_.head_dim, scratch_, out);
    }
  }

  // The second product sums over keys, so values have a scale for each channel instead of each key.
  void quantize_values(int head_index) const {
    Head head = head_at(head_index);
    copy_centred(op_.v, head_index, head.value_means);
    int dim = op_.head_dim;
    for (int c = 0; c < dim; c += kLanes) {
      Floats magnitudes{};
      for (int key = 0; key < op_.num_keys; ++key) {
        magnitudes = max_magnitude(magnitudes, load(centred_ + key * dim + c));
      }
      Floats scales = max(splat(kMinScale), magnitudes / kLargestCode);
      Floats inverse_scales = 1 / scales;
      store(head.value_scales + c, scales);

      for (int key = 0; key < padded_keys_; key += kCodesPerLane) {
        Uints rounded[kCodesPerLane];
        UNROLL
        for (int i = 0; i < kCodesPerLane; ++i) {
          rounded[i] = round_with_bias(load(centred_ + (key + i) * dim + c), inverse_scales);
        }
        Uints codes = join_codes(rounded);
        int key_in_group = key % kGroupSize;
        int step = key_in_group / kCodesPerLane;
        store(value_codes_at(head, key - key_in_group, c) + step * kValueStepBytes, codes);
      }
    }
  }

  // Runs one task: up to kPanelWidth queries of one head.
  void attend(int head_index, int first_query) const {
    Head head = head_at(head_index);
    int num_queries = min(kPanelWidth, op_.num_queries - first_query);
    float query_scales[kPanelWidth];
    quantize_queries(head_index, first_query, num_queries, query_scales);

    memset(results_, 0, op_.head_dim * sizeof(PanelFloats));
    PanelFloats max_scores = {splat(kLowestFloat), splat(kLowestFloat)};
    PanelFloats total_weights = {};
    for (int first_key = 0; first_key < op_.num_keys; first_key += kGroupSize) {
      PanelFloats scores[kGroupSize];
      PanelFloats group_max;
      compute_scores(head, first_key, scores, group_max);

      // The factors bring the results so far, and those of this group, to one maximum score.
      PanelFloats previous_factors;
      PanelFloats group_factors;
      PanelInts weights[kStepsPerGroup];
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats scale = load(query_scales + v * kLanes);
        Floats new_max = max(max_scores[v], group_max[v]);
        previous_factors[v] = exp2((max_scores[v] - new_max) * scale);
        group_factors[v] = exp2((group_max[v] - new_max) * scale);
        Floats previous_total = total_weights[v] * previous_factors[v];
        Floats group_total = quantize_weights(scores, v, group_max[v], scale, weights);
        total_weights[v] = fma(group_total, group_factors[v], previous_total);
        max_scores[v] = new_max;
      }
      accumulate_values(head, first_key, weights, previous_factors, group_factors);
    }

    PanelFloats inverse_totals = {1 / total_weights[0], 1 / total_weights[1]};
    for (int c = 0; c < op_.head_dim; ++c) {
      for (int v = 0; v < kPanelVectors; ++v) {
        Floats average = results_[c][v] * inverse_totals[v];
        results_[c][v] = fma(average, splat(head.value_scales[c]), splat(head.value_means[c]));
      }
    }
    // The results have a query in each lane, so they are transposed on the way out.
    for (int query = 0; query < num_queries; ++query) {
      float* out = row(op_.out, first_query + query) + head_index * op_.head_dim;
      for (int c = 0; c < op_.head_dim; ++c) {
        out[c] = reinterpret_cast<const float*>(results_[c])[query];
      }
    }
  }

  // Fills `query_panel_`, repeating the last query in any spare columns. `scales` receives the
  // factors that make each query's scores into arguments for `exp2`.
  INLINE void quantize_queries(int head_index, int first_query, int num_queries,
                               float* scales) const {
    int first_channel = head_index * op_.head_dim;
    for (int column = 0; column < kPanelWidth; ++column) {
      const float* q = row(op_.q, first_query + min(column, num_queries - 1)) + first_channel;
      Scaling scaling;
      QuantizedRow query{{query_codes_, kGroupSize}, {&scaling, 1}};
      quantize_with_one_scale<kScoreFormat, Side::lanes>(q, nullptr, op_.head_dim, scratch_, query);
      copy_into_panel(query_codes_, op_.head_dim, query_panel_, column);
      scales[column] = scaling.scale * op_.scale * kLog2e;
      // These are the next task's queries, and the memory for this task's results.
      for (int c = 0; c < op_.head_dim; c += kCacheLineFloats) {
        prefetch_to_l2(q + kPanelWidth * op_.q.stride + c);
        prefetch_to_l2(row(op_.out, first_query + column) + first_channel + c);
      }
    }
  }

  // Computes the scores of a group of keys, and the largest for each query. They still lack the
  // queries' scales, which are positive and so do not change which score is the largest.
  NOINLINE void compute_scores(const Head& head, int first_key, PanelFloats* scores,
                               PanelFloats& group_max) const {
    PanelFloats maxima = {splat(kLowestFloat), splat(kLowestFloat)};
    for (int key = 0; key < kGroupSize; key += kRows) {
      const Scaling* scalings = head.key_scalings + first_key + key;
      PanelInts sums[kRows];
      start_sums(sums, scalings);
      int channel_group = 0;
      do {
        const int8_t* queries = query_panel_ + channel_group * kPanelGroupBytes;
        int64_t key_index = channel_group * padded_keys_ + first_key + key;
        const int8_t* keys = head.key_codes + key_index * kGroupSize;
        integer_tile<kScoreFormat, kGroupSize, kCodesPerLane>(sums, queries, keys);
        ++channel_group;
      } while (channel_group < op_.head_dim / kGroupSize);
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          scores[key + r][v] = to_floats(sums[r][v]) * scalings[r].scale;
          maxima[v] = max(maxima[v], scores[key + r][v]);
        }
      }
    }

    int real_keys = op_.num_keys - first_key;
    for (int v = 0; v < kPanelVectors; ++v) {
      if (real_keys < kGroupSize) {
        // The last group ends in padding. Its scores are masked, and the maximum is found again.
        maxima[v] = scores[0][v];
        for (int key = 1; key < kGroupSize; ++key) {
          if (key >= real_keys) {
            scores[key][v] = splat(kLowestFloat);
          }
          maxima[v] = max(maxima[v], scores[key][v]);
        }
      }
      group_max[v] = maxima[v];
    }
  }

  // Writes the softmax's weights for vector `v` of the queries as codes, and returns their sums.
  INLINE Floats quantize_weights(const PanelFloats* scores, int v, Floats max_score, Floats scale,
                                 PanelInts* weights) const {
    // The parabola below is slightly above 1 at 0, so half a code is left spare.
    constexpr float kLargest = Dot<kWeightFormat>::kUnsignedLimit - 0.5f;
    // Any lower exponent would give a code of 0 as well.
    constexpr float kMinWeightExponent = -16;
    // Adding this rounds a value that is not negative, and leaves it in the float's lowest byte.
    constexpr float kByteRoundingBias = 0x1p23f;
    alignas(FourCodes) static constexpr int8_t kFourOnes[] = {1, 1, 1, 1};

    Ints totals{};
    for (int step = 0; step < kStepsPerGroup; ++step) {
      Uints codes{};
      UNROLL
      for (int i = 0; i < kCodesPerLane; ++i) {
        Floats score = scores[step * kCodesPerLane + i][v];
        Floats exponent = max(splat(kMinWeightExponent), (score - max_score) * scale);
        // A parabola is within half a code of 2^f, and is cheaper than `exp2`.
        Floats f = fraction(exponent);
        Floats y = splat(0.33718944f * kLargest);
        y = fma(y, f, splat(0.65763628f * kLargest));
        y = fma(y, f, splat(1.00172476f * kLargest));
        Uints bits = (Uints)(scale_by_exponent(y, exponent) + kByteRoundingBias);
        // Only the top byte holds anything but the code. A shift drops it without a mask.
        if (i == 0) {
          codes = bits & 0xFF;
        } else {
          codes |= bits << (8 * i);
        }
      }
      weights[step][v] = (Ints)codes;
      // The total is that of the rounded weights, so that dividing by it gives a true average.
      totals = Dot<kWeightFormat>::add(totals, (Ints)codes, load_codes(kFourOnes));
    }
    return to_floats(totals);
  }

  // Sums a group's values under its weights, and merges the sums into `results_`.
  NOINLINE void accumulate_values(const Head& head, int first_key, const PanelInts* weights,
                                  const PanelFloats& previous_factors,
                                  const PanelFloats& group_factors) const {
    const int8_t* weight_panel = reinterpret_cast<const int8_t*>(weights);
    for (int c = 0; c < op_.head_dim; c += kRows) {
      const int8_t* values = value_codes_at(head, first_key, c);
      PanelInts sums[kRows] = {};
      integer_tile<kWeightFormat, kCodesPerLane, kValueStepBytes>(sums, weight_panel, values);
      UNROLL
      for (int r = 0; r < kRows; ++r) {
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats previous = results_[c + r][v] * previous_factors[v];
          results_[c + r][v] = fma(to_floats(sums[r][v]), group_factors[v], previous);
        }
      }
    }
  }

  const AttentionOp& op_;
  int64_t padded_keys_;
  Head heads_;  // All threads share these arrays, which hold one head after another.

  // Each thread has its own of these.
  float* centred_;  // [key][channel], for the keys or values of one head
  float* key_means_;
  float* scratch_;       // for `quantize`
  int8_t* query_codes_;  // of one query
  int8_t* query_panel_;
  PanelFloats* results_;  // [channel], the weighted sums of the values' codes
};

void integer_attention(const AttentionOp& op, Context& context) {
  IntegerAttention(op, context).run(context);
}

}  // namespace
}  // namespace lorgnette
