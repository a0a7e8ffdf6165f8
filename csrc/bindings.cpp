// The Python module. Each op checks its shapes and returns a Call; `run` executes any number of them without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "weights.h"

using namespace lorgnette;
using namespace nb::literals;

namespace {

using Input = Array2<const float>;
using Output = Array2<float>;
using Slots = std::optional<Array1<int32_t>>;
using Norms = std::vector<std::shared_ptr<OwnedNorm>>;
using Projections = std::vector<std::shared_ptr<OwnedProjection>>;

// Weights by slot, alive for as long as a Call holds them.
template <class T, class Owned>
struct Choices {
  std::vector<std::shared_ptr<Owned>> owners;
  std::vector<const T*> pointers;
  const int32_t* slots = nullptr;
  size_t rows;

  Choices(const std::vector<std::shared_ptr<Owned>>& owners, const Slots& array, size_t rows)
      : owners(owners), rows(rows) {
    for (auto& owner : owners) {
      require(owner != nullptr, "a slot has no weights");
      pointers.push_back(owner.get());
    }
    if (owners.size() < 2) return;
    require(array && array->shape(0) == rows, "several choices of weights need a slot for each row");
    slots = array->data();
  }

  PerRow<T> view() const { return {pointers.empty() ? nullptr : pointers.data(), slots}; }

