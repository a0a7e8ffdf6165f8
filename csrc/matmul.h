// The linear layer, fused: norm, quantization, integer matmul, low-rank term, scale, bias,
// activation and residual.
//
// It has two phases, with a barrier between them. First the threads divide the rows, and normalize
// and quantize them into scratch memory. Then they divide the output into tiles of kTileRows rows
// by one panel of weights, and finish each tile while it is in registers or L1.
//
// A row's result depends on that row alone. Its scales are its own, integer sums are exact, and
// every float sum runs in one order.
#pragma once

#include "activation.h"
#include "low_rank.h"
#include "norm.h"
#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

// The weights stream in from memory, and are prefetched this far ahead.
constexpr int kPrefetchBytes = 4096;
// Their scales are prefetched four scales ahead, for each output of a panel.
constexpr int kScalePrefetchDistance = 4 * kPanelWidth;
// With no more tiles of rows than this, the speed of memory is the limit.
constexpr int kMaxMemoryBoundTiles = 2;
// A thread that has no row to quantize spends the time prefetching this much of its weights.
constexpr int kIdlePrefetchBytes = 16 * kPrefetchBytes;

// The codes of a block of rows take about this much, so that they stay in L2 while all panels
// stream past them once. Very wide rows exceed it, rather than read the weights again for only a
// few rows.
constexpr int kRowBlockBytes = 256 << 10;
constexpr int kMinTilesPerBlock = 4;

// Cores differ in pace when a machine is shared. So from this many tiles of rows, threads claim a
// few tasks at a time instead of taking equal shares.
constexpr int kMinDynamicTiles = 16;
constexpr int kQuantizeTasksPerClaim = 8;
constexpr int kPanelsPerClaim = 6;

// The codes of one group of inputs, for all rows of a tile.
constexpr int kTileGroupBytes = kTileRows * kGroupSize;

template <NumberFormat Format>
class Linear {
 public:
  Linear(const LinearOp& op, Context& context)
      : op_(op), shape_(*op.projection.choices[0]->matrix) {
    num_groups_ = ceil_div(shape_.inputs, kGroupSize);
    num_scales_ = scales_per_row(shape_);
    int64_t padded_rows = round_up(op.num_rows, kTileRows);
    int64_t padded_rank = round_up(op.max_rank, kLanes);
    int64_t padded_inputs = num_groups_ * kGroupSize;
    codes_ = shared_scratch<int8_t>(context, padded_rows * padded_inputs);
    scalings_ = shared_scratch<Scaling>(context, padded_rows * num_scales_);
    shrunk_ = {shared_scratch<float>(context, padded_rows * padded_rank), padded_rank};
    normed_ = {private_scratch<float>(context, kFloatTileRows * padded_inputs), padded_inputs};
    transformed_ = private_scratch<float>(context, padded_inputs);
  }

  void run(const Context& context) const {
    int num_tiles = ceil_div(op_.num_rows, kTileRows);
    if (num_tiles <= kMaxMemoryBoundTiles) {
      prefetch_first_weights(context);
    }
    quantize_all_rows(context, num_tiles);
    compute_all_tiles(context, num_tiles);
  }

 private:
  static constexpr bool kOneScalePerRow = Format == NumberFormat::fast;

  // Starts to read this thread's weights, so that memory does not idle while rows are quantized.
  void prefetch_first_weights(const Context& context) const {
    int first_panel = num_panels(shape_, kLanes) * context.thread / context.num_threads;
    const int8_t* weights = panel_codes(shape_, first_panel);
    // `parallel_for_static` gives a single task to the last thread.
    bool is_idle = op_.num_rows == 1 && context.thread < context.num_threads - 1;
    int bytes = is_idle ? kIdlePrefetchBytes : kPrefetchBytes;
    for (int offset = 0; offset < bytes; offset += kCacheLineBytes) {
      prefetch_to_l2(weights + offset);
    }
  }

  void quantize_all_rows(const Context& context, int num_tiles) const {
    // A task fills a float tile for the low-rank term, unless a thread would get under two tasks.
    int rows_per_task = min(kFloatTileRows, max(1, op_.num_rows / (2 * context.num_threads)));
    int num_tasks = ceil_div(op_.num_rows, rows_per_task);
    auto run_task = [&](int task) {
      int first_row = task * rows_per_task;
      quantize_rows(first_row, min(op_.num_rows, first_row + rows_per_task));
    };
    if (num_tiles < kMinDynamicTiles) {
      parallel_for_static(context, num_tasks, run_task);
    } else {
      parallel_for_dynamic(context, num_tasks, kQuantizeTasksPerClaim, run_task);
    }
  }

