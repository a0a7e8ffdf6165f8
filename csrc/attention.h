// Attention on 16-bit codes, over the keys and values of kv_cache.h. It serves the decoder, and
// any tower that needs the precision. This file divides the work, and query_group.h does it.
#pragma once

#include "query_group.h"

namespace lorgnette {
namespace {

// A group has about this many queries, which all read a chunk while it is in L1.
constexpr int kGroupQueries = 48;
// Keys are divided among threads only if the results of all chunks fit in this much memory.
constexpr int64_t kMaxPartialBytes = 32 << 20;

class Attention {
 public:
  Attention(const AttentionOp& op, Context& context)
      : op_(op),
        heads_per_kv_head_(op.num_heads / op.num_kv_heads),
        tokens_per_group_(max(1, kGroupQueries / heads_per_kv_head_)),
        cache_(op, context),
        group_(op, cache_, tokens_per_group_, context) {
    for (int index = 0; index < op.num_sequences; ++index) {
      Sequence sequence = sequence_at(op, index);
      max_tokens_ = max(max_tokens_, sequence.query_tokens);
      max_chunks_ = max(max_chunks_, all_chunks(sequence).count);
    }
  }

  void run(Context& context) {
    cache_.write(context);
    if (should_divide_keys(context)) {
      attend_by_chunks(context);
    } else {
      attend_by_groups(context);
    }
  }

 private:
  struct ChunkRange {
    int first;
    int count;
  };

  // Returns the chunks in which any of these tokens sees a key.
  ChunkRange visible_chunks(const Sequence& sequence, int first_token, int num_tokens) const {
    if (num_tokens == 0) {
      return {};
    }
    int first = visible_keys(op_, sequence, first_token).first / kChunkKeys;
    int end = ceil_div(visible_keys(op_, sequence, first_token + num_tokens - 1).end, kChunkKeys);
    return {first, end - first};
  }

  ChunkRange all_chunks(const Sequence& sequence) const {
    return visible_chunks(sequence, 0, sequence.query_tokens);
  }

  int groups_per_head(const Sequence& sequence) const {
    return ceil_div(sequence.query_tokens, tokens_per_group_);
  }

  // A task takes one group through all of its keys.
  void attend_by_groups(Context& context) {
    auto count_tasks = [&](const Sequence& sequence) {
      return op_.num_kv_heads * groups_per_head(sequence);
    };
    parallel_for_sequences(op_, context, count_tasks, [&](const Sequence& sequence, int task) {
      int num_groups = groups_per_head(sequence);
      // The last tokens see the most keys, so they go first, and short tasks even out the end.
      int first_token = (num_groups - 1 - task % num_groups) * tokens_per_group_;
      int num_tokens = min(tokens_per_group_, sequence.query_tokens - first_token);
      group_.start(sequence, task / num_groups, first_token, num_tokens);
      ChunkRange chunks = visible_chunks(sequence, first_token, num_tokens);
      for (int i = 0; i < chunks.count; ++i) {
        group_.attend(chunks.first + i);
      }
      group_.write_output();
    });
  }

  // A few sequences that decode have one group for each KV head, which may be too few tasks.
  bool should_divide_keys(const Context& context) const {
    bool has_few_groups = op_.num_sequences * op_.num_kv_heads < wanted_tasks(context);
    int64_t partial_bytes = num_partial_rows() * cache_.padded_dim() * sizeof(float);
    return has_few_groups && max_tokens_ <= tokens_per_group_ && max_chunks_ > 1 &&
           partial_bytes <= kMaxPartialBytes;
  }

  int64_t num_partial_rows() const {
    return int64_t(op_.num_sequences) * op_.num_heads * max_chunks_ * max_tokens_;
  }

  // A task takes one group through one chunk, and a second phase merges the chunks.
  void attend_by_chunks(Context& context) {
    int64_t padded_dim = cache_.padded_dim();
    QueryState* states = shared_scratch<QueryState>(context, num_partial_rows());
    float* results = shared_scratch<float>(context, num_partial_rows() * padded_dim);
    auto partial_results = [&](const Sequence& sequence, int kv_head, int chunk) {
      int64_t group = sequence.index * op_.num_kv_heads + kv_head;
      int64_t first_row = (group * max_chunks_ + chunk) * max_tokens_ * heads_per_kv_head_;
      return PartialResults{states + first_row, {results + first_row * padded_dim, padded_dim}};
    };

    auto count_chunks = [&](const Sequence& sequence) {
      return op_.num_kv_heads * all_chunks(sequence).count;
    };
    parallel_for_sequences(op_, context, count_chunks, [&](const Sequence& sequence, int task) {
      ChunkRange chunks = all_chunks(sequence);
      int kv_head = task / chunks.count;
      int chunk = task % chunks.count;
      group_.start(sequence, kv_head, 0, sequence.query_tokens);
      group_.attend(chunks.first + chunk);
      group_.save(partial_results(sequence, kv_head, chunk));
    });

    auto count_heads = [&](const Sequence&) { return op_.num_kv_heads; };
    parallel_for_sequences(op_, context, count_heads, [&](const Sequence& sequence, int kv_head) {
      group_.start(sequence, kv_head, 0, sequence.query_tokens);
      for (int chunk = 0; chunk < all_chunks(sequence).count; ++chunk) {
        group_.merge(partial_results(sequence, kv_head, chunk));
      }
      group_.write_output();
    });
  }

  const AttentionOp& op_;
  int heads_per_kv_head_;
  int tokens_per_group_;
  PagedCache cache_;
  QueryGroup group_;  // this thread's
  // The most that any sequence has.
  int max_tokens_ = 0;
  int max_chunks_ = 0;
};

void attention(const AttentionOp& op, Context& context) {
  Attention(op, context).run(context);
}

}  // namespace
}  // namespace lorgnette
