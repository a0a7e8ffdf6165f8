// The product of 4-bit weights and 8-bit rows. It has the methods of product_8bit.h.
//
// The weights are a checkpoint's own codes. Balancing or rotating them would round them again, so
// the rows are not transformed either, and have a scale for each chunk instead. The codes are
// widened to bytes in registers, and then take the same integer product as 8-bit weights.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

template <NumberFormat Format>
class FourBitProduct {
 public:
  FourBitProduct(const Matrix& shape, int num_rows, Context& context) {
    num_chunks_ = shape.four_bit.num_chunks;
    int64_t padded_rows = round_up(num_rows, kTileRows);
    codes_ = shared_scratch<int8_t>(context, padded_rows * num_chunks_ * kChunkSize);
    scalings_ = shared_scratch<Scaling>(context, padded_rows * num_chunks_);
    ordered_ = private_scratch<float>(context, num_chunks_ * kChunkSize);
  }

  INLINE void quantize_row(const Matrix& matrix, int r, const float* values) const {
    int width = matrix.inputs;
    if (const int32_t* order = matrix.four_bit.order) {
      width = num_chunks_ * kChunkSize;
      for (int place = 0; place < width; ++place) {
        ordered_[place] = order[place] < 0 ? 0 : values[order[place]];
      }
      values = ordered_;
    }
    int8_t* codes = row_codes(r);
    Scaling* scalings = row_scalings(r);
    for (int c = 0; c < num_chunks_; ++c) {
      int first = c * kChunkSize;
      scalings[c * kTileRows] =
          quantize_chunk(values + first, width - first, codes + c * kTileChunkBytes);
    }
  }

