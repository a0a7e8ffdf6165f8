// The keys and values of eight_bit_attention.h, as 8-bit codes for the broadcast side of a tile.
//
// They are quantized in blocks of kGroupSize keys of one head. The scores sum over channels, so a
// key has a scale for each group of its channels. The second product sums over keys, so values have
// a scale for each channel of a block.
//
// What all keys share moves every score of a query alike, which the softmax ignores. What all
// values share passes through the weighted average, and is added back at the end. What all queries
// share gives each key a score that is computed once, in floats. So none of this should use up any
// of the 8 bits, and a centre is taken off all three. Before rounding, any centre gives the same
// attention, so the mean of a sample will do, and no block has to wait for a pass over all rows.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

// kGroupSize keys by kGroupSize channels.
constexpr int kSquareSize = kGroupSize * kGroupSize;

// One group of the channels of a block. Where a head's size is no multiple of kGroupSize, keys are
// padded with zeros, and the values' surplus channels are never read.
struct KeyBlock {
  int8_t key_codes[kSquareSize];    // [key][channel]
  int8_t value_codes[kSquareSize];  // [channel][key]
  Scaling key_scalings[kGroupSize];
  float value_scales[kGroupSize];
  float centre_scores[kGroupSize];  // of the queries' centre, only in a block's first group
};

class QuantizedKeys {
 public:
  QuantizedKeys(const AttentionOp& op, Context& context)
      : op_(op),
        num_blocks_(ceil_div(op.num_keys, kGroupSize)),
        channel_groups_(ceil_div(op.head_dim, kGroupSize)) {
    int64_t padded_dim = channel_groups_ * kGroupSize;
    blocks_ = shared_scratch<KeyBlock>(context, op.num_heads * num_blocks_ * channel_groups_);
    query_centres_ = {shared_scratch<float>(context, op.num_heads * padded_dim), padded_dim};
    key_centres_ = {shared_scratch<float>(context, op.num_heads * padded_dim), padded_dim};
    value_centres_ = {shared_scratch<float>(context, op.num_heads * padded_dim), padded_dim};
  }

  void quantize_all(Context& context) const {
    parallel_for(context, op_.num_heads, [&](int head) {
      find_centre(op_.q, op_.num_queries, head, row(query_centres_, head));
      find_centre(op_.k, op_.num_keys, head, row(key_centres_, head));
      find_centre(op_.v, op_.num_keys, head, row(value_centres_, head));
    });
    // A thread takes the heads of one block after another, and so reads whole rows.
    parallel_for(context, num_blocks_ * op_.num_heads, [&](int task) {
      int head = task % op_.num_heads;
      int block = task / op_.num_heads;
      for (int group = 0; group < channel_groups_; ++group) {
        quantize_keys(head, block, group);
        quantize_values(head, block, group);
      }
    });
  }

  int num_blocks() const {
    return num_blocks_;
  }

  int channel_groups() const {
    return channel_groups_;
  }

  // Returns the first group of channels. The others follow it.
  KeyBlock* block_at(int head, int block) const {
    return blocks_ + (head * num_blocks_ + block) * channel_groups_;
  }

  const float* query_centre(int head) const {
    return row(query_centres_, head);
  }

  const float* value_centre(int head) const {
    return row(value_centres_, head);
  }

 private:
  // This is prime, so that the sample does not fall on a few columns of an image's patches.
  static constexpr int kSampleRows = 37;

  void find_centre(Rows<const float> x, int64_t num_rows, int head, float* centre) const {
    int num_samples = min<int64_t>(kSampleRows, num_rows);
    Floats share = splat(1.f / num_samples);
    for (int c = 0; c < channel_groups_ * kGroupSize; c += kLanes) {
      Floats mean{};
      for (int i = 0; i < num_samples; ++i) {
        mean = fma(load_channels(x, i * num_rows / num_samples, head, c), share, mean);
      }
      store(centre + c, mean);
    }
  }

  INLINE Floats load_channels(Rows<const float> x, int index, int head, int first_channel) const {
    const float* channels = row(x, index) + head * op_.head_dim + first_channel;
    return load_partial(channels, op_.head_dim - first_channel);
  }

