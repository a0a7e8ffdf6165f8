// Attention in floats, over the 16-bit keys and values of kv_cache.h. It serves the decoder, and
// any tower that needs the precision.
//
// Keys are taken in chunks at fixed positions. Each chunk has a softmax of its own, and the chunks
// are merged in order, as in FlashAttention. A masked key adds an exact zero. So a query gets the
// same bits whether it is decoded alone, in a chunk of a prompt, or beside other requests.
#pragma once

#include "activation.h"
#include "kv_cache.h"
#include "threads.h"
#include "tiles.h"

namespace lorgnette {
namespace {

// At a head size of 64, the keys and values of a chunk take 32 KiB and so fit in L1.
constexpr int kChunkKeys = 128;
// A task has about this many queries, which all read a chunk while it is in L1. Here a query is one
// head of one token, and a task takes all the heads that share its KV head.
constexpr int kTaskQueries = 48;

class Attention {
 public:
  Attention(const AttentionOp& op, Context& context) : op_(op), cache_(op, context) {
    heads_per_kv_head_ = op.num_heads / op.num_kv_heads;
    tokens_per_task_ = max(1, kTaskQueries / heads_per_kv_head_);
    int max_queries = tokens_per_task_ * heads_per_kv_head_;
    int padded_dim = cache_.padded_dim();
    states_ = private_scratch<QueryState>(context, max_queries);
    queries_ = {private_scratch<float>(context, max_queries * padded_dim), padded_dim};
    results_ = {private_scratch<float>(context, max_queries * padded_dim), padded_dim};
    scores_ = {private_scratch<float>(context, kFloatTileRows * kChunkKeys), kChunkKeys};
  }

  void run(const Context& context) const {
    cache_.write(context);
    barrier(context);
    attend_all(context);
    barrier(context);
  }

 private:
  // The keys that a query sees, and its softmax over the chunks so far.
  struct QueryState {
    int first_key;
    int end_key;
    float max_score;
    float total_weight;
  };

  // A run of keys of one sequence and KV head, which starts at a multiple of kChunkKeys.
  struct Chunk {
    const Sequence& sequence;
    int kv_head;
    int first_key;
    int num_keys;
  };

  // The factors that bring a query's result so far, and that of a new chunk, to one maximum score.
  struct MergeFactors {
    float previous;
    float chunk;
  };

  // A task is up to `tokens_per_task_` tokens of one sequence, for one KV head. Tasks are numbered
  // through all sequences, and each thread walks the sequences as it claims higher numbers.
  void attend_all(const Context& context) const {
    int claimed = claim_task(context);
    int first_task = 0;
    for (int index = 0; index < op_.num_sequences; ++index) {
      Sequence sequence = sequence_at(op_, index);
      int tasks_per_head = ceil_div(sequence.query_tokens, tokens_per_task_);
      int end_task = first_task + op_.num_kv_heads * tasks_per_head;
      while (claimed < end_task) {
        int task = claimed - first_task;
        // The last tokens see the most keys, so they go first, and short tasks even out the end.
        int part = tasks_per_head - 1 - task % tasks_per_head;
        attend(sequence, task / tasks_per_head, part * tokens_per_task_);
        claimed = claim_task(context);
      }
      first_task = end_task;
    }
  }

  // Runs one task. Its queries are numbered by token, and within a token by head.
  void attend(const Sequence& sequence, int kv_head, int first_token) const {
    int num_tokens = min(tokens_per_task_, sequence.query_tokens - first_token);
    int num_queries = num_tokens * heads_per_kv_head_;
    auto address_in = [&](auto rows, int query) {
      int token = first_token + query / heads_per_kv_head_;
      int head = kv_head * heads_per_kv_head_ + query % heads_per_kv_head_;
      return row(rows, sequence.first_query_row + token) + head * op_.head_dim;
    };

    for (int query = 0; query < num_queries; ++query) {
      int token = first_token + query / heads_per_kv_head_;
      start_query(query, address_in(op_.q, query), end_of_keys(sequence, token));
    }

    int first_chunk_key = states_[0].first_key / kChunkKeys * kChunkKeys;
    int end_key = states_[num_queries - 1].end_key;
    for (int first_key = first_chunk_key; first_key < end_key; first_key += kChunkKeys) {
      for (int first_query = 0; first_query < num_queries; first_query += kFloatTileRows) {
        with_constant<kFloatTileRows>(num_queries - first_query, [&](auto queries) {
          attend_chunk<decltype(queries)::value>(sequence, kv_head, first_key, first_query);
        });
      }
    }

    for (int query = 0; query < num_queries; ++query) {
      float* out = address_in(op_.out, query);
      for (int c = 0; c < op_.head_dim; c += kLanes) {
        Floats average = load(row(results_, query) + c) / states_[query].total_weight;
        store_partial(out + c, average, op_.head_dim - c);
      }
    }
  }

