// Attention in floats over 16-bit keys and values in blocks: the decoder's, and a tower's where it needs the precision.
//
// Keys are taken in chunks at fixed positions, each with a softmax of its own, and the chunks are merged in order.
// A masked key adds an exact zero. So a query gets the same bits alone, in a prefill chunk or beside other requests.
#pragma once

#include "pointwise.h"

namespace lorgnette {
namespace {

constexpr int kChunk = 128;    // keys and values of a chunk fit L1 at a head size of 64
constexpr int kTaskRows = 48;  // queries, of all heads that share the keys, that read a chunk while it is there

struct Attention {
  struct Sequence {
    int index, first_query, first_key, queries, new_keys, length;
  };
  struct Query {
    int first, end;  // the keys it sees
    float max, total;
  };

  const AttentionOp& op;
  int padded, group, task_tokens, blocks_each;
  Half* cache;
  Query* state;
  Rows<float> queries, results, weights;

  Attention(const AttentionOp& op, Arena& arena) : op(op) {
    padded = round_up(op.dim, kWidestLanes);
    group = op.heads / op.kv_heads;
    task_tokens = greater(1, kTaskRows / group);
    blocks_each = ceil_div(op.keys, kBlock);
    cache = op.cache ? op.cache : shared<Half>(arena, int64_t(op.sequences) * blocks_each * op.kv_heads * 2 * part());
    int rows = task_tokens * group;
    state = own<Query>(arena, rows);
    queries = {own<float>(arena, rows * padded), padded};
    results = {own<float>(arena, rows * padded), padded};
    weights = {own<float>(arena, kFloatRows * kChunk), kChunk};
  }

  int part() const { return padded * kBlock; }  // the keys of a block; its values follow

  Sequence sequence(int s) const {
    if (!op.cache) return {s, s * op.queries, s * op.keys, op.queries, op.keys, op.keys};
    int count = op.starts[s + 1] - op.starts[s];
    return {s, op.starts[s], op.starts[s], count, count, op.lengths[s]};
  }

  // Past the end it gives the last block, whose surplus keys are masked.
  Half* block_at(const Sequence& s, int head, int position) const {
    int number = lesser(position, s.length - 1) / kBlock;
    int64_t block = op.cache ? row(op.tables, s.index)[number] : s.index * blocks_each + number;
    return cache + (block * op.kv_heads + head) * 2 * part();
  }

  void remember(const Sequence& s, int head, int token) const {
    int position = s.length - s.new_keys + token;
    Half* block = block_at(s, head, position);
    const float *k = row(op.k, s.first_key + token) + head * op.dim, *v = row(op.v, s.first_key + token) + head * op.dim;
    for (int c = 0; c < padded; c += kLanes) {
      Halves key = to_halves(load(k + c, op.dim - c));
      for (int i = 0; i < kLanes; ++i) block[(c + i) * kBlock + position % kBlock] = key[i];
      store(block + part() + position % kBlock * padded + c, to_halves(load(v + c, op.dim - c)));
    }
  }

  template <int R>
  __attribute__((noinline)) void score(const Sequence& s, int head, int chunk, int count, int first) const {
    constexpr int V = kFloatVectors;
    for (int at = 0; at < count; at += V * kLanes) {
      const Half* keys[V];
      UNROLL for (int v = 0; v < V; ++v)
        keys[v] = block_at(s, head, chunk + at + v * kLanes) + (at + v * kLanes) % kBlock;
      F sum[R][V] = {};
      float_tile(sum, row(queries, first), queries.stride, keys, kBlock, op.dim, part());
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) store(row(weights, r) + at + v * kLanes, sum[r][v]);
    }
  }

  // Turns scores into weights, and gives the factors of the old result and of this chunk's.
  INLINE void softmax(Query& query, float* scores, int chunk, int count, float* factors) const {
    int first = query.first - chunk, end = query.end - chunk;
    bool whole = first <= 0 && end >= kChunk;
    auto seen = [&](int at) { return (kLaneNumbers + at >= first) & (kLaneNumbers + at < end); };
    if (op.cap)
      for (int at = 0; at < count; at += kLanes) store(scores + at, soft_cap(load(scores + at), op.cap * kLog2e));
    F lowest = splat(-__FLT_MAX__), tops = lowest, totals{};
    for (int at = 0; at < count; at += kLanes)
      tops = max(tops, whole ? load(scores + at) : seen(at) ? load(scores + at) : lowest);
    float top = max_of(tops);
    for (int at = 0; at < count; at += kLanes) {
      F weight = exp2(load(scores + at) - top);
      if (!whole) weight = seen(at) ? weight : F{};
      store(scores + at, weight);
      totals += weight;
    }
    float merged = greater(query.max, top);
    F both = exp2((kLaneNumbers == 0 ? splat(query.max) : splat(top)) - merged);
    factors[0] = both[0], factors[1] = both[1];
    query.max = merged, query.total = query.total * both[0] + sum_of(totals) * both[1];
  }

