// The product of 4-bit weights and 8-bit rows. It has the methods of product_8bit.h.
//
// The weights are a checkpoint's own codes. Balancing or rotating them would round them again, so
// the rows are not transformed either, and have a scale for each chunk instead. The codes are
// widened to bytes in registers, and their zero point is taken off each chunk's sum.
//
// Nothing spreads a row's outliers, so a few chunks have a large scale and cause most of its error.
// What their rounding leaves over is rounded again, and multiplied too. On SmolVLM one chunk in 14
// has such a remainder, which removes two thirds of the error.
#pragma once

#include "quantize.h"
#include "threads.h"

namespace lorgnette {
namespace {

// Consecutive inputs of one row, rounded with one scale.
struct Chunk {
  int8_t codes[kChunkSize];
  float scale;
  float negated_sum;  // of the codes
};

// What the rounding of a chunk has left over.
struct Remainder {
  Chunk chunk;
  int index;  // of the chunk in its row
};

// A chunk gets a remainder if its squared scale is above this many times the mean of its row's.
constexpr float kOutlierShare = 3;

// Rounds a vector to codes and stores them in their own order. Returns them too, as unsigned
// values, so that a sum of the garbage that a NaN gives may wrap around.
INLINE Uints store_codes(int8_t* codes, Floats values, Floats inverse_scale) {
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  Uints rounded = round_with_bias(values, inverse_scale) - kRoundingBiasBits;
  store(codes, __builtin_convertvector(rounded, Codes));
  return rounded;
}

// Rounds the next chunk of a row, of which `count` values remain.
INLINE void quantize_chunk(const float* x, int count, Chunk& chunk) {
  constexpr int kChunkVectors = kChunkSize / kLanes;
  Floats values[kChunkVectors];
  Floats magnitudes{};
  UNROLL
  for (int i = 0; i < kChunkVectors; ++i) {
    values[i] = load_partial(x + i * kLanes, count - i * kLanes);
    magnitudes = max_magnitude(magnitudes, values[i]);
  }
  chunk.scale = max(kMinScale, reduce_max_magnitude(magnitudes) / kLargestCode);
  Floats inverse_scale = splat(1 / chunk.scale);
  Uints code_sums{};
  UNROLL
  for (int i = 0; i < kChunkVectors; ++i) {
    code_sums += store_codes(chunk.codes + i * kLanes, values[i], inverse_scale);
  }
  chunk.negated_sum = int32_t(-reduce_sum(code_sums));
}

// Rounds what `chunk` lacks of the `count` values that it was made of.
INLINE void quantize_remainder(const float* x, int count, const Chunk& chunk, Chunk& remainder) {
  float left_over[kChunkSize];
  count = min(count, kChunkSize);
  for (int i = 0; i < count; ++i) {
    left_over[i] = x[i] - chunk.codes[i] * chunk.scale;
  }
  quantize_chunk(left_over, count, remainder);
}

template <NumberFormat Format>
class FourBitProduct {
  static constexpr bool kHasTable = Format == NumberFormat::table4;
  using ByteDot = Dot<Format>;

 public:
  static constexpr int kTileRows = ByteDot::kTileRows;
  static constexpr int kCodeBytes = 1;  // of one input

  FourBitProduct(const Matrix& shape, int num_rows, Context& context) {
    num_chunks_ = shape.four_bit.num_chunks;
    chunks_ = shared_scratch<Chunk>(context, round_up(num_rows, kTileRows) * num_chunks_);
    remainders_ = {shared_scratch<Remainder>(context, int64_t(num_rows) * num_chunks_),
                   num_chunks_};
    num_remainders_ = shared_scratch<int>(context, num_rows);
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

    Chunk* chunks = row_chunks(r);
    float squared_scales = 0;
    for (int c = 0; c < num_chunks_; ++c) {
      Chunk& chunk = chunks[c * kTileRows];
      quantize_chunk(values + c * kChunkSize, width - c * kChunkSize, chunk);
      squared_scales += chunk.scale * chunk.scale;
    }

    float threshold = kOutlierShare * squared_scales / num_chunks_;
    int count = 0;
    for (int c = 0; c < num_chunks_; ++c) {
      const Chunk& chunk = chunks[c * kTileRows];
      if (chunk.scale * chunk.scale > threshold) {
        Remainder& remainder = row(remainders_, r)[count++];
        remainder.index = c;
        quantize_remainder(values + c * kChunkSize, width - c * kChunkSize, chunk, remainder.chunk);
      }
    }
    num_remainders_[r] = count;
  }

  template <int NumRows>
  INLINE void multiply(const Matrix& matrix, int panel, int first_row, PanelFloats* y) const {
    multiply_chunks<NumRows>(matrix, panel, first_row, y);
    for (int r = 0; r < NumRows; ++r) {
      if (num_remainders_[first_row + r] > 0) {
        add_remainders(matrix, panel, first_row + r, y + r);
      }
    }
  }

  INLINE const int8_t* panel_codes(const Matrix& matrix, int panel) const {
    return matrix.codes + int64_t(panel) * num_chunks_ * kPanelChunkBytes;
  }

 private:
  // What turns a panel's codes into weights, for the chunks that share one of its scales.
  struct Decoding {
    PanelFloats scales;
    PanelFloats zero_points;
    Bytes table;
  };

