// The linear layer: norm, quantize, integer product, low-rank term, scale, bias, activation and residual in one pass.
// A row's result depends on that row alone: its scales are its own, and every float sum runs in one order.
#pragma once

#include "low_rank.h"
#include "pointwise.h"
#include "quantize.h"

namespace lorgnette {
namespace {

INLINE int span_width(const Matrix& m, int span) { return m.fast ? m.inputs : lesser(kGroup, m.inputs - span * kGroup); }

INLINE float as_float(float x) { return x; }
INLINE float as_float(uint16_t bfloat16) {
  uint32_t bits = uint32_t(bfloat16) << 16;
  return load<float>(&bits);
}

template <class T>
void pack(const Matrix& m, int first, int count, Rows<const T> weights, Arena& arena) {
  int64_t depth = round_up(m.inputs, kGroup);
  float* scratch = own<float>(arena, 2 * depth);
  float* balanced = own<float>(arena, depth);
  if (!arena.base) return;
  int width = result_width(m), spans = span_count(m);
  share(arena, count, [&](int r) {
    int output = first + r, column = output % width;
    int panel = column / (m.gated ? kLanes : 2 * kLanes);
    int lane = m.gated ? output / width * kLanes + column % kLanes : column % (2 * kLanes);
    for (int i = 0, end = m.inputs; i < end; ++i) balanced[i] = as_float(row(weights, r)[i]) / m.balance[i];
    auto code = m.fast ? quantize_into_panel<true> : quantize_into_panel<false>;
    for (int s = 0; s < spans; ++s) {
      int8_t* codes = m.codes + (panel * depth + s * kGroup) * 2 * kLanes;
      float scale = code(balanced + s * kGroup, span_width(m, s), scratch, codes, lane);
      m.scales[((int64_t(panel) * spans + s) * kLanes + lane % kLanes) * 2 + lane / kLanes] = load<uint32_t>(&scale) >> 16;
    }
  });
}

// The end of the run of rows from `first` that share `field` of their projections.
template <class Field>
INLINE int run_end(const LinearOp& op, int first, int end, Field field) {
  if (!op.projection.slots) return end;
  int r = first + 1;
  while (r < end && choose(op.projection, r)->*field == choose(op.projection, first)->*field) ++r;
  return r;
}

constexpr int kWeightsAhead = 4096;
constexpr int kManyTiles = 16;

template <bool Fast>
struct Linear {
  const LinearOp& op;
  const Matrix& shape;
  int groups, spans;   // a span of groups shares a scale
  int8_t* codes;       // [tile][group][row][kGroup], so that the kernel reads a tile at constant offsets
  Scaling* scalings;   // [tile][span][row]
  Rows<float> ranks;   // each row's low-rank intermediate
  Rows<float> normed;  // this thread's rows
  float* turned;

  Linear(const LinearOp& op, Arena& arena) : op(op), shape(*op.projection.choices[0]->matrix) {
    groups = ceil_div(shape.inputs, kGroup);
    spans = span_count(shape);
    int64_t rows = round_up(op.rows, kTileRows), rank = round_up(op.widest_rank, kLanes), depth = groups * kGroup;
    codes = shared<int8_t>(arena, rows * depth);
    scalings = shared<Scaling>(arena, rows * spans);
    ranks = {shared<float>(arena, rows * rank), rank};
    normed = {own<float>(arena, kFloatRows * depth), depth};
    turned = own<float>(arena, depth);
  }

  int8_t* codes_of(int r) const { return codes + (int64_t(r / kTileRows) * groups * kTileRows + r % kTileRows) * kGroup; }
  Scaling* scalings_of(int r) const { return scalings + int64_t(r / kTileRows) * spans * kTileRows + r % kTileRows; }

  void read_rows(int first, int end) const {
    Rows<const float> x{row(op.x, first), op.x.stride};
    if (op.norm.choices) x = {normed.data, normed.stride};
    for (int r = first; r < end; ++r) {
      if (op.norm.choices) normalize(*choose(op.norm, r), row(op.x, r), row(normed, r - first));
      const float* balance = choose(op.projection, r)->matrix->balance;
      for (int s = 0; s < spans; ++s)
        scalings_of(r)[s * kTileRows] =
            quantize<Fast>(row(x, r - first) + s * kGroup, balance + s * kGroup, span_width(shape, s), turned,
                           codes_of(r) + s * kTileRows * kGroup, kTileRows * kGroup);
    }
    for (int r = first, next; r < end; r = next) {
      next = run_end(op, r, end, &Projection::low_rank);
      if (const LowRank* term = choose(op.projection, r)->low_rank)
        low_rank_down(*term, shape.inputs, next - r, {row(x, r - first), x.stride}, {row(ranks, r), ranks.stride});
    }
  }

