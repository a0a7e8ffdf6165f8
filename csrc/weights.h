// The objects that Python holds: projections, norms and KV caches, beside matrix.h's matrices.
//
// The kernels see only the plain structs of kernels.h, which point to memory that they do not own.
// Each `Owned` struct here extends one of those with the buffers that it points to, and fills them
// from numpy arrays.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "arrays.h"
#include "buffer.h"
#include "matrix.h"

namespace lorgnette {

struct OwnedLowRank : LowRank {
  Buffer down_buffer;
  Buffer up_buffer;
  std::vector<RankRange> range_list;

  OwnedLowRank(const OwnedMatrix& matrix, const Input& down_array, const Input& up_array) {
    rank = down_array.shape(0);
    Rows<const float> down_rows = checked_rows(down_array, rank, matrix.inputs, "down");
    Rows<const float> up_rows = checked_rows(up_array, matrix.outputs, rank, "up");
    pack_down(matrix, down_rows);
    pack_up(matrix, up_rows);
  }

 private:
  void pack_down(const OwnedMatrix& matrix, Rows<const float> weights) {
    int lanes = matrix.level.lanes;
    std::vector<float> packed(round_up(rank, lanes) * matrix.inputs);
    for (int64_t r = 0; r < rank; ++r) {
      int64_t vector = r / lanes;
      int64_t lane = r % lanes;
      for (int input = 0; input < matrix.inputs; ++input) {
        float weight = weights.data[r * weights.stride + input];
        packed[(vector * matrix.inputs + input) * lanes + lane] = weight;
      }
    }
    down_scale = normalize(packed);
    down = copy_as_halves(matrix.level, packed, down_buffer);
  }

  void pack_up(const OwnedMatrix& matrix, Rows<const float> weights) {
    std::vector<float> packed;
    for (int panel = 0; panel < num_panels(matrix, matrix.level.lanes); ++panel) {
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        range_list.push_back(append_up_vector(matrix, weights, panel, vector, packed));
      }
    }
    ranges = range_list.data();
    up_scale = normalize(packed);
    up = copy_as_halves(matrix.level, packed, up_buffer);
  }

  // Appends to `packed` the weights of one vector of outputs, for the range of ranks in which any
  // of them is not zero. Returns that range.
  RankRange append_up_vector(const OwnedMatrix& matrix, Rows<const float> weights, int panel,
                             int vector, std::vector<float>& packed) const {
    int lanes = matrix.level.lanes;
    int first = first_output(matrix, panel, vector, lanes);
    bool holds_gates = matrix.gated && vector == 0;
    int end_output = holds_gates ? matrix.outputs / 2 : matrix.outputs;
    auto weight_at = [&](int r, int lane) {
      int output = first + lane;
      return output < end_output ? weights.data[output * weights.stride + r] : 0.f;
    };

    int first_rank = rank;
    int end_rank = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      for (int r = 0; r < rank; ++r) {
        if (weight_at(r, lane) != 0) {
          first_rank = std::min(first_rank, r);
          end_rank = std::max(end_rank, r + 1);
        }
      }
    }

    int64_t offset = packed.size();
    for (int r = first_rank; r < end_rank; ++r) {
      for (int lane = 0; lane < lanes; ++lane) {
        packed.push_back(weight_at(r, lane));
      }
    }
    return {first_rank, std::max(0, end_rank - first_rank), offset};
  }

  // Divides the values by a scale that suits them to 16 bits, and returns that scale.
  static float normalize(std::vector<float>& values) {
    // This is well below the largest half, 65504, and leaves 24 powers of two above the subnormals.
    constexpr float kLargestStored = 1024;
    float largest = 1e-12f;  // A factor of zeros must not get a scale of zero.
    for (float value : values) {
      largest = std::max(largest, std::abs(value));
    }
    float scale = largest / kLargestStored;
    for (float& value : values) {
      value /= scale;
    }
    return scale;
  }

  static Half* copy_as_halves(const Level& level, const std::vector<float>& values,
                              Buffer& buffer) {
    Half* halves = buffer.allocate<Half>(values.size());
    level.convert_to_halves(values.data(), halves, values.size());
    return halves;
  }
};

struct OwnedProjection : Projection {
  std::shared_ptr<OwnedMatrix> owned_matrix;  // The base model and its adapters share a matrix.
  std::unique_ptr<OwnedLowRank> owned_low_rank;
  Buffer scale_buffer;
  Buffer bias_buffer;

  OwnedProjection(std::shared_ptr<OwnedMatrix> shared_matrix, OptionalInput down, OptionalInput up,
                  OptionalVector scales, OptionalVector biases)
      : owned_matrix(shared_matrix) {
    require(down.has_value() == up.has_value(), "a low-rank term needs both factors");
    if (down) {
      owned_low_rank = std::make_unique<OwnedLowRank>(*owned_matrix, *down, *up);
    }
    matrix = owned_matrix.get();
    low_rank = owned_low_rank.get();
    scale = scales ? padded_copy(scale_buffer, *scales, matrix->outputs) : nullptr;
    bias = biases ? padded_copy(bias_buffer, *biases, matrix->outputs) : nullptr;
  }
};

struct OwnedNorm : Norm {
  Buffer weight_buffer;
  Buffer bias_buffer;

  OwnedNorm(Array1<float> weights, OptionalVector biases, float epsilon, bool is_centred) {
    width = weights.shape(0);
    centred = is_centred;
    eps = epsilon;
    weight = padded_copy(weight_buffer, weights, width);
    bias = biases ? padded_copy(bias_buffer, *biases, width)
                  : bias_buffer.allocate<float>(width + kGroupSize);  // zeros
  }
};

// One layer's keys and values, in the layout that kv_cache.h gives.
struct KVCache {
  int num_blocks;
  int num_kv_heads;
  int head_dim;
  Buffer buffer;
  CodePair* data;

  KVCache(int num_blocks, int num_kv_heads, int head_dim)
      : num_blocks(num_blocks), num_kv_heads(num_kv_heads), head_dim(head_dim) {
    require(num_blocks > 0 && num_kv_heads > 0 && head_dim > 0, "a cache needs a size");
    data =
        buffer.allocate<CodePair>(int64_t(num_blocks) * num_kv_heads * pairs_per_block(head_dim));
  }
};

}  // namespace lorgnette
