// The product of 4-bit weights and 8-bit rows. It has the methods of product_8bit.h.
//
// The weights are a checkpoint's own codes. Balancing or rotating them would round them again, so
// the rows are not transformed either, and have a scale for each chunk instead. The codes are
// widened to bytes in registers, and then take the same integer product as 8-bit weights.
//
// Nothing spreads a row's outliers, so a few chunks have a large scale and cause most of its error.
// What their rounding leaves over is rounded again, and multiplied as a second term. On SmolVLM
// that is one chunk in 14, and it removes two thirds of the error.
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
    main_ = allocate_term(context, padded_rows * num_chunks_);
    remainder_ = allocate_term(context, padded_rows * num_chunks_);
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
    Term main = first_chunk(main_, r);
    float squared_scales = 0;
    for (int c = 0; c < num_chunks_; ++c) {
      int first = c * kChunkSize;
      quantize_chunk(values + first, width - first, main);
      squared_scales += main.scalings->scale * main.scalings->scale;
      advance(main);
    }
    quantize_remainders(r, values, width, kOutlierShare * squared_scales / num_chunks_);
  }

  template <int NumRows>
  NOINLINE void multiply(const Matrix& matrix, int panel, int first_row, PanelFloats* y) const {
    const FourBitLayout& layout = matrix.four_bit;
    const int8_t* weights = panel_codes(matrix, panel);
    const uint32_t* stored = layout.scales + int64_t(panel) * scales_per_row(matrix) * kPanelWidth;
    Term main = first_chunk(main_, first_row);
    Term remainder = first_chunk(remainder_, first_row);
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
        add_term<NumRows>(y, weights, decoders, scales, main);
        // A row without a remainder has a scale of 0 there, so its neighbours do not change it.
        if (any_has_scale<NumRows>(remainder)) {
          add_term<NumRows>(y, weights, decoders, scales, remainder);
        }
        weights += kPanelChunkBytes;
        advance(main);
        advance(remainder);
      }
    }
  }

  INLINE const int8_t* panel_codes(const Matrix& matrix, int panel) const {
    return matrix.codes + int64_t(panel) * num_chunks_ * kPanelChunkBytes;
  }

 private:
  using PanelBytes = Bytes[kPanelVectors];

  // Quantized rows, or a place in them. All threads share them.
  struct Term {
    int8_t* codes;      // [tile][chunk][row][kChunkSize]
    Scaling* scalings;  // [tile][chunk][row]
  };

  // A chunk gets a second term if its squared error is this many times the mean of its row's.
  static constexpr float kOutlierShare = 3;

  static constexpr bool kHasTable = Format == NumberFormat::table4;
  // A code less its zero point lies from -16 to 15, so the product for 7 bits will do, which is the
  // quicker one on AVX2. A table's values need all 8.
  using ByteDot = Dot<kHasTable ? NumberFormat::careful : NumberFormat::fast>;

  static constexpr int kChunkVectors = kChunkSize / kLanes;

  static Term allocate_term(Context& context, int64_t num_chunks) {
    int8_t* codes = shared_scratch<int8_t>(context, num_chunks * kChunkSize);
    return {codes, shared_scratch<Scaling>(context, num_chunks)};
  }

  INLINE Term first_chunk(Term term, int r) const {
    int64_t tile = r / kTileRows;
    int64_t index = tile * num_chunks_ * kTileRows + r % kTileRows;
    return {term.codes + index * kChunkSize, term.scalings + index};
  }

  // Moves on to the same row's next chunk.
  static INLINE void advance(Term& term) {
    term.codes += kTileRows * kChunkSize;
    term.scalings += kTileRows;
  }

  // Gives a second term to each chunk of row `r` whose squared scale is above the threshold.
  INLINE void quantize_remainders(int r, const float* values, int width, float threshold) const {
    Term main = first_chunk(main_, r);
    Term remainder = first_chunk(remainder_, r);
    for (int first = 0; first < num_chunks_ * kChunkSize; first += kChunkSize) {
      float scale = main.scalings->scale;
      if (scale * scale > threshold) {
        float left_over[kChunkSize];
        int count = min(kChunkSize, width - first);
        for (int i = 0; i < count; ++i) {
          left_over[i] = values[first + i] - main.codes[i] * scale;
        }
        quantize_chunk(left_over, count, remainder);
      } else {
        *remainder.scalings = {};
      }
      advance(main);
      advance(remainder);
    }
  }

  // Rounds the next chunk of a row, of which `count` values remain.
  static INLINE void quantize_chunk(const float* x, int count, Term chunk) {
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
      code_sums += store_codes(chunk.codes + i * kLanes, values[i], inverse_scale);
    }
    int32_t initial_sum = reduce_sum(code_sums) * -ByteDot::kLaneOffset;
    *chunk.scalings = {scale, initial_sum};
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

  template <int NumRows>
  static INLINE bool any_has_scale(Term chunk) {
    uint32_t bits = 0;
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      bits |= load<uint32_t>(&chunk.scalings[r].scale);
    }
    return bits != 0;
  }

  // Adds to `y` the product of one chunk of weights and one term of NumRows rows.
  template <int NumRows>
  static INLINE void add_term(PanelFloats* y, const int8_t* weights, const PanelBytes& decoders,
                              const PanelFloats& scales, Term chunk) {
    PanelInts sums[NumRows];
    start_sums(sums, chunk.scalings);
    add_chunk(sums, weights, decoders, chunk.codes);
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        y[r][v] = fma(to_floats(sums[r][v]), scales[v] * chunk.scalings[r].scale, y[r][v]);
      }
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

  int num_chunks_;  // in a row
  Term main_;
  Term remainder_;  // A chunk that has none has a scale of 0, and its codes may be anything.
  float* ordered_;  // one row, in the order of the matrix. Each thread has its own.
};

}  // namespace
}  // namespace lorgnette
