// The arithmetic of attention.h: a few queries that share a KV head, on their way through its keys.
//
// Keys are taken in chunks at fixed positions. Each chunk has a softmax of its own, and the chunks
// are merged in order, as in FlashAttention. A masked key adds an exact zero. So a query gets the
// same bits whether it is decoded alone, in a chunk of a prompt, or beside other requests, and
// whether one thread computes its chunks or many do.
#pragma once

#include "activation.h"
#include "kv_cache.h"
#include "tiles.h"

namespace lorgnette {
namespace {

// At a head size of 64, the keys and values of a chunk take 32 KiB and so fit in L1.
constexpr int kChunkKeys = 128;

// The keys that a query sees, and its softmax over the chunks so far.
struct QueryState {
  int first_key;
  int end_key;
  float max_score;
  float total_weight;
};

// What a group's queries have made of one chunk. Each pointer has an entry for each query.
struct PartialResults {
  QueryState* states;
  Rows<float> results;
};

// A query is one head of one token. A group has all the heads that share a KV head, for a run of
// tokens. Its queries are numbered by token, and within a token by head.
class QueryGroup {
 public:
  QueryGroup(const AttentionOp& op, const PagedCache& cache, int max_tokens, Context& context)
      : op_(op), cache_(cache), heads_per_kv_head_(op.num_heads / op.num_kv_heads) {
    int max_queries = max_tokens * heads_per_kv_head_;
    int padded_dim = cache.padded_dim();
    states_ = private_scratch<QueryState>(context, max_queries);
    queries_ = {private_scratch<float>(context, max_queries * padded_dim), padded_dim};
    results_ = {private_scratch<float>(context, max_queries * padded_dim), padded_dim};
    scores_ = {private_scratch<float>(context, kFloatTileRows * kChunkKeys), kChunkKeys};
  }

  // Takes these queries, which have then seen no key.
  void start(const Sequence& sequence, int kv_head, int first_token, int num_tokens) {
    sequence_ = sequence;
    kv_head_ = kv_head;
    first_token_ = first_token;
    num_queries_ = num_tokens * heads_per_kv_head_;
    // With kLog2e in the queries, the softmax can take `exp2` of the scores directly.
    float scale = op_.scale * kLog2e;
    for (int query = 0; query < num_queries_; ++query) {
      KeyRange keys = visible_keys(op_, sequence, first_token + query / heads_per_kv_head_);
      states_[query] = {keys.first, keys.end, kLowestFloat, 0};
      const float* q = address_in(op_.q, query);
      for (int c = 0; c < cache_.padded_dim(); c += kLanes) {
        store(row(queries_, query) + c, load_partial(q + c, op_.head_dim - c) * scale);
        store(row(results_, query) + c, Floats{});
      }
    }
  }

  void attend(int chunk_index) const {
    for (int first_query = 0; first_query < num_queries_; first_query += kFloatTileRows) {
      with_constant<kFloatTileRows>(num_queries_ - first_query, [&](auto queries) {
        attend_tile<decltype(queries)::value>(chunk_index * kChunkKeys, first_query);
      });
    }
  }

  // The first chunk is merged with a factor of exactly 1. So after one, these are its own results.
  void save(PartialResults partial) const {
    memcpy(partial.states, states_, num_queries_ * sizeof(QueryState));
    memcpy(partial.results.data, results_.data, num_queries_ * results_.stride * sizeof(float));
  }

  // Has the effect of `attend` for the chunk that `partial` was saved from.
  void merge(PartialResults partial) const {
    for (int query = 0; query < num_queries_; ++query) {
      const QueryState& chunk = partial.states[query];
      MergeFactors factors = add_to_state(states_[query], chunk.max_score, chunk.total_weight);
      for (int c = 0; c < op_.head_dim; c += kLanes) {
        add_to_result(row(results_, query) + c, load(row(partial.results, query) + c), factors);
      }
    }
  }

  void write_output() const {
    for (int query = 0; query < num_queries_; ++query) {
      float* out = address_in(op_.out, query);
      for (int c = 0; c < op_.head_dim; c += kLanes) {
        Floats average = load(row(results_, query) + c) / states_[query].total_weight;
        store_partial(out + c, average, op_.head_dim - c);
      }
    }
  }

 private:
  // A run of keys, which starts at a multiple of kChunkKeys.
  struct Chunk {
    int first_key;
    int num_keys;
  };

  // The factors that bring a query's result so far, and that of a new chunk, to one maximum score.
  struct MergeFactors {
    float previous;
    float chunk;
  };

  // Returns where a query lies in `q` or in `out`.
  template <class T>
  INLINE T* address_in(Rows<T> rows, int query) const {
    int token = first_token_ + query / heads_per_kv_head_;
    int head = kv_head_ * heads_per_kv_head_ + query % heads_per_kv_head_;
    return row(rows, sequence_.first_query_row + token) + head * op_.head_dim;
  }

