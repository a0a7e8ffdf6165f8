// The arithmetic of attention.h: a few queries that share a KV head, on their way through its keys.
//
// Keys are taken in chunks at fixed positions. Each chunk has a softmax of its own, and the chunks
// are merged in order, as in FlashAttention. A masked key adds an exact zero. So a query gets the
// same bits whether it is decoded alone, in a chunk of a prompt, or beside other requests, and
// whether one thread computes its chunks or many do.
#pragma once

#include "activation.h"
#include "kv_cache.h"
#include "wide_codes.h"

namespace lorgnette {
namespace {

// At a head size of 64, the keys and values of a chunk take about 32 KiB, which is the size of L1.
constexpr int kChunkKeys = 128;
constexpr int kChunkBlocks = kChunkKeys / kBlockSize;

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
    queries_ = {private_scratch<WideDot::Input>(context, max_queries * padded_dim), padded_dim};
    query_scales_ = private_scratch<float>(context, max_queries);
    results_ = {private_scratch<float>(context, max_queries * padded_dim), padded_dim};
  }

  // Takes these queries, which have then seen no key.
  void start(const Sequence& sequence, int kv_head, int first_token, int num_tokens) {
    sequence_ = sequence;
    kv_head_ = kv_head;
    first_token_ = first_token;
    num_queries_ = num_tokens * heads_per_kv_head_;
    for (int query = 0; query < num_queries_; ++query) {
      KeyRange keys = visible_keys(op_, sequence, first_token + query / heads_per_kv_head_);
      states_[query] = {keys.first, keys.end, kLowestFloat, 0};
      const float* q = address_in(op_.q, query);
      float scale = wide_scale_by_norm(q, op_.head_dim);
      // With kLog2e in the scores, the softmax can take `exp2` of them directly.
      query_scales_[query] = scale * op_.scale * kLog2e;
      for (int c = 0; c < cache_.padded_dim(); c += kLanes) {
        Floats channels = load_partial(q + c, op_.head_dim - c);
        WideDot::store_inputs(row(queries_, query) + c, channels, splat(1 / scale));
        store(row(results_, query) + c, Floats{});
      }
    }
  }