  // The offset that `ByteDot` wants on a table's values acts as their zero point.
  static INLINE Decoding load_decoding(const FourBitLayout& layout, const uint32_t* stored) {
    Decoding decoding;
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      Uints bits = load<Uints>(stored + v * kLanes);
      decoding.scales[v] = (Floats)(bits & ~kZeroPointMask);
      if constexpr (kHasTable) {
        decoding.zero_points[v] = splat(ByteDot::kLaneOffset);
        decoding.table = load<Bytes>(layout.table) + uint8_t(ByteDot::kLaneOffset);
      } else {
        decoding.zero_points[v] = to_floats((Ints)(bits & kZeroPointMask));
      }
    }
    return decoding;
  }

  template <int NumRows>
  NOINLINE void multiply_chunks(const Matrix& matrix, int panel, int first_row,
                                PanelFloats* y) const {
    int chunks_per_scale = matrix.four_bit.chunks_per_scale;
    const int8_t* weights = panel_codes(matrix, panel);
    const uint32_t* scales = panel_scales(matrix, panel);
    const Chunk* chunks = row_chunks(first_row);
    // Unlike `y`, these can stay in registers, since no pointer to bytes may alias them.
    PanelFloats totals[NumRows] = {};
    for (int chunks_left = num_chunks_; chunks_left > 0; chunks_left -= chunks_per_scale) {
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        prefetch_to_l2(scales + kScalePrefetchDistance + v * kLanes);
      }
      Decoding decoding = load_decoding(matrix.four_bit, scales);
      for (int c = min(chunks_left, chunks_per_scale); c > 0; --c) {
        UNROLL
        for (int offset = 0; offset < kPanelChunkBytes; offset += kCacheLineBytes) {
          prefetch_to_l2(weights + offset + kPrefetchBytes);
        }
        add_chunk<NumRows>(totals, weights, decoding, chunks);
        weights += kPanelChunkBytes;
        chunks += kTileRows;
      }
      scales += kPanelWidth;
    }
    memcpy(y, totals, sizeof totals);
  }

  NOINLINE void add_remainders(const Matrix& matrix, int panel, int r, PanelFloats* y) const {
    const int8_t* weights = panel_codes(matrix, panel);
    const uint32_t* scales = panel_scales(matrix, panel);
    for (int i = 0; i < num_remainders_[r]; ++i) {
      const Remainder& remainder = row(remainders_, r)[i];
      int scale_index = remainder.index / matrix.four_bit.chunks_per_scale;
      Decoding decoding = load_decoding(matrix.four_bit, scales + scale_index * kPanelWidth);
      add_chunk<1>(y, weights + remainder.index * kPanelChunkBytes, decoding, &remainder.chunk);
    }
  }

  // Adds to `y` the product of a panel's chunk of weights with a chunk of each of NumRows rows.
  template <int NumRows>
  static INLINE void add_chunk(PanelFloats* y, const int8_t* weights, const Decoding& decoding,
                               const Chunk* chunks) {
    PanelInts sums[NumRows] = {};
    // With many rows, an unrolled loop would have the compiler spill the sums.
    constexpr int kStepPairs = kPanelChunkBytes / kPanelStepBytes;
    if constexpr (NumRows <= 2) {
      UNROLL
      for (int pair = 0; pair < kStepPairs; ++pair) {
        add_step_pair(sums, weights, decoding, chunks, pair);
      }
    } else {
      NO_UNROLL
      for (int pair = 0; pair < kStepPairs; ++pair) {
        add_step_pair(sums, weights, decoding, chunks, pair);
      }
    }
    UNROLL
    for (int r = 0; r < NumRows; ++r) {
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        // All three are integers below 2^24, so this rounds nothing.
        Floats product = fma(decoding.zero_points[v], splat(chunks[r].negated_sum),
                             to_floats(ByteDot::total(sums[r][v])));
        y[r][v] = fma(product, decoding.scales[v] * chunks[r].scale, y[r][v]);
      }
    }
  }

  // Adds the products of the two steps whose codes share their bytes.
  template <int NumRows>
  static INLINE void add_step_pair(PanelInts (&sums)[NumRows], const int8_t* weights,
                                   const Decoding& decoding, const Chunk* chunks, int pair) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      PanelInts lanes;
      UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Uints packed = load<Uints>(weights + pair * kPanelStepBytes + v * sizeof(Uints));
        lanes[v] = (Ints)((packed >> (4 * half)) & 0x0F0F0F0F);
        if constexpr (kHasTable) {
          lanes[v] = (Ints)look_up(decoding.table, (Bytes)lanes[v]);
        }
      }
      int first_input = (2 * pair + half) * kCodesPerLane;
      UNROLL
      for (int r = 0; r < NumRows; ++r) {
        Ints broadcast = load_codes(chunks[r].codes + first_input);
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = ByteDot::add(sums[r][v], lanes[v], broadcast);
        }
      }
    }
  }

  static INLINE const uint32_t* panel_scales(const Matrix& matrix, int panel) {
    return matrix.four_bit.scales + int64_t(panel) * scales_per_row(matrix) * kPanelWidth;
  }

  // Returns a row's first chunk. Each further one lies kTileRows on.
  INLINE Chunk* row_chunks(int r) const {
    int64_t tile = r / kTileRows;
    return chunks_ + tile * num_chunks_ * kTileRows + r % kTileRows;
  }

  int num_chunks_;  // in a row

  // All threads share these.
  Chunk* chunks_;  // [tile][chunk][row]
  Rows<Remainder> remainders_;
  int* num_remainders_;  // of each row

  float* ordered_;  // one row, in the order of the matrix. Each thread has its own.
};

}  // namespace
}  // namespace lorgnette
