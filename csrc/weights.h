// The owners of what the kernels read: packed matrices, low-rank terms, norms and KV caches.
#pragma once

#include <nanobind/ndarray.h>

#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>

#include "runtime.h"

namespace lorgnette {

namespace nb = nanobind;

template <class T>
using Array2 = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
template <class T>
using Array1 = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

template <class T>
Rows<T> rows_of(const Array2<T>& array, size_t rows, size_t columns, const char* name) {
  if (array.shape(0) != rows || array.shape(1) != columns || (columns > 1 && array.stride(1) != 1))
    throw std::invalid_argument(std::string(name) + " must be " + std::to_string(rows) + " contiguous rows of " +
                                std::to_string(columns) + ", not " + std::to_string(array.shape(0)) + " of " +
                                std::to_string(array.shape(1)));
  return {array.data(), array.stride(0)};
}

// A copy that whole vectors can be loaded from, up to a group past its end.
inline const float* padded(Buffer& buffer, const std::optional<Array1<float>>& values, size_t count, float otherwise) {
  require(!values || values->shape(0) == count, "a scale or bias must have one value for each output");
  float* copy = buffer.allocate<float>(count + kGroup);
  for (size_t i = 0; i < count; ++i) copy[i] = values ? values->data()[i] : otherwise;
  return copy;
}

struct OwnedMatrix : Matrix {
  const Level& level;
  Buffer code_buffer, scale_buffer, balance_buffer;

  OwnedMatrix(const Level& level, int outputs, Array1<float> factors, bool gated, bool fast)
      : Matrix{outputs, int(factors.shape(0)), gated, fast, nullptr, nullptr, nullptr}, level(level) {
    require(outputs > 0 && inputs > 0 && !(gated && outputs % 2), "a matrix needs a size, and a value for each gate");
    int64_t lanes = int64_t(panel_count(*this, level.lanes)) * 2 * level.lanes;
    codes = code_buffer.allocate_together<int8_t>(lanes * round_up(inputs, kGroup));
    scales = scale_buffer.allocate_together<uint16_t>(lanes * span_count(*this));
    balance = padded(balance_buffer, factors, inputs, 1);
  }

  template <class T>  // float, or the bits of a bfloat16
  void fill(int first, Array2<const T> weights) {
    int count = weights.shape(0);
    require(first >= 0 && first + count <= outputs, "these rows lie outside the matrix");
    Rows<const T> rows = rows_of(weights, count, inputs, "weights");
    Call call{[&](Arena& arena, int) {
      if constexpr (std::is_same_v<T, float>) level.pack(*this, first, count, rows, arena);
      else level.pack_bfloat16(*this, first, count, rows, arena);
    }};
    run({&call});
  }
};

struct OwnedLowRank : LowRank {
  Buffer down_buffer, up_buffer;
  std::vector<Span> span_list;

  OwnedLowRank(const OwnedMatrix& m, const Array2<const float>& down_array, const Array2<const float>& up_array) {
    rank = down_array.shape(0);
    int lanes = m.level.lanes;
    Rows<const float> a = rows_of(down_array, rank, m.inputs, "down"), b = rows_of(up_array, m.outputs, rank, "up");
    std::vector<float> values(round_up(rank, lanes) * m.inputs);
    for (int64_t r = 0; r < rank; ++r)
      for (int k = 0; k < m.inputs; ++k) values[(r / lanes * m.inputs + k) * lanes + r % lanes] = a.data[r * a.stride + k];
    down = halve(m.level, values, down_buffer, down_scale);

    values.clear();
    for (int vector = 0; vector < 2 * panel_count(m, lanes); ++vector) {
      int output = first_output(m, vector / 2, vector % 2, lanes);
      int limit = m.gated && vector % 2 == 0 ? m.outputs / 2 : m.outputs;
      auto at = [&](int r, int lane) { return output + lane < limit ? b.data[(output + lane) * b.stride + r] : 0.f; };
      int first = rank, end = 0;
      for (int lane = 0; lane < lanes; ++lane)
        for (int r = 0; r < rank; ++r)
          if (at(r, lane) != 0) first = std::min(first, r), end = std::max(end, r + 1);
      span_list.push_back({first, std::max(0, end - first), int64_t(values.size())});
      for (int r = first; r < end; ++r)
        for (int lane = 0; lane < lanes; ++lane) values.push_back(at(r, lane));
    }
    up = halve(m.level, values, up_buffer, up_scale);
    spans = span_list.data();
  }

  static Half* halve(const Level& level, std::vector<float>& values, Buffer& buffer, float& scale) {
    float largest = 1e-12f;
    for (float value : values) largest = std::max(largest, std::abs(value));
    scale = largest / 1024;
    for (float& value : values) value /= scale;
    Half* halves = buffer.allocate<Half>(values.size());
    level.to_half(values.data(), halves, values.size());
    return halves;
  }
};

struct OwnedProjection : Projection {
  std::shared_ptr<OwnedMatrix> owned_matrix;
  std::unique_ptr<OwnedLowRank> owned_term;
  Buffer scale_buffer, bias_buffer;

  OwnedProjection(std::shared_ptr<OwnedMatrix> m, std::optional<Array2<const float>> down,
                  std::optional<Array2<const float>> up, std::optional<Array1<float>> scales,
                  std::optional<Array1<float>> biases)
      : owned_matrix(m) {
    require(down.has_value() == up.has_value(), "a low-rank term needs both factors");
    if (down) owned_term = std::make_unique<OwnedLowRank>(*m, *down, *up);
    matrix = m.get(), low_rank = owned_term.get();
    scale = padded(scale_buffer, scales, m->outputs, 1), bias = padded(bias_buffer, biases, m->outputs, 0);
  }
};

struct OwnedNorm : Norm {
  Buffer weight_buffer, bias_buffer;

  OwnedNorm(Array1<float> weights, std::optional<Array1<float>> biases, float eps, bool centred)
      : Norm{int(weights.shape(0)), centred, eps, nullptr, nullptr} {
    weight = padded(weight_buffer, weights, width, 1), bias = padded(bias_buffer, biases, width, 0);
  }
};

struct Cache {
  int blocks, kv_heads, dim;
  Buffer buffer;
  Half* data;

  Cache(int blocks, int kv_heads, int dim) : blocks(blocks), kv_heads(kv_heads), dim(dim) {
    require(blocks > 0 && kv_heads > 0 && dim > 0, "a cache needs a size");
    data = buffer.allocate<Half>(int64_t(blocks) * kv_heads * 2 * kBlock * round_up(dim, kWidestLanes));
  }
};

}  // namespace lorgnette