  // A task is one panel for one block of rows.
  void compute_all_tiles(const Context& context, int num_tiles) const {
    int panels = num_panels(shape_, kLanes);
    int tiles_that_fit = kRowBlockBytes / (num_groups_ * kTileGroupBytes);
    int num_blocks = ceil_div(num_tiles, max(kMinTilesPerBlock, tiles_that_fit));
    int rows_per_block = ceil_div(num_tiles, num_blocks) * kTileRows;
    auto run_task = [&](int task) {
      int panel = task % panels;
      int block_start = task / panels * rows_per_block;
      int block_end = min(op_.num_rows, block_start + rows_per_block);
      for (int first_row = block_start; first_row < block_end; first_row += kTileRows) {
        compute_tile(panel, first_row, min(block_end, first_row + kTileRows));
      }
    };
    if (num_tiles < kMinDynamicTiles) {
      parallel_for_static(context, num_blocks * panels, run_task);
    } else {
      parallel_for_dynamic(context, num_blocks * panels, kPanelsPerClaim, run_task);
    }
  }

  // Normalizes and quantizes up to kFloatTileRows rows, and projects them down to their ranks.
  void quantize_rows(int first_row, int end_row) const {
    Rows<const float> x = op_.norm.choices ? rows_from(normed_, 0) : rows_from(op_.x, first_row);
    for (int r = first_row; r < end_row; ++r) {
      if (op_.norm.choices) {
        normalize(weights_of_row(op_.norm, r), row(op_.x, r), row(normed_, r - first_row));
      }
      const float* values = row(x, r - first_row);
      const float* balance = projection(r).matrix->balance;
      int8_t* codes = row_codes(r);
      Scaling* scalings = row_scalings(r);
      for (int s = 0; s < num_scales_; ++s) {
        int first_input = s * kGroupSize;
        scalings[s * kTileRows] = quantize<Format, Side::broadcast>(
            values + first_input, balance + first_input, inputs_of_scale(shape_, s), transformed_,
            codes + s * kTileGroupBytes, kTileGroupBytes);
      }
    }
    for (int r = first_row; r < end_row;) {
      int num_rows = count_rows_sharing(&Projection::low_rank, r, end_row);
      if (const LowRank* term = projection(r).low_rank) {
        Rows<float> shrunk{row(shrunk_, r), shrunk_.stride};
        low_rank_down(*term, shape_.inputs, num_rows, rows_from(x, r - first_row), shrunk);
      }
      r += num_rows;
    }
  }

  // Computes and writes the outputs of one panel for up to kTileRows rows.
  void compute_tile(int panel, int first_row, int end_row) const {
    prefetch_for_write_rows(panel, first_row, end_row);
    PanelFloats y[kTileRows];
    for (int r = first_row; r < end_row;) {
      int num_rows = count_rows_sharing(&Projection::matrix, r, end_row);
      with_constant<kTileRows>(num_rows, [&](auto rows) {
        multiply<decltype(rows)::value>(*projection(r).matrix, panel, r, y + (r - first_row));
      });
      r += num_rows;
    }
    if (op_.max_rank > 0) {
      add_low_rank_terms(panel, first_row, end_row, y);
    }
    // Each activation has its own copy of the loop, which is then free of this choice.
    switch (op_.activation) {
      case Activation::none:
        write_rows<Activation::none>(panel, first_row, end_row, y);
        break;
      case Activation::silu:
        write_rows<Activation::silu>(panel, first_row, end_row, y);
        break;
      case Activation::gelu:
        write_rows<Activation::gelu>(panel, first_row, end_row, y);
        break;
      case Activation::gelu_tanh:
        write_rows<Activation::gelu_tanh>(panel, first_row, end_row, y);
        break;
      case Activation::soft_cap:
        write_rows<Activation::soft_cap>(panel, first_row, end_row, y);
        break;
    }
  }

  // A panel's columns of successive rows lie far apart, where no hardware prefetcher follows. They
  // are fetched here, and arrive while the tile is multiplied.
  INLINE void prefetch_for_write_rows(int panel, int first_row, int end_row) const {
    int first_column = first_output(shape_, panel, 0, kLanes);
    for (int r = first_row; r < end_row; ++r) {
      for (int offset = 0; offset < kPanelWidth; offset += kCacheLineFloats) {
        prefetch_for_writing(row(op_.out, r) + first_column + offset);
        if (op_.residual.data) {
          prefetch_to_l1(row(op_.residual, r) + first_column + offset);
        }
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      int output = first_output(shape_, panel, v, kLanes);
      prefetch_to_l1(projection(first_row).scale + output);
      prefetch_to_l1(projection(first_row).bias + output);
    }
  }

  // Sets `y` to the product of one panel with NumRows rows of one tile. Products are summed as
  // integers for as long as they share their scales, and only then converted to floats.
  template <int NumRows>
  NOINLINE void multiply(const Matrix& matrix, int panel, int first_row, PanelFloats* y) const {
    const int8_t* weights = panel_codes(matrix, panel);
    const int8_t* inputs = row_codes(first_row);
    const Scaling* input_scalings = row_scalings(first_row);
    const BFloat16* weight_scales = matrix.scales + int64_t(panel) * num_scales_ * kPanelWidth;
    if constexpr (!kOneScalePerRow) {
      UNROLL
      for (int r = 0; r < NumRows; ++r) {
        y[r][0] = Floats{};
        y[r][1] = Floats{};
      }
    }
    for (int s = 0; s < num_scales_; ++s) {
      prefetch_to_l2(weight_scales + kScalePrefetchDistance);
      PanelInts sums[NumRows];
      start_sums(sums, input_scalings);
      int groups_left = kOneScalePerRow ? num_groups_ : 1;
      do {
        integer_tile<Format, kGroupSize, kCodesPerLane, kPrefetchBytes>(sums, weights, inputs);
        weights += kPanelGroupBytes;
        inputs += kTileGroupBytes;
        --groups_left;
      } while (groups_left != 0);

      // Each 32-bit lane holds the bfloat16 scales of both vectors, so one load gives them all.
      Uints scale_pairs = load<Uints>(weight_scales);
      PanelFloats scales = {(Floats)(scale_pairs << 16), (Floats)(scale_pairs & kBFloat16Mask)};
      UNROLL
      for (int r = 0; r < NumRows; ++r) {
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          Floats product = to_floats(sums[r][v]);
          Floats scale = scales[v] * input_scalings[r].scale;
          if constexpr (kOneScalePerRow) {
            y[r][v] = product * scale;
          } else {
            y[r][v] = fma(product, scale, y[r][v]);
          }
        }
      }
      input_scalings += kTileRows;
      weight_scales += kPanelWidth;
    }
  }