  // Returns the position after the last key that a token's queries see.
  INLINE int end_of_keys(const Sequence& sequence, int token) const {
    if (!op_.cache) {
      return sequence.length;
    }
    int position = sequence.length - sequence.query_tokens + token;
    return position + 1;
  }

  INLINE void start_query(int query, const float* q, int end_key) const {
    int first_key = op_.window ? max(0, end_key - op_.window) : 0;
    states_[query] = {first_key, end_key, kLowestFloat, 0};
    // With kLog2e in the queries, the softmax can take `exp2` of the scores directly.
    float scale = op_.scale * kLog2e;
    for (int c = 0; c < cache_.padded_dim(); c += kLanes) {
      store(row(queries_, query) + c, load_partial(q + c, op_.head_dim - c) * scale);
      store(row(results_, query) + c, Floats{});
    }
  }

  // Merges the chunk at `first_key` into the results of one tile of queries.
  template <int NumQueries>
  INLINE void attend_chunk(const Sequence& sequence, int kv_head, int first_key,
                           int first_query) const {
    // Values past the tile's last key must not be read. They may be another request's leftovers,
    // even NaN, which a weight of zero would not cancel.
    int num_keys = min(kChunkKeys, states_[first_query + NumQueries - 1].end_key - first_key);
    bool before_window = states_[first_query].first_key >= first_key + kChunkKeys;
    if (num_keys <= 0 || before_window) {
      return;
    }
    Chunk chunk{sequence, kv_head, first_key, num_keys};
    compute_scores<NumQueries>(chunk, first_query);
    MergeFactors factors[NumQueries];
    for (int r = 0; r < NumQueries; ++r) {
      factors[r] = softmax(first_key, num_keys, row(scores_, r), states_[first_query + r]);
    }
    for (int c = 0; c < op_.head_dim; c += kFloatTileVectors * kLanes) {
      with_constant<kFloatTileVectors>(ceil_div(op_.head_dim - c, kLanes), [&](auto vectors) {
        accumulate_values<NumQueries, decltype(vectors)::value>(chunk, first_query, c, factors);
      });
    }
  }

  // Fills `scores_` with the products of a tile of queries and the chunk's keys. It also prefetches
  // the values of those keys.
  template <int NumQueries>
  NOINLINE void compute_scores(const Chunk& chunk, int first_query) const {
    for (int key = 0; key < chunk.num_keys; key += kFloatTileVectors * kLanes) {
      const Half* keys[kFloatTileVectors];
      UNROLL
      for (int v = 0; v < kFloatTileVectors; ++v) {
        int offset = key + v * kLanes;
        keys[v] = chunk_block(chunk, offset) + offset % kBlockSize;
      }
      Floats sums[NumQueries][kFloatTileVectors] = {};
      Rows<const float> queries = rows_from(queries_, first_query);
      float_tile(sums, queries, keys, kBlockSize, op_.head_dim, cache_.values_offset());
      UNROLL
      for (int r = 0; r < NumQueries; ++r) {
        UNROLL
        for (int v = 0; v < kFloatTileVectors; ++v) {
          store(row(scores_, r) + key + v * kLanes, sums[r][v]);
        }
      }
    }
  }