  template <int R>
  __attribute__((noinline)) void multiply(const Matrix& m, int panel, int first, F (*y)[2]) const {
    const int8_t* weights = m.codes + int64_t(panel) * groups * kPanelGroupBytes;
    const int8_t* inputs = codes_of(first);
    const Scaling* scaling = scalings_of(first);
    const uint16_t* scales = m.scales + int64_t(panel) * spans * 2 * kLanes;
    if (!Fast) UNROLL for (int r = 0; r < R; ++r) y[r][0] = y[r][1] = F{};
    for (int s = 0; s < spans; ++s, scaling += kTileRows, scales += 2 * kLanes) {
      prefetch(scales + 8 * kLanes);
      I sum[R][2];
      UNROLL for (int r = 0; r < R; ++r) sum[r][0] = sum[r][1] = I{} + scaling[r].start;
      int g = Fast ? groups : 1;
      do {
        integer_tile<Fast, kGroup, 4, kWeightsAhead>(sum, weights, inputs);
        weights += kPanelGroupBytes, inputs += kTileRows * kGroup;
      } while (--g);
      F steps[2] = {(F)(load<U>(scales) << 16), (F)(load<U>(scales) & 0xFFFF0000)};
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < 2; ++v) {
          F product = to_float(sum[r][v]), scale = steps[v] * scaling[r].scale;
          y[r][v] = Fast ? product * scale : fma(product, scale, y[r][v]);
        }
    }
  }

  template <Activation A>
  INLINE void write_rows(int panel, int first, int end, F (*y)[2]) const {
    int column[2] = {first_output(shape, panel, 0, kLanes), first_output(shape, panel, 1, kLanes)};
    int width = result_width(shape);
    for (int r = first; r < end; ++r, ++y) {
      const Projection& p = *choose(op.projection, r);
      auto value = [&](int v) { return fma((*y)[v], load(p.scale + column[v]), load(p.bias + column[v])); };
      auto write = [&](int at, F result) {
        if (op.residual.data) result += load(row(op.residual, r) + at, width - at);
        store(row(op.out, r) + at, result, width - at);
      };
      F left = activate(value(0), A, op.cap);
      write(column[0], shape.gated ? left * value(1) : left);
      if (!shape.gated && column[1] < width) write(column[1], activate(value(1), A, op.cap));
    }
  }

  void tile(int panel, int first, int end) const {
    // A panel's columns lie far apart in each row, where no hardware prefetcher follows.
    int column = first_output(shape, panel, 0, kLanes);
    for (int r = first; r < end; ++r)
      for (int at = column; at < column + 2 * kLanes; at += 16) {
        __builtin_prefetch(row(op.out, r) + at, 1);
        if (op.residual.data) __builtin_prefetch(row(op.residual, r) + at);
      }
    for (int v = 0; v < 2; ++v) {
      __builtin_prefetch(choose(op.projection, first)->scale + first_output(shape, panel, v, kLanes));
      __builtin_prefetch(choose(op.projection, first)->bias + first_output(shape, panel, v, kLanes));
    }
    F y[kTileRows][2];
    for (int r = first, next; r < end; r = next) {
      next = run_end(op, r, end, &Projection::matrix);
      with_constant<kTileRows>(next - r, [&](auto count) {
        multiply<VALUE(count)>(*choose(op.projection, r)->matrix, panel, r, y + (r - first));
      });
    }
    for (int r = first, next; op.widest_rank && r < end; r = next) {
      next = run_end(op, r, end, &Projection::low_rank);
      if (const LowRank* term = choose(op.projection, r)->low_rank)
        low_rank_up(*term, panel, next - r, {row(ranks, r), ranks.stride}, y + (r - first));
    }
    with_constant<int(Activation::soft_cap) + 1>(int(op.activation) + 1, [&](auto number) {
      write_rows<Activation(VALUE(number) - 1)>(panel, first, end, y);
    });
  }

  void run(const Arena& arena) const {
    int tiles = ceil_div(op.rows, kTileRows), panels = panel_count(shape, kLanes);
    int batch = lesser(kFloatRows, greater(1, op.rows / (2 * arena.threads)));
    auto read = [&](int i) { read_rows(i * batch, lesser(op.rows, (i + 1) * batch)); };
    if (tiles <= 2) {  // memory is the limit, so it should not idle while the rows are coded
      const int8_t* mine = shape.codes + int64_t(panels * arena.thread / arena.threads) * groups * kPanelGroupBytes;
      bool waits = op.rows == 1 && arena.thread < arena.threads - 1;
      for (int at = 0; at < (waits ? 16 : 1) * kWeightsAhead; at += 64) prefetch(mine + at);
    }
    if (tiles < kManyTiles) share(arena, ceil_div(op.rows, batch), read);
    else deal(arena, ceil_div(op.rows, batch), 8, read);

    // A block of rows stays in L2 while the panels stream past it once.
    constexpr int kBlockBytes = 256 << 10;
    int blocks = ceil_div(tiles, greater(4, kBlockBytes / (groups * kGroup * kTileRows)));
    int block_rows = ceil_div(tiles, blocks) * kTileRows;
    auto work = [&](int task) {
      int begin = task / panels * block_rows, end = lesser(op.rows, begin + block_rows);
      for (int first = begin; first < end; first += kTileRows)
        tile(task % panels, first, lesser(end, first + kTileRows));
    };
    if (tiles < kManyTiles) share(arena, blocks * panels, work);
    else deal(arena, blocks * panels, 6, work);  // cores differ in pace when a machine is shared
  }
};

void linear(const LinearOp& op, Arena& arena) {
  auto run = [&](auto layer) {
    if (arena.base) layer.run(arena);
  };
  if (op.projection.choices[0]->matrix->fast) run(Linear<true>(op, arena));
  else run(Linear<false>(op, arena));
}

}  // namespace
}  // namespace lorgnette
