// A packed matrix as Python holds it: the `Matrix` of kernels.h, with the memory that it points to.
#pragma once

#include <algorithm>
#include <optional>

#include "arrays.h"
#include "buffer.h"
#include "runtime.h"

namespace lorgnette {

// Copies `count` values into the buffer. A group of zeros follows them, so that kernels can load
// whole vectors past their end.
inline const float* padded_copy(Buffer& buffer, const Array1<float>& values, size_t count) {
  require(values.shape(0) == count, "a scale or bias must have one value for each output");
  float* copy = buffer.allocate<float>(count + kGroupSize);
  std::copy_n(values.data(), count, copy);
  return copy;
}

class OwnedMatrix : public Matrix {
 public:
  const Level& level;  // The layout of the codes depends on the level that packed them.

  // Allocates 8-bit weights with an input for each of `balance_factors`, for `fill` to write.
  OwnedMatrix(const Level& level, int num_outputs, Array1<float> balance_factors, bool is_gated,
              bool is_fast)
      : OwnedMatrix(level, num_outputs, int(balance_factors.shape(0)), is_gated) {
    format = is_fast ? NumberFormat::fast : NumberFormat::careful;
    has_one_scale = is_fast && level.fast_format_has_one_scale;
    codes = code_buffer_.allocate_in_slab<int8_t>(padded_outputs() * round_up(inputs, kGroupSize));
    scales = scale_buffer_.allocate_in_slab<BFloat16>(padded_outputs() * scales_per_row(*this));
    balance = padded_copy(balance_buffer_, balance_factors, inputs);
  }

  // Allocates 4-bit weights, for `fill_four_bit` to write. `FourBitLayout` explains the arguments.
  OwnedMatrix(const Level& level, int num_outputs, int num_inputs, bool is_gated,
              int chunks_per_scale, std::optional<Array1<int32_t>> order,
              std::optional<Array1<int8_t>> table)
      : OwnedMatrix(level, num_outputs, num_inputs, is_gated) {
    require(chunks_per_scale > 0, "a scale must cover at least one chunk");
    format = table ? NumberFormat::table4 : NumberFormat::int4;
    four_bit.chunks_per_scale = chunks_per_scale;
    four_bit.num_chunks = ceil_div(inputs, kChunkSize);
    if (order) {
      set_order(*order);
    }
    if (table) {
      set_table(*table);
    }
    int64_t row_bytes = four_bit.num_chunks * kChunkSize / 2;
    codes = code_buffer_.allocate_in_slab<int8_t>(padded_outputs() * row_bytes);
    four_bit.scales =
        scale_buffer_.allocate_in_slab<uint32_t>(padded_outputs() * scales_per_row(*this));
  }

  // Quantizes `weights` as the outputs from `first_row` on. T is float or BFloat16.
  template <class T>
  void fill(int first_row, Array2<const T> weights) {
    require(!has_four_bits(*this), "a 4-bit matrix is filled with codes");
    int num_rows = weights.shape(0);
    require_rows(first_row, num_rows);
    Rows<const T> rows = checked_rows(weights, num_rows, inputs, "weights");
    run_now([&](Context& context) {
      if constexpr (std::is_same_v<T, float>) {
        level.pack(*this, first_row, num_rows, rows, context);
      } else {
        level.pack_bfloat16(*this, first_row, num_rows, rows, context);
      }
    });
  }

  void fill_four_bit(int first_row, Array2<const uint8_t> row_codes, Input row_scales,
                     Array2<const uint8_t> row_zeros) {
    require(has_four_bits(*this), "an 8-bit matrix is filled with floats");
    int num_rows = row_codes.shape(0);
    require_rows(first_row, num_rows);
    FourBitRows rows = {
        checked_rows(row_codes, num_rows, inputs, "codes"),
        checked_rows(row_scales, num_rows, scales_per_row(*this), "scales"),
        checked_rows(row_zeros, num_rows, scales_per_row(*this), "zeros"),
    };
    run_now(
        [&](Context& context) { level.pack_four_bit(*this, first_row, num_rows, rows, context); });
  }

  // Writes to `out` the weights of these outputs, as they were rounded.
  void read_rows(Array1<int64_t> wanted, Output out) const {
    require(format == NumberFormat::careful, "only the careful format can be read back");
    int count = wanted.shape(0);
    for (int r = 0; r < count; ++r) {
      require_rows(wanted.data()[r], 1);
    }
    Rows<float> rows = checked_rows(out, count, inputs, "out");
    run_now([&](Context& context) { level.unpack(*this, wanted.data(), count, rows, context); });
  }

 private:
  OwnedMatrix(const Level& level, int num_outputs, int num_inputs, bool is_gated)
      : Matrix{}, level(level) {
    outputs = num_outputs;
    inputs = num_inputs;
    gated = is_gated;
    bool gates_have_values = !gated || outputs % 2 == 0;
    require(outputs > 0 && inputs > 0 && gates_have_values,
            "a matrix needs a size, and a value for each gate");
  }

  int64_t padded_outputs() const {
    return int64_t(num_panels(*this, level.lanes)) * kPanelVectors * level.lanes;
  }

  void require_rows(int64_t first_row, int num_rows) const {
    require(first_row >= 0 && first_row <= outputs - num_rows, "these rows lie outside the matrix");
  }

  void set_order(const Array1<int32_t>& order) {
    int num_places = order.shape(0);
    require(num_places > 0 && num_places % kChunkSize == 0, "an order must fill whole chunks");
    int32_t* copy = order_buffer_.allocate<int32_t>(num_places);
    for (int place = 0; place < num_places; ++place) {
      copy[place] = order.data()[place];
      require(copy[place] < inputs, "an order names an input that the matrix lacks");
    }
    four_bit.order = copy;
    four_bit.num_chunks = num_places / kChunkSize;
  }

  void set_table(const Array1<int8_t>& table) {
    require(table.shape(0) == kFourBitCodes, "a table must have a value for each code");
    for (size_t i = 0; i < sizeof four_bit.table; ++i) {
      four_bit.table[i] = table.data()[i % kFourBitCodes];
    }
  }

  template <class Kernel>
  static void run_now(Kernel kernel) {
    Call call;
    call.kernel = [&](Context& context, int /* max_rows */) { kernel(context); };
    run({&call});
  }

  Buffer code_buffer_;
  Buffer scale_buffer_;
  Buffer balance_buffer_;
  Buffer order_buffer_;
};

}  // namespace lorgnette
