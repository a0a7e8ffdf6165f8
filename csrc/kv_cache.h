// The paged KV cache as the attention kernel sees it: where a token's keys and values lie, and how
// they are written. Both are stored as halves.
//
// The cache is laid out as [block][kv head], and each of those holds keys as [channel][token] and
// then values as [token][channel]. Channels are padded to a multiple of kMaxLanes. So tokens lie
// along the lanes for the scores, and channels for the weighted sum, and neither product has to sum
// across a vector.
#pragma once

#include "sequences.h"

namespace lorgnette {
namespace {

class PagedCache {
 public:
  // A tower's attention comes without a cache, and gets a temporary one in scratch memory.
  PagedCache(const AttentionOp& op, Context& context) : op_(op) {
    padded_dim_ = round_up(op.head_dim, kMaxLanes);
    blocks_per_sequence_ = ceil_div(op.num_keys, kBlockSize);
    data_ = op.cache;
    if (!data_) {
      int64_t num_blocks = int64_t(op.num_sequences) * blocks_per_sequence_;
      data_ = shared_scratch<Half>(context, num_blocks * op.num_kv_heads * 2 * values_offset());
    }
  }

  int padded_dim() const {
    return padded_dim_;
  }

  // The size of one head's keys in a block. Its values follow them, and have the same size.
  int values_offset() const {
    return padded_dim_ * kBlockSize;
  }

  // Returns the keys of the block that holds a position. Past the sequence's end it returns the
  // last block, so that a tile can always be read whole. The softmax masks those surplus keys.
  Half* block_at(const Sequence& sequence, int kv_head, int position) const {
    int logical_block = min(position, sequence.length - 1) / kBlockSize;
    int64_t block;
    if (op_.cache) {
      block = row(op_.block_tables, sequence.index)[logical_block];
    } else {
      block = sequence.index * blocks_per_sequence_ + logical_block;
    }
    return data_ + (block * op_.num_kv_heads + kv_head) * 2 * values_offset();
  }

  // Writes the new keys and values. A task is up to kBlockSize tokens of one head.
  void write(Context& context) const {
    auto count_tasks = [&](const Sequence& sequence) {
      return int(ceil_div(sequence.new_keys, kBlockSize)) * op_.num_kv_heads;
    };
    parallel_for_sequences(op_, context, count_tasks, [&](const Sequence& sequence, int task) {
      int first_token = task / op_.num_kv_heads * kBlockSize;
      int end_token = min(sequence.new_keys, first_token + kBlockSize);
      for (int token = first_token; token < end_token; ++token) {
        write_token(sequence, task % op_.num_kv_heads, token);
      }
    });
  }

 private:
  // `token` counts from the sequence's first new key.
  void write_token(const Sequence& sequence, int kv_head, int token) const {
    int position = sequence.length - sequence.new_keys + token;
    int place = position % kBlockSize;
    Half* block = block_at(sequence, kv_head, position);
    Half* cached_value = block + values_offset() + place * padded_dim_;
    const float* key = row(op_.k, sequence.first_key_row + token) + kv_head * op_.head_dim;
    const float* value = row(op_.v, sequence.first_key_row + token) + kv_head * op_.head_dim;
    for (int c = 0; c < padded_dim_; c += kLanes) {
      Halves key_halves = to_halves(load_partial(key + c, op_.head_dim - c));
      for (int i = 0; i < kLanes; ++i) {
        block[(c + i) * kBlockSize + place] = key_halves[i];
      }
      store(cached_value + c, to_halves(load_partial(value + c, op_.head_dim - c)));
    }
  }

  const AttentionOp& op_;
  int padded_dim_;
  int blocks_per_sequence_;  // in a temporary cache
  Half* data_;
};

}  // namespace
}  // namespace lorgnette
