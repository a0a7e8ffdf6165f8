// The sequences of an attention op, and how the threads divide their tasks.
#pragma once

#include "simd.h"
#include "threads.h"

namespace lorgnette {
namespace {

// One sequence of an `AttentionOp`.
struct Sequence {
  int index;
  int first_query_row;  // in q and out
  int first_key_row;    // in k and v
  int query_tokens;
  int new_keys;
  int length;  // all of its keys, of which the new ones are the last
};

INLINE Sequence sequence_at(const AttentionOp& op, int index) {
  Sequence sequence;
  sequence.index = index;
  if (op.cache) {
    sequence.first_query_row = op.starts[index];
    sequence.first_key_row = sequence.first_query_row;
    sequence.query_tokens = op.starts[index + 1] - op.starts[index];
    sequence.new_keys = sequence.query_tokens;
    sequence.length = op.lengths[index];
  } else {
    sequence.first_query_row = index * op.num_queries;
    sequence.first_key_row = index * op.num_keys;
    sequence.query_tokens = op.num_queries;
    sequence.new_keys = op.num_keys;
    sequence.length = op.num_keys;
  }
  return sequence;
}

struct KeyRange {
  int first;
  int end;
};

// Returns the positions of the keys that a token sees. `token` counts from the first query.
INLINE KeyRange visible_keys(const AttentionOp& op, const Sequence& sequence, int token) {
  if (!op.cache) {
    return {0, sequence.length};
  }
  int end = sequence.length - sequence.query_tokens + token + 1;
  return {op.window ? max(0, end - op.window) : 0, end};
}

// Returns the sum of `count(sequence)` over all sequences.
template <class Count>
int64_t sum_over_sequences(const AttentionOp& op, Count count) {
  int64_t total = 0;
  for (int index = 0; index < op.num_sequences; ++index) {
    total += count(sequence_at(op, index));
  }
  return total;
}

// Runs one phase, in which a sequence has `count(sequence)` tasks. Each is a call of
// `task(sequence, number)`, with numbers that start from 0 in every sequence.
template <class Count, class Task>
void parallel_for_sequences(const AttentionOp& op, Context& context, Count count, Task task) {
  // A thread's tasks mostly follow each other, so it searches on from the last one's sequence.
  int index = 0;
  int first_task = 0;
  parallel_for(context, sum_over_sequences(op, count), [&](int number) {
    if (number < first_task) {
      index = 0;
      first_task = 0;
    }
    while (number >= first_task + count(sequence_at(op, index))) {
      first_task += count(sequence_at(op, index));
      ++index;
    }
    task(sequence_at(op, index), number - first_task);
  });
}

}  // namespace
}  // namespace lorgnette