  void attend(int chunk_index) const {
    Chunk chunk;
    chunk.first_key = chunk_index * kChunkKeys;
    for (int i = 0; i < kChunkBlocks; ++i) {
      int key = chunk.first_key + i * kBlockSize;
      chunk.blocks[i] = cache_.block_at(sequence_, kv_head_, key);
      chunk.next_blocks[i] = cache_.block_at(sequence_, kv_head_, key + kChunkKeys);
      prefetch_to_l2(chunk.next_blocks[i]);  // These are its scales.
    }
    for (int first_query = 0; first_query < num_queries_; first_query += kFloatTileRows) {
      with_constant<kFloatTileRows>(num_queries_ - first_query, [&](auto queries) {
        attend_tile<decltype(queries)::value>(chunk, first_query);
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
    const CodePair* blocks[kChunkBlocks];
    const CodePair* next_blocks[kChunkBlocks];  // those of the next chunk, to be prefetched
  };

  // A value for each key of a chunk, for each query of a tile.
  template <class T>
  struct alignas(kCacheLineBytes) TileRows {
    T rows[kFloatTileRows][kChunkKeys];
  };

  // What a query's softmax over one chunk gives beside its weights.
  struct ChunkSoftmax {
    float max_score;
    float total_weight;
    float scale;  // of the weights' codes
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

  // Merges a chunk into the results of one tile of queries.
  template <int NumQueries>
  INLINE void attend_tile(const Chunk& chunk, int first_query) const {
    const QueryState& last_query = states_[first_query + NumQueries - 1];
    int num_keys = min(kChunkKeys, last_query.end_key - chunk.first_key);
    bool before_window = states_[first_query].first_key >= chunk.first_key + kChunkKeys;
    if (num_keys <= 0 || before_window) {
      return;
    }
    TileRows<float> scores;
    compute_scores<NumQueries>(chunk, num_keys, first_query, scores);

    // Each step of a query waits long for the one before. So these loops take all queries through
    // one step, which lets the CPU overlap the queries.
    ChunkSoftmax softmaxes[NumQueries];
    for (int r = 0; r < NumQueries; ++r) {
      softmaxes[r].max_score = prepare_scores(chunk, num_keys, first_query + r, scores.rows[r]);
    }
    for (int r = 0; r < NumQueries; ++r) {
      weigh(chunk, num_keys, first_query + r, scores.rows[r], softmaxes[r]);
    }
    TileRows<WideDot::Input> weights;
    MergeFactors factors[NumQueries];
    for (int r = 0; r < NumQueries; ++r) {
      const ChunkSoftmax& softmax = softmaxes[r];
      Floats inverse_scale = splat(1 / softmax.scale);
      for (int key = 0; key < num_keys; key += kLanes) {
        WideDot::store_inputs(weights.rows[r] + key, load(scores.rows[r] + key), inverse_scale);
      }
      factors[r] = add_to_state(states_[first_query + r], softmax.max_score, softmax.total_weight);
    }

    constexpr int kVectors = float_tile_vectors(NumQueries);
    for (int c = 0; c < op_.head_dim; c += kVectors * kLanes) {
      with_constant<kVectors>(ceil_div(op_.head_dim - c, kLanes), [&](auto vectors) {
        accumulate_values<NumQueries, decltype(vectors)::value>(chunk, num_keys, first_query, c,
                                                                weights, softmaxes, factors);
      });
    }
  }

  // Multiplies a tile of queries by the chunk's keys. It also prefetches the values of those keys.
  template <int NumQueries>
  NOINLINE void compute_scores(const Chunk& chunk, int num_keys, int first_query,
                               TileRows<float>& scores) const {
    static_assert(kBlockSize * sizeof(CodePair) == kCacheLineBytes);
    constexpr int kVectors = float_tile_vectors(NumQueries);
    constexpr int kBlocks = ceil_div(kVectors, kVectorsPerLine);
    for (int key = 0; key < num_keys; key += kVectors * kLanes) {
      const CodePair* const* blocks = chunk.blocks + key / kBlockSize;
      const CodePair* keys[kBlocks];
      UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        keys[i] = blocks[i] + PagedCache::kKeysOffset + key % kBlockSize;
      }
      WideDot::Sums sums[NumQueries][kVectors] = {};
      wide_tile(sums, rows_from(queries_, first_query), keys, kBlockSize, ceil_div(op_.head_dim, 2),
                cache_.values_offset() - PagedCache::kKeysOffset);
      UNROLL
      for (int v = 0; v < kVectors; ++v) {
        int place = (key + v * kLanes) % kBlockSize;
        Floats key_scales = PagedCache::key_scales(blocks[v / kVectorsPerLine], place);
        UNROLL
        for (int r = 0; r < NumQueries; ++r) {
          Floats score = WideDot::total(sums[r][v]) * key_scales * query_scales_[first_query + r];
          store(scores.rows[r] + key + v * kLanes, score);
        }
      }
    }
  }

  INLINE bool sees_whole_chunk(const Chunk& chunk, int query) const {
    const QueryState& state = states_[query];
    return state.first_key <= chunk.first_key && state.end_key >= chunk.first_key + kChunkKeys;
  }

  // Returns the mask of the keys that a query sees, for the vector at `key` in the chunk.
  INLINE Ints visible(const Chunk& chunk, int query, int key) const {
    Ints positions = kLaneIndices + (chunk.first_key + key);
    return (positions >= states_[query].first_key) & (positions < states_[query].end_key);
  }

  // Caps a query's scores, and returns the largest that it sees.
  INLINE float prepare_scores(const Chunk& chunk, int num_keys, int query, float* scores) const {
    if (op_.cap) {
      // The scores hold a factor of kLog2e, so the cap needs it too.
      for (int key = 0; key < num_keys; key += kLanes) {
        store(scores + key, soft_cap(load(scores + key), op_.cap * kLog2e));
      }
    }
    bool needs_mask = !sees_whole_chunk(chunk, query);
    Floats maxima = splat(kLowestFloat);
    for (int key = 0; key < num_keys; key += kLanes) {
      Floats score = load(scores + key);
      if (needs_mask) {
        score = visible(chunk, query, key) ? score : splat(kLowestFloat);
      }
      maxima = max(maxima, score);
    }
    return reduce_max(maxima);
  }

  // Replaces each of a query's scores by its weight times its value's scale, which leaves only the
  // values' codes to be multiplied. `softmax` comes with its `max_score`, and gets the rest.
  INLINE void weigh(const Chunk& chunk, int num_keys, int query, float* scores,
                    ChunkSoftmax& softmax) const {
    bool needs_mask = !sees_whole_chunk(chunk, query);
    Floats weight_sums{};
    Floats scaled_sums{};
    for (unsigned key = 0; key < unsigned(num_keys); key += kLanes) {
      Floats weight = exp2(load(scores + key) - softmax.max_score);
      Floats scaled =
          weight * PagedCache::value_scales(chunk.blocks[key / kBlockSize], key % kBlockSize);
      if (needs_mask) {
        // A hidden scale may be another request's leftover, even NaN, which 0 would not cancel.
        Ints is_visible = visible(chunk, query, key);
        weight = is_visible ? weight : Floats{};
        scaled = is_visible ? scaled : Floats{};
      }
      store(scores + key, scaled);
      weight_sums += weight;
      scaled_sums += scaled;
    }
    softmax.total_weight = reduce_sum(weight_sums);
    softmax.scale = max(kMinScale, reduce_sum(scaled_sums) * (1.f / kLargestWideCode));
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

  // Sums the chunk's values under a tile's weights, for NumVectors vectors of channels, and merges
  // the sums into `results_`. It also prefetches the keys of the next chunk.
  template <int NumQueries, int NumVectors>
  NOINLINE void accumulate_values(const Chunk& chunk, int num_keys, int first_query,
                                  int first_channel, const TileRows<WideDot::Input>& weights,
                                  const ChunkSoftmax* softmaxes,
                                  const MergeFactors* factors) const {
    constexpr int kLines = ceil_div(NumVectors, kVectorsPerLine);
    WideDot::Sums sums[NumQueries][NumVectors] = {};
    for (int key = 0; key < num_keys; key += kBlockSize) {
      const CodePair* block_values = chunk.blocks[key / kBlockSize] + cache_.values_offset();
      const CodePair* values[kLines];
      UNROLL
      for (int i = 0; i < kLines; ++i) {
        values[i] = block_values + first_channel + i * kVectorsPerLine * kLanes;
      }
      int num_pairs = ceil_div(min(kBlockSize, num_keys - key), 2);
      const CodePair* next_keys = chunk.next_blocks[key / kBlockSize] + PagedCache::kKeysOffset;
      wide_tile(sums, {weights.rows[0] + key, kChunkKeys}, values, cache_.padded_dim(), num_pairs,
                next_keys - block_values);
    }
    UNROLL
    for (int r = 0; r < NumQueries; ++r) {
      UNROLL
      for (int v = 0; v < NumVectors; ++v) {
        float* result = row(results_, first_query + r) + first_channel + v * kLanes;
        add_to_result(result, WideDot::total(sums[r][v]) * softmaxes[r].scale, factors[r]);
      }
    }
  }

  const AttentionOp& op_;
  const PagedCache& cache_;
  int heads_per_kv_head_;

  Sequence sequence_{};
  int kv_head_ = 0;
  int first_token_ = 0;
  int num_queries_ = 0;

  // Each thread has its own of these, with an entry for each query.
  QueryState* states_;
  Rows<WideDot::Input> queries_;
  float* query_scales_;
  Rows<float> results_;  // the weighted sums of values, not yet divided by the total weight
};

}  // namespace
}  // namespace lorgnette
