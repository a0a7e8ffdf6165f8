// The numpy arrays that Python passes in, and the checks that make them safe for a kernel to use.
// A failed check reaches Python as a ValueError.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace lorgnette {

namespace nb = nanobind;

template <class T>
using Array1 = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Array2 = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;

using Input = Array2<const float>;
using Output = Array2<float>;
using OptionalInput = std::optional<Input>;
using OptionalVector = std::optional<Array1<float>>;

inline void require(bool condition, const char* message) {
  if (!condition) {
    throw std::invalid_argument(message);
  }
}

// Returns a view of the array, which must have this shape and contiguous rows.
template <class T>
Rows<T> checked_rows(const Array2<T>& array, size_t rows, size_t columns, const char* name) {
  bool has_shape = array.shape(0) == rows && array.shape(1) == columns;
  bool has_contiguous_rows = columns <= 1 || array.stride(1) == 1;
  if (!has_shape || !has_contiguous_rows) {
    std::string expected = std::to_string(rows) + " contiguous rows of " + std::to_string(columns);
    std::string actual = std::to_string(array.shape(0)) + " of " + std::to_string(array.shape(1));
    throw std::invalid_argument(std::string(name) + " must be " + expected + ", not " + actual);
  }
  return {array.data(), array.stride(0)};
}

}  // namespace lorgnette