  // Replaces one query's scores for a chunk by their weights, and adds the chunk to its state.
  INLINE MergeFactors softmax(int first_key, int num_keys, float* scores, QueryState& state) const {
    int first_visible = state.first_key - first_key;
    int end_visible = state.end_key - first_key;
    bool needs_mask = first_visible > 0 || end_visible < kChunkKeys;
    auto is_visible = [&](int key) {
      return (kLaneIndices + key >= first_visible) & (kLaneIndices + key < end_visible);
    };

    if (op_.cap) {
      // The scores hold a factor of kLog2e, so the cap needs it too.
      for (int key = 0; key < num_keys; key += kLanes) {
        store(scores + key, soft_cap(load(scores + key), op_.cap * kLog2e));
      }
    }

    Floats maxima = splat(kLowestFloat);
    for (int key = 0; key < num_keys; key += kLanes) {
      Floats score = load(scores + key);
      if (needs_mask) {
        score = is_visible(key) ? score : splat(kLowestFloat);
      }
      maxima = max(maxima, score);
    }
    float chunk_max = reduce_max(maxima);

    Floats weight_sums{};
    for (int key = 0; key < num_keys; key += kLanes) {
      Floats weight = exp2(load(scores + key) - chunk_max);
      if (needs_mask) {
        weight = is_visible(key) ? weight : Floats{};
      }
      store(scores + key, weight);
      weight_sums += weight;
    }

    // One `exp2` gives both factors: the previous one in lane 0, and the chunk's in lane 1.
    float new_max = max(state.max_score, chunk_max);
    Floats both_maxima = kLaneIndices == 0 ? splat(state.max_score) : splat(chunk_max);
    Floats both_factors = exp2(both_maxima - new_max);
    MergeFactors factors{both_factors[0], both_factors[1]};
    state.max_score = new_max;
    state.total_weight =
        state.total_weight * factors.previous + reduce_sum(weight_sums) * factors.chunk;
    return factors;
  }

  // Sums the chunk's values under the weights in `scores_`, for NumVectors vectors of channels, and
  // merges the sums into `results_`. It also prefetches the keys of the next chunk.
  template <int NumQueries, int NumVectors>
  NOINLINE void accumulate_values(const Chunk& chunk, int first_query, int first_channel,
                                  const MergeFactors* factors) const {
    Floats sums[NumQueries][NumVectors] = {};
    for (int key = 0; key < chunk.num_keys; key += kBlockSize) {
      const Half* block_values = chunk_block(chunk, key) + cache_.values_offset();
      const Half* values[NumVectors];
      UNROLL
      for (int v = 0; v < NumVectors; ++v) {
        values[v] = block_values + first_channel + v * kLanes;
      }
      Rows<const float> weights{scores_.data + key, kChunkKeys};
      int keys_in_block = min(kBlockSize, chunk.num_keys - key);
      const Half* next_keys = chunk_block(chunk, key + kChunkKeys);
      int64_t prefetch_distance = next_keys - block_values;
      float_tile(sums, weights, values, cache_.padded_dim(), keys_in_block, prefetch_distance);
    }
    UNROLL
    for (int r = 0; r < NumQueries; ++r) {
      UNROLL
      for (int v = 0; v < NumVectors; ++v) {
        float* result = row(results_, first_query + r) + first_channel + v * kLanes;
        Floats previous = load(result) * factors[r].previous;
        store(result, fma(sums[r][v], splat(factors[r].chunk), previous));
      }
    }
  }

  // `key` counts from the start of the chunk.
  INLINE const Half* chunk_block(const Chunk& chunk, int key) const {
    return cache_.block_at(chunk.sequence, chunk.kv_head, chunk.first_key + key);
  }

  const AttentionOp& op_;
  PagedCache cache_;
  int heads_per_kv_head_;
  int tokens_per_task_;

  // Each thread has its own of these. The first three have an entry for each query of its task.
  QueryState* states_;
  Rows<float> queries_;
  Rows<float> results_;  // the weighted sums of values, not yet divided by the total weight
  Rows<float> scores_;   // of one tile and one chunk, until the softmax replaces them by weights
};

void attention(const AttentionOp& op, Context& context) {
  Attention kernel(op, context);
  if (!is_dry_run(context)) {
    kernel.run(context);
  }
}

}  // namespace
}  // namespace lorgnette