  // Keys past the last one are zeros. The next head's channels are prefetched for the next task,
  // since successive rows lie too far apart for a hardware prefetcher.
  INLINE Floats load_centred(Rows<const float> x, Rows<float> centres, int key, int head,
                             int first_channel) const {
    if (key >= op_.num_keys) {
      return Floats{};
    }
    prefetch_to_l2(row(x, key) + (head + 1) * op_.head_dim + first_channel);
    return load_channels(x, key, head, first_channel) - load(row(centres, head) + first_channel);
  }

  void quantize_keys(int head, int block, int group) const {
    KeyBlock& out = block_at(head, block)[group];
    const float* centre = query_centre(head) + group * kGroupSize;
    float* centre_scores = block_at(head, block)->centre_scores;
    float centred[kSquareSize];
    for (int i = 0; i < kGroupSize; ++i) {
      int key = block * kGroupSize + i;
      Floats products{};
      UNROLL
      for (int c = 0; c < kGroupSize; c += kLanes) {
        Floats channels = load_centred(op_.k, key_centres_, key, head, group * kGroupSize + c);
        store(centred + i * kGroupSize + c, channels);
        products = fma(channels, load(centre + c), products);
      }
      float earlier = group == 0 ? 0 : centre_scores[i];
      centre_scores[i] = earlier + reduce_sum(products) * op_.scale * kLog2e;
    }
    QuantizedRow keys{{out.key_codes, kGroupSize}, {out.key_scalings, 1}};
    quantize_by_groups<AttentionDot, Side::broadcast>(centred, nullptr, kSquareSize, centred, keys);
  }

  // Channels lie along the lanes here, so their scales need no reduction across a vector.
  void quantize_values(int head, int block, int group) const {
    KeyBlock& out = block_at(head, block)[group];
    int num_channels = min(kGroupSize, op_.head_dim - group * kGroupSize);
    for (int c = 0; c < num_channels; c += kLanes) {
      Floats values[kGroupSize];
      for (int i = 0; i < kGroupSize; ++i) {
        int channel = group * kGroupSize + c;
        values[i] = load_centred(op_.v, value_centres_, block * kGroupSize + i, head, channel);
      }
      Floats scales = value_scales(values);
      store(out.value_scales + c, scales);
      Floats inverse_scales = 1 / scales;
      for (int key = 0; key < kGroupSize; key += kCodesPerLane) {
        Uints rounded[kCodesPerLane];
        UNROLL
        for (int i = 0; i < kCodesPerLane; ++i) {
          rounded[i] = round_with_bias(values[key + i], inverse_scales);
        }
        Uints codes = join_codes(rounded);
        for (int lane = 0; lane < kLanes; ++lane) {
          store(out.value_codes + (c + lane) * kGroupSize + key, codes[lane]);
        }
      }
    }
  }

  static INLINE Floats value_scales(const Floats (&values)[kGroupSize]) {
    Floats magnitudes{};
    for (Floats value : values) {
      magnitudes = max_magnitude(magnitudes, value);
    }
    Floats scales = max(splat(kMinScale), magnitudes / AttentionDot::kBroadcastLimit);
    if constexpr (AttentionDot::kLimitsNorms) {
      Floats inverse_scales = 1 / scales;
      Floats squares[2] = {};
      UNROLL
      for (int key = 0; key < kGroupSize; ++key) {
        Floats codes = values[key] * inverse_scales;
        Floats& sum = squares[half_of_code(key)];
        sum = fma(codes, codes, sum);
      }
      scales *= scale_growth(max(squares[0], squares[1]));
    }
    return scales;
  }

  const AttentionOp& op_;
  int64_t num_blocks_;  // of a head
  int channel_groups_;

  // All threads share these.
  KeyBlock* blocks_;  // [head][block][group of channels]
  Rows<float> query_centres_;
  Rows<float> key_centres_;
  Rows<float> value_centres_;
};

}  // namespace
}  // namespace lorgnette