  INLINE void add_low_rank_terms(int panel, int first_row, int end_row, PanelFloats* y) const {
    for (int r = first_row; r < end_row;) {
      int num_rows = count_rows_sharing(&Projection::low_rank, r, end_row);
      if (const LowRank* term = projection(r).low_rank) {
        low_rank_up(*term, panel, num_rows, rows_from(shrunk_, r), y + (r - first_row));
      }
      r += num_rows;
    }
  }

  // Applies the scale, the bias, the activation and the residual to a tile, and stores it.
  template <Activation Kind>
  INLINE void write_rows(int panel, int first_row, int end_row, const PanelFloats* y) const {
    int left = first_output(shape_, panel, 0, kLanes);
    int right = first_output(shape_, panel, 1, kLanes);
    int width = result_width(shape_);
    for (int r = first_row; r < end_row; ++r) {
      const Projection& weights = projection(r);
      const PanelFloats& products = y[r - first_row];
      Floats left_result = activate(scale_and_bias(weights, left, products[0]), Kind, op_.cap);
      if (shape_.gated) {
        Floats values = scale_and_bias(weights, right, products[1]);
        write_vector(r, left, width, left_result * values);
        continue;
      }
      write_vector(r, left, width, left_result);
      if (right < width) {
        Floats right_result = activate(scale_and_bias(weights, right, products[1]), Kind, op_.cap);
        write_vector(r, right, width, right_result);
      }
    }
  }

  static INLINE Floats scale_and_bias(const Projection& weights, int output, Floats product) {
    return fma(product, load(weights.scale + output), load(weights.bias + output));
  }

  INLINE void write_vector(int r, int column, int width, Floats result) const {
    if (op_.residual.data) {
      result += load_partial(row(op_.residual, r) + column, width - column);
    }
    store_partial(row(op_.out, r) + column, result, width - column);
  }

  INLINE const Projection& projection(int r) const {
    return weights_of_row(op_.projection, r);
  }

  // Returns how many consecutive rows, from `first_row` on, have the same `field` of their
  // projections. Such rows can share each load of those weights.
  template <class Field>
  INLINE int count_rows_sharing(Field field, int first_row, int end_row) const {
    if (!op_.projection.slots) {
      return end_row - first_row;
    }
    int r = first_row + 1;
    while (r < end_row && projection(r).*field == projection(first_row).*field) {
      ++r;
    }
    return r - first_row;
  }

  INLINE const int8_t* panel_codes(const Matrix& matrix, int panel) const {
    return matrix.codes + int64_t(panel) * num_groups_ * kPanelGroupBytes;
  }

  INLINE int8_t* row_codes(int r) const {
    int64_t tile = r / kTileRows;
    return codes_ + (tile * num_groups_ * kTileRows + r % kTileRows) * kGroupSize;
  }

  INLINE Scaling* row_scalings(int r) const {
    int64_t tile = r / kTileRows;
    return scalings_ + tile * num_scales_ * kTileRows + r % kTileRows;
  }

  const LinearOp& op_;
  const Matrix& shape_;  // the first slot's matrix, whose shape and format all the others have
  int num_groups_;
  int num_scales_;  // in a row

  // All threads share these. The layout of the codes lets a tile read its rows at constant offsets.
  int8_t* codes_;       // [tile][group][row][kGroupSize]
  Scaling* scalings_;   // [tile][scale of the row][row]
  Rows<float> shrunk_;  // down * x, for each row that has a low-rank term

  // Each thread has its own of these.
  Rows<float> normed_;  // the rows of one task, after their norm
  float* transformed_;  // one row, after the Hadamard transform
};

void linear(const LinearOp& op, Context& context) {
  with_format(op.projection.choices[0]->matrix->format, [&](auto format) {
    Linear<decltype(format)::value> kernel(op, context);
    if (!is_dry_run(context)) {
      kernel.run(context);
    }
  });
}

}  // namespace
}  // namespace lorgnette