  template <int NumRows>
  NOINLINE void multiply(const Matrix& matrix, int panel, int first_row, PanelFloats* y) const {
    const FourBitLayout& layout = matrix.four_bit;
    const int8_t* weights = panel_codes(matrix, panel);
    const uint32_t* stored = layout.scales + int64_t(panel) * scales_per_row(matrix) * kPanelWidth;
    const int8_t* inputs = row_codes(first_row);
    const Scaling* input_scalings = row_scalings(first_row);
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      y[r][0] = Floats{};
      y[r][1] = Floats{};
    }
    for (int first = 0; first < num_chunks_; first += layout.chunks_per_scale) {
      PanelFloats scales;
      PanelBytes decoders;
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        prefetch_to_l2(stored + kScalePrefetchDistance);
        Uints bits = load<Uints>(stored);
        scales[v] = (Floats)(bits & ~kZeroPointMask);
        decoders[v] = decoder(layout, bits & kZeroPointMask);
        stored += kLanes;
      }
      int end = min(num_chunks_, first + layout.chunks_per_scale);
      for (int c = first; c < end; ++c) {
        PanelInts sums[NumRows];
        start_sums(sums, input_scalings);
        add_chunk(sums, weights, decoders, inputs);
        UNROLL
        for (int r = 0; r < NumRows; ++r) {
          UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            y[r][v] = fma(to_floats(sums[r][v]), scales[v] * input_scalings[r].scale, y[r][v]);
          }
        }
        weights += kPanelChunkBytes;
        inputs += kTileChunkBytes;
        input_scalings += kTileRows;
      }
    }
  }

  INLINE const int8_t* panel_codes(const Matrix& matrix, int panel) const {
    return matrix.codes + int64_t(panel) * num_chunks_ * kPanelChunkBytes;
  }

 private:
  using PanelBytes = Bytes[kPanelVectors];

  static constexpr bool kHasTable = Format == NumberFormat::table4;
  // A code less its zero point lies from -16 to 15, so the product for 7 bits will do, which is the
  // quicker one on AVX2. A table's values need all 8.
  using ByteDot = Dot<kHasTable ? NumberFormat::careful : NumberFormat::fast>;

  static constexpr int kChunkVectors = kChunkSize / kLanes;
  // The codes of one chunk of inputs, for all rows of a tile.
  static constexpr int kTileChunkBytes = kTileRows * kChunkSize;

  // Rounds the next chunk of a row, of which `count` values remain.
  static INLINE Scaling quantize_chunk(const float* x, int count, int8_t* codes) {
    Floats values[kChunkVectors];
    Floats magnitudes{};
    UNROLL
    for (int i = 0; i < kChunkVectors; ++i) {
      values[i] = load_partial(x + i * kLanes, count - i * kLanes);
      magnitudes = max_magnitude(magnitudes, values[i]);
    }
    float scale = max(kMinScale, reduce_max_magnitude(magnitudes) / kBroadcastLimit);
    Floats inverse_scale = splat(1 / scale);
    Uints code_sums{};
    UNROLL
    for (int i = 0; i < kChunkVectors; ++i) {
      code_sums += store_codes(codes + i * kLanes, values[i], inverse_scale);
    }
    int32_t initial_sum = reduce_sum(code_sums) * -ByteDot::kLaneOffset;
    return {scale, initial_sum};
  }

  // Returns what `decode` needs for a vector of outputs: the table, or what to add to each code.
  static INLINE Bytes decoder(const FourBitLayout& layout, Uints zero_points) {
    constexpr uint8_t kOffset = ByteDot::kLaneOffset;
    if constexpr (kHasTable) {
      return load<Bytes>(layout.table) + kOffset;
    } else {
      Uints in_two_bytes = zero_points | (zero_points << 8);
      Uints in_every_byte = in_two_bytes | (in_two_bytes << 16);
      return kOffset - (Bytes)in_every_byte;
    }
  }

  // Turns the low half of each byte into the 8-bit weight that `ByteDot` takes.
  static INLINE Ints decode(Uints packed, Bytes decoder) {
    Bytes codes = (Bytes)(packed & 0x0F0F0F0F);
    if constexpr (kHasTable) {
      return (Ints)look_up(decoder, codes);
    } else {
      return (Ints)(codes + decoder);
    }
  }

  // Adds to `sums` the products of one chunk, as `integer_tile` (tiles.h) does for a group.
  template <int NumRows>
  static INLINE void add_chunk(PanelInts (&sums)[NumRows], const int8_t* weights,
                               const PanelBytes& decoders, const int8_t* inputs) {
    NO_UNROLL
    for (int offset = 0; offset < kPanelChunkBytes; offset += kPanelStepBytes) {
      UNROLL
      for (int line = 0; line < kPanelStepBytes; line += kCacheLineBytes) {
        prefetch_to_l2(weights + offset + line + kPrefetchBytes);
      }
      UNROLL
      for (int shift = 0; shift < 8; shift += 4) {
        PanelInts lanes;
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          lanes[v] =
              decode(load<Uints>(weights + offset + v * sizeof(Uints)) >> shift, decoders[v]);
        }
        UNROLL
        for (int r = 0; r < NumRows; ++r) {
          Ints broadcast = splat_int(load<int32_t>(inputs + r * kChunkSize));
          UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            sums[r][v] = ByteDot::add(sums[r][v], lanes[v], broadcast);
          }
        }
        inputs += kCodesPerLane;
      }
    }
  }

  INLINE int8_t* row_codes(int r) const {
    int64_t tile = r / kTileRows;
    return codes_ + (tile * num_chunks_ * kTileRows + r % kTileRows) * kChunkSize;
  }

  INLINE Scaling* row_scalings(int r) const {
    int64_t tile = r / kTileRows;
    return scalings_ + tile * num_chunks_ * kTileRows + r % kTileRows;
  }

  int num_chunks_;  // in a row

  // All threads share these.
  int8_t* codes_;      // [tile][chunk][row][kChunkSize]
  Scaling* scalings_;  // [tile][chunk][row]

  float* ordered_;  // one row, in the order of the matrix. Each thread has its own.
};

}  // namespace
}  // namespace lorgnette