  // Merges the chunk at `first_key` into the results of one tile of queries.
  template <int NumQueries>
  INLINE void attend_tile(int first_key, int first_query) const {
    // Values past the tile's last key must not be read. They may be another request's leftovers,
    // even NaN, which a weight of zero would not cancel.
    int num_keys = min(kChunkKeys, states_[first_query + NumQueries - 1].end_key - first_key);
    bool before_window = states_[first_query].first_key >= first_key + kChunkKeys;
    if (num_keys <= 0 || before_window) {
      return;
    }
    Chunk chunk{first_key, num_keys};
    compute_scores<NumQueries>(chunk, first_query);
    MergeFactors factors[NumQueries];
    for (int r = 0; r < NumQueries; ++r) {
      factors[r] = softmax(first_key, num_keys, row(scores_, r), states_[first_query + r]);
    }
    constexpr int kVectors = float_tile_vectors(NumQueries);
    for (int c = 0; c < op_.head_dim; c += kVectors * kLanes) {
      with_constant<kVectors>(ceil_div(op_.head_dim - c, kLanes), [&](auto vectors) {
        accumulate_values<NumQueries, decltype(vectors)::value>(chunk, first_query, c, factors);
      });
    }
  }

  // Fills `scores_` with the products of a tile of queries and the chunk's keys. It also prefetches
  // the values of those keys.
  template <int NumQueries>
  NOINLINE void compute_scores(const Chunk& chunk, int first_query) const {
    constexpr int kVectors = float_tile_vectors(NumQueries);
    constexpr int kVectorsPerBlock = kBlockSize / kLanes;
    constexpr int kBlocks = ceil_div(kVectors, kVectorsPerBlock);
    for (int key = 0; key < chunk.num_keys; key += kVectors * kLanes) {
      const Half* keys[kBlocks];
      UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        keys[i] = chunk_block(chunk, key + i * kBlockSize) + key % kBlockSize;
      }
      Floats sums[NumQueries][kVectors] = {};
      Rows<const float> queries = rows_from(queries_, first_query);
      float_tile<kVectorsPerBlock>(sums, queries, keys, kBlockSize, op_.head_dim,
                                   cache_.values_offset());
      UNROLL
      for (int r = 0; r < NumQueries; ++r) {
        UNROLL
        for (int v = 0; v < kVectors; ++v) {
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

    return add_to_state(state, chunk_max, reduce_sum(weight_sums));
  }

  static INLINE MergeFactors add_to_state(QueryState& state, float chunk_max, float chunk_weight) {
    // One `exp2` gives both factors: the previous one in lane 0, and the chunk's in lane 1.
    float new_max = max(state.max_score, chunk_max);
    Floats both_maxima = kLaneIndices == 0 ? splat(state.max_score) : splat(chunk_max);
    Floats both_factors = exp2(both_maxima - new_max);
    MergeFactors factors{both_factors[0], both_factors[1]};
    state.max_score = new_max;
    state.total_weight = state.total_weight * factors.previous + chunk_weight * factors.chunk;
    return factors;
  }

  static INLINE void add_to_result(float* result, Floats chunk_sums, MergeFactors factors) {
    store(result, fma(chunk_sums, splat(factors.chunk), load(result) * factors.previous));
  }

  // Sums the chunk's values under the weights in `scores_`, for NumVectors vectors of channels, and
  // merges the sums into `results_`. It also prefetches the keys of the next chunk.
  template <int NumQueries, int NumVectors>
  NOINLINE void accumulate_values(const Chunk& chunk, int first_query, int first_channel,
                                  const MergeFactors* factors) const {
    constexpr int kVectorsPerLine = kCacheLineBytes / sizeof(Halves);
    constexpr int kLines = ceil_div(NumVectors, kVectorsPerLine);
    Floats sums[NumQueries][NumVectors] = {};
    for (int key = 0; key < chunk.num_keys; key += kBlockSize) {
      const Half* block_values = chunk_block(chunk, key) + cache_.values_offset();
      const Half* values[kLines];
      UNROLL
      for (int i = 0; i < kLines; ++i) {
        values[i] = block_values + first_channel + i * kVectorsPerLine * kLanes;
      }
      Rows<const float> weights{scores_.data + key, kChunkKeys};
      int keys_in_block = min(kBlockSize, chunk.num_keys - key);
      const Half* next_keys = chunk_block(chunk, key + kChunkKeys);
      int64_t prefetch_distance = next_keys - block_values;
      float_tile<kVectorsPerLine>(sums, weights, values, cache_.padded_dim(), keys_in_block,
                                  prefetch_distance);
    }
    UNROLL
    for (int r = 0; r < NumQueries; ++r) {
      UNROLL
      for (int v = 0; v < NumVectors; ++v) {
        float* result = row(results_, first_query + r) + first_channel + v * kLanes;
        add_to_result(result, sums[r][v], factors[r]);
      }
    }
  }

  // `key` counts from the start of the chunk.
  INLINE const Half* chunk_block(const Chunk& chunk, int key) const {
    return cache_.block_at(sequence_, kv_head_, chunk.first_key + key);
  }

  const AttentionOp& op_;
  const PagedCache& cache_;
  int heads_per_kv_head_;

  Sequence sequence_{};
  int kv_head_ = 0;
  int first_token_ = 0;
  int num_queries_ = 0;

  // Each thread has its own of these. The first three have an entry for each query.
  QueryState* states_;
  Rows<float> queries_;
  Rows<float> results_;  // the weighted sums of values, not yet divided by the total weight
  Rows<float> scores_;   // of one tile and one chunk, until the softmax replaces them by weights
};

}  // namespace
}  // namespace lorgnette
