// The paged KV cache as the attention kernel sees it: where a token's keys and values lie, and how
// they are written. Both are stored as the codes of wide_codes.h, with a scale for each token.
//
// The cache is laid out as [block][kv head], and each of those holds three arrays of `CodePair`s:
//   scales  [token], as two bfloat16s: the key's in the lower half and the value's in the upper
//   keys    [pair of channels][token]
//   values  [pair of tokens][channel]
// Channels are padded to a multiple of kMaxLanes. So tokens lie along the lanes for the scores, and
// channels for the weighted sum, and neither product has to sum across a vector.
#pragma once

#include "sequences.h"
#include "wide_codes.h"

namespace lorgnette {
namespace {

class PagedCache {
 public:
  static constexpr int kKeysOffset = kBlockSize;

  // A tower's attention comes without a cache, and gets a temporary one in scratch memory.
  PagedCache(const AttentionOp& op, Context& context) : op_(op) {
    padded_dim_ = round_up(op.head_dim, kMaxLanes);
    blocks_per_sequence_ = ceil_div(op.num_keys, kBlockSize);
    data_ = op.cache;
    if (!data_) {
      int64_t num_blocks = int64_t(op.num_sequences) * blocks_per_sequence_;
      int64_t num_heads = num_blocks * op.num_kv_heads;
      data_ = shared_scratch<CodePair>(context, num_heads * pairs_per_block(op.head_dim));
    }
  }

  int padded_dim() const {
    return padded_dim_;
  }

  int values_offset() const {
    return kKeysOffset + padded_dim_ / 2 * kBlockSize;
  }

  // Returns one head of the block that holds a position. Past the sequence's end it returns the
  // last block, so that a tile can always be read whole. The softmax masks those surplus keys.
  CodePair* block_at(const Sequence& sequence, int kv_head, int position) const {
    int logical_block = min(position, sequence.length - 1) / kBlockSize;
    int64_t block;
    if (op_.cache) {
      block = row(op_.block_tables, sequence.index)[logical_block];
    } else {
      block = sequence.index * blocks_per_sequence_ + logical_block;
    }
    return data_ + (block * op_.num_kv_heads + kv_head) * pairs_per_block(op_.head_dim);
  }

  // `place` counts from the block's first token. These read a vector of tokens from there.
  static INLINE Floats key_scales(const CodePair* block, int place) {
    return lower_bfloat16s(load<Uints>(block + place));
  }

  static INLINE Floats value_scales(const CodePair* block, int place) {
    return upper_bfloat16s(load<Uints>(block + place));
  }

  // Writes the new keys and values. A task is one head of one block, because neighbouring tokens
  // share their values' pairs.
  void write(Context& context) const {
    auto count_tasks = [&](const Sequence& sequence) {
      if (sequence.new_keys == 0) {
        return 0;
      }
      int first_block = first_new_position(sequence) / kBlockSize;
      return int(ceil_div(sequence.length, kBlockSize) - first_block) * op_.num_kv_heads;
    };
    parallel_for_sequences(op_, context, count_tasks, [&](const Sequence& sequence, int task) {
      int block = first_new_position(sequence) / kBlockSize + task / op_.num_kv_heads;
      int first = max(first_new_position(sequence), block * kBlockSize);
      int end = min(sequence.length, (block + 1) * kBlockSize);
      for (int position = first; position < end; ++position) {
        write_token(sequence, task % op_.num_kv_heads, position);
      }
    });
  }

 private:
  static int first_new_position(const Sequence& sequence) {
    return sequence.length - sequence.new_keys;
  }

  void write_token(const Sequence& sequence, int kv_head, int position) const {
    int input_row = sequence.first_key_row + position - first_new_position(sequence);
    const float* key = row(op_.k, input_row) + kv_head * op_.head_dim;
    const float* value = row(op_.v, input_row) + kv_head * op_.head_dim;
    // The next head is usually the next task, and its rows lie too far apart for a hardware
    // prefetcher.
    for (int c = 0; c < op_.head_dim; c += kCacheLineFloats) {
      prefetch_to_l2(key + op_.head_dim + c);
      prefetch_to_l2(value + op_.head_dim + c);
    }
    float key_scale = round_up_to_bfloat16(wide_scale_by_norm(key, op_.head_dim));
    float value_scale = round_up_to_bfloat16(wide_scale_by_magnitude(value, op_.head_dim));

    CodePair* block = block_at(sequence, kv_head, position);
    int place = position % kBlockSize;
    block[place] =
        load<uint32_t>(&key_scale) >> 16 | (load<uint32_t>(&value_scale) & kBFloat16Mask);
    write_key(key, splat(1 / key_scale), block + kKeysOffset + place);
    write_value(value, splat(1 / value_scale), block + values_offset(), place);
  }

  INLINE void write_key(const float* key, Floats inverse_scale, CodePair* column) const {
    for (int c = 0; c < padded_dim_; c += kLanes) {
      Uints codes = round_with_bias(load_partial(key + c, op_.head_dim - c), inverse_scale);
      Uints with_next_channel = join_wide_codes(codes, swap_lanes<1>(codes));
      UNROLL
      for (int i = 0; i < kLanes; i += 2) {
        column[(c + i) / 2 * kBlockSize] = with_next_channel[i];
      }
    }
  }

  // The first token of a pair clears the second. Nothing is lost, because tokens are always written
  // in order and up to the sequence's end.
  INLINE void write_value(const float* value, Floats inverse_scale, CodePair* values,
                          int place) const {
    CodePair* pairs = values + place / 2 * padded_dim_;
    for (int c = 0; c < padded_dim_; c += kLanes) {
      Uints codes = round_with_bias(load_partial(value + c, op_.head_dim - c), inverse_scale);
      bool is_first_of_pair = place % 2 == 0;
      store(pairs + c, is_first_of_pair ? join_wide_codes(codes, Uints{})
                                        : join_wide_codes(load<Uints>(pairs + c), codes));
    }
  }

  const AttentionOp& op_;
  int padded_dim_;
  int blocks_per_sequence_;  // in a temporary cache
  CodePair* data_;
};

}  // namespace
}  // namespace lorgnette