  template <int R, int V>
  __attribute__((noinline)) void gather(const Sequence& s, int head, int chunk, int count, int first, int channel,
                                        const float (*factors)[2]) const {
    F sum[R][V] = {};
    for (int at = 0; at < count; at += kBlock) {
      const Half *values[V], *block = block_at(s, head, chunk + at) + part();
      UNROLL for (int v = 0; v < V; ++v) values[v] = block + channel + v * kLanes;
      float_tile(sum, weights.data + at, kChunk, values, padded, lesser(kBlock, count - at),
                 block_at(s, head, chunk + at + kChunk) - block);
    }
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v) {
        float* result = row(results, first + r) + channel + v * kLanes;
        store(result, fma(sum[r][v], splat(factors[r][1]), load(result) * factors[r][0]));
      }
  }

  void attend(const Sequence& s, int head, int first_token) const {
    int rows = lesser(task_tokens, s.queries - first_token) * group;
    auto locate = [&](auto of, int r) {
      return row(of, s.first_query + first_token + r / group) + (head * group + r % group) * op.dim;
    };
    for (int r = 0; r < rows; ++r) {
      int end = op.cache ? s.length - s.queries + first_token + r / group + 1 : s.length;
      state[r] = {op.window ? greater(0, end - op.window) : 0, end, -__FLT_MAX__, 0};
      for (int c = 0; c < padded; c += kLanes) {
        store(row(queries, r) + c, load(locate(op.q, r) + c, op.dim - c) * (op.scale * kLog2e));
        store(row(results, r) + c, F{});
      }
    }
    for (int chunk = state[0].first / kChunk * kChunk; chunk < state[rows - 1].end; chunk += kChunk)
      for (int first = 0; first < rows; first += kFloatRows)
        with_constant<kFloatRows>(rows - first, [&](auto r_count) {
          constexpr int R = VALUE(r_count);
          // Values past the tile's last key are never read: they may be another request's leftovers, even NaN.
          int count = lesser(kChunk, state[first + R - 1].end - chunk);
          if (count <= 0 || state[first].first >= chunk + kChunk) return;
          float factors[R][2];
          score<R>(s, head, chunk, count, first);
          for (int r = 0; r < R; ++r) softmax(state[first + r], row(weights, r), chunk, count, factors[r]);
          for (int c = 0; c < op.dim; c += kFloatVectors * kLanes)
            with_constant<kFloatVectors>(ceil_div(op.dim - c, kLanes), [&](auto v_count) {
              gather<R, VALUE(v_count)>(s, head, chunk, count, first, c, factors);
            });
        });
    for (int r = 0; r < rows; ++r)
      for (int c = 0; c < op.dim; c += kLanes)
        store(locate(op.out, r) + c, load(row(results, r) + c) / state[r].total, op.dim - c);
  }

  void run(const Arena& arena) const {
    for (int index = 0, turn = 0; index < op.sequences; ++index) {
      Sequence s = sequence(index);
      for (int first = 0; first < s.new_keys; first += kBlock)
        for (int head = 0; head < op.kv_heads; ++head)
          if (turn++ % arena.threads == arena.thread)
            for (int token = first; token < lesser(s.new_keys, first + kBlock); ++token) remember(s, head, token);
    }
    barrier(arena);
    for (int index = 0, passed = 0, mine = ticket(arena); index < op.sequences; ++index) {
      Sequence s = sequence(index);
      int parts = ceil_div(s.queries, task_tokens), tasks = op.kv_heads * parts;
      for (int task; (task = mine - passed) < tasks; mine = ticket(arena))
        attend(s, task / parts, (parts - 1 - task % parts) * task_tokens);  // the last queries take longest
      passed += tasks;
    }
    barrier(arena);
  }
};

void attention(const AttentionOp& op, Arena& arena) {
  Attention kernel(op, arena);
  if (arena.base) kernel.run(arena);
}

}  // namespace
}  // namespace lorgnette