  void check() const {
    for (size_t r = 0; slots && r < rows; ++r) require(size_t(slots[r]) < pointers.size(), "a row's slot is empty");
  }
};

auto norms_of(const Norms& norms, const Slots& slots, size_t rows, int width) {
  auto choices = std::make_shared<Choices<Norm, OwnedNorm>>(norms, slots, rows);
  for (auto& norm : norms) require(norm->width == width, "a norm is not as wide as its input");
  return choices;
}

Rows<const float> residual_of(const std::optional<Input>& residual, size_t rows, size_t width) {
  return residual ? rows_of(*residual, rows, width, "residual") : Rows<const float>{};
}

template <class Op>
auto on_first_rows(const Op& op, void (*kernel)(const Op&, Arena&)) {
  return [op, kernel](Arena& arena, int rows) {
    Op part = op;
    part.rows = std::clamp(rows, 1, op.rows);
    kernel(part, arena);
  };
}

Call linear(Input x, std::optional<Input> residual, Output out, Slots slots, Projections projections, Norms norms,
            Activation activation, float cap) {
  int rows = x.shape(0), rank = 0;
  require(rows > 0 && !projections.empty(), "a linear layer needs rows and weights");
  auto weights = std::make_shared<Choices<Projection, OwnedProjection>>(projections, slots, rows);
  const OwnedMatrix& m = *projections[0]->owned_matrix;
  for (auto& projection : projections) {
    const OwnedMatrix& other = *projection->owned_matrix;
    require(&other.level == &m.level && other.outputs == m.outputs && other.inputs == m.inputs &&
                other.gated == m.gated && other.fast == m.fast,
            "the matrices of one call must be packed alike");
    if (projection->low_rank) rank = std::max(rank, projection->low_rank->rank);
  }
  auto norm = norms_of(norms, slots, rows, m.inputs);
  int width = result_width(m);
  LinearOp op{rows, rows_of(x, rows, m.inputs, "x"), residual_of(residual, rows, width),
              rows_of(out, rows, width, "out"), norm->view(), weights->view(), rank, activation, cap};
  return {on_first_rows(op, m.level.linear), [weights, norm](int) { weights->check(), norm->check(); }};
}

Call norm(const Level& level, Input x, std::optional<Input> residual, Output out, Slots slots, Norms norms) {
  int rows = x.shape(0), width = x.shape(1);
  require(!norms.empty(), "a norm needs weights");
  auto weights = norms_of(norms, slots, rows, width);
  NormOp op{rows, rows_of(x, rows, width, "x"), residual_of(residual, rows, width), rows_of(out, rows, width, "out"),
            weights->view()};
  return {on_first_rows(op, level.norm), [weights](int) { weights->check(); }};
}

Call rotate(const Level& level, Output x, Input cos, Input sin, Slots slots, Norms norms) {
  int rows = x.shape(0), width = x.shape(1), dim = 2 * cos.shape(1);
  require(dim > 0 && width % dim == 0, "x must hold whole heads");
  auto weights = norms_of(norms, slots, rows, dim);
  RotateOp op{rows, width / dim, dim, rows_of(x, rows, width, "x"), rows_of(cos, rows, dim / 2, "cos"),
              rows_of(sin, rows, dim / 2, "sin"), weights->view()};
  return {on_first_rows(op, level.rotate), [weights](int) { weights->check(); }};
}

AttentionOp attention_over(const Input& q, const Input& k, const Input& v, const Output& out, int dim, float scale) {
  require(dim > 0 && scale > 0, "attention needs a head size and a positive scale");
  AttentionOp op{};
  op.heads = q.shape(1) / dim, op.kv_heads = k.shape(1) / dim, op.dim = dim, op.scale = scale;
  require(op.heads > 0 && op.kv_heads > 0 && op.heads % op.kv_heads == 0, "key heads must divide query heads");
  op.q = rows_of(q, q.shape(0), op.heads * dim, "q"), op.out = rows_of(out, q.shape(0), op.heads * dim, "out");
  op.k = rows_of(k, k.shape(0), op.kv_heads * dim, "k"), op.v = rows_of(v, k.shape(0), op.kv_heads * dim, "v");
  return op;
}

Call attention(const Level& level, Input q, Input k, Input v, Output out, int dim, float scale, int segments,
               bool fast) {
  AttentionOp op = attention_over(q, k, v, out, dim, scale);
  require(segments > 0 && k.shape(0) > 0 && q.shape(0) % segments == 0 && k.shape(0) % segments == 0,
          "queries and keys must divide into the segments");
  op.sequences = segments, op.queries = q.shape(0) / segments, op.keys = k.shape(0) / segments;
  bool integer = fast && segments == 1 && dim % kGroup == 0 && op.heads == op.kv_heads;
  return {[op, kernel = integer ? level.integer_attention : level.attention](Arena& arena, int) { kernel(op, arena); }};
}

Call paged_attention(const Level& level, Input q, Input k, Input v, Output out, std::shared_ptr<Cache> cache,
                     Array1<int32_t> starts, Array1<int32_t> lengths, Array2<const int32_t> tables, float scale,
                     float cap, int window) {
  AttentionOp op = attention_over(q, k, v, out, cache->dim, scale);
  int rows = q.shape(0), width = tables.shape(1);
  op.sequences = lengths.shape(0);
  require(op.kv_heads == cache->kv_heads && k.shape(0) == q.shape(0), "k must have the cache's heads and q's rows");
  require(starts.shape(0) == lengths.shape(0) + 1 && window >= 0, "starts must bound each sequence");
  op.cache = cache->data, op.starts = starts.data(), op.lengths = lengths.data(), op.cap = cap, op.window = window;
  op.tables = rows_of(tables, op.sequences, width, "tables");
  auto check = [op, cache, rows, width](int most) {
    require(op.starts[0] == 0 && op.starts[op.sequences] == std::min(rows, most), "starts must cover all rows");
    for (int s = 0; s < op.sequences; ++s) {
      int64_t count = int64_t(op.starts[s + 1]) - op.starts[s], blocks = ceil_div(op.lengths[s], kBlock);
      require(count >= 0 && count <= op.lengths[s] && blocks <= width, "a sequence's length does not fit its table");
      const int32_t* table = op.tables.data + s * op.tables.stride;
      for (int b = 0; b < blocks; ++b) require(size_t(table[b]) < size_t(cache->blocks), "a block is not in the cache");
    }
  };
  return {[op, &level](Arena& arena, int) { level.attention(op, arena); }, check};
}

// A converted array would be a temporary copy, gone before its Call runs.
constexpr auto exact(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace

NB_MODULE(_kernels, m) {
  using Factor = std::optional<Input>;
  using Vector = std::optional<Array1<float>>;
  m.attr("BLOCK") = kBlock;
  m.def("levels", usable_levels, nb::rv_policy::reference);
  m.def("run", run, "calls"_a, "rows"_a = INT_MAX, nb::call_guard<nb::gil_scoped_release>());
  m.def("linear", linear, exact("x"), exact("residual").none(), exact("out"), exact("slots").none(), "projections"_a,
        "norms"_a, "activation"_a, "cap"_a);

  nb::class_<Call>(m, "Call");
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("soft_cap", Activation::soft_cap);
  nb::class_<Level>(m, "Level")
      .def_ro("name", &Level::name)
      .def("norm", norm, exact("x"), exact("residual").none(), exact("out"), exact("slots").none(), "norms"_a)
      .def("rotate", rotate, exact("x"), exact("cos"), exact("sin"), exact("slots").none(), "norms"_a)
      .def("attention", attention, exact("q"), exact("k"), exact("v"), exact("out"), "dim"_a, "scale"_a, "segments"_a,
           "fast"_a)
      .def("paged_attention", paged_attention, exact("q"), exact("k"), exact("v"), exact("out"), "cache"_a,
           exact("starts"), exact("lengths"), exact("tables"), "scale"_a, "cap"_a, "window"_a);
  nb::class_<OwnedMatrix>(m, "Matrix")
      .def(nb::init<const Level&, int, Array1<float>, bool, bool>())
      .def("fill_bfloat16", &OwnedMatrix::fill<uint16_t>, nb::call_guard<nb::gil_scoped_release>())
      .def("fill", &OwnedMatrix::fill<float>, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<OwnedProjection>(m, "Projection")
      .def(nb::init<std::shared_ptr<OwnedMatrix>, Factor, Factor, Vector, Vector>(), "matrix"_a, "down"_a.none(),
           "up"_a.none(), "scale"_a.none(), "bias"_a.none(), nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("width", [](const OwnedProjection& projection) { return result_width(*projection.matrix); });
  nb::class_<OwnedNorm>(m, "Norm").def(nb::init<Array1<float>, Vector, float, bool>(), "weight"_a, "bias"_a.none(),
                                       "eps"_a, "centred"_a);
  nb::class_<Cache>(m, "Cache").def(nb::init<int, int, int>());
}
