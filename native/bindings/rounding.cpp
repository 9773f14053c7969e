// Rounding matrices that Python holds.
#include "bindings/rounding.h"

#include "bindings/arrays.h"
#include "decoder/checks.h"
#include "decoder/loader.h"
#include "kernels/dispatch.h"

namespace numadeck {
namespace {

using namespace nb::literals;
using Values = Array<const float>;

const Kernels& fastest() { return *supported_instruction_sets()[0].kernels; }

nb::ndarray<nb::numpy, uint8_t> quantize(const Array<const float>& values, const std::string& name,
                                         const std::optional<Array<const float>>& importance) {
  const Format format = format_named(name);
  require(values.ndim() == 2 && values.shape(1) >= 1 && values.shape(1) <= kMaxDimension &&
              is_encodable(format),
          "only a matrix can be quantized, and only to a format that is made on loading");
  const int columns = static_cast<int>(values.shape(1));
  const size_t stride = row_bytes(format, columns);
  auto rows = new_array<uint8_t>({values.shape(0), stride});
  nb::gil_scoped_release unlocked;
  RowEncoder encoder(fastest(), format, columns, span_of(importance));
  for (size_t row = 0; row < values.shape(0); ++row) {
    const auto* source = reinterpret_cast<const uint8_t*>(values.data() + row * columns);
    if (encoder.encode(Format::fp32, source, rows.data() + row * stride) != LoadResult::done) {
      throw std::overflow_error("a value is not finite, or too large for " + name);
    }
  }
  return rows;
}

int checked_columns(const Values& values, Format format) {
  require(is_searched(format) && values.ndim() == 2 && values.shape(1) <= kMaxDimension &&
              values.shape(1) % block_layout(format).values == 0,
          "the rows must be whole blocks of a format whose scales are searched for");
  return static_cast<int>(values.shape(1));
}

nb::tuple fit_scales(const Values& values, const std::string& name, const Values& importance) {
  const Format format = format_named(name);
  const int columns = checked_columns(values, format);
  require(importance.size() == values.shape(1), "importance needs one value for each column");
  const size_t rows = values.shape(0), stride = row_bytes(format, columns),
               runs = columns / kGridRun;
  auto blocks = new_array<uint8_t>({rows, stride});
  auto grid = new_array<float>({2, rows, runs});
  {
    nb::gil_scoped_release unlocked;
    for (size_t row = 0; row < rows; ++row) {
      fastest().fit_row(format, values.data() + row * columns, importance.data(), columns,
                        blocks.data() + row * stride,
                        {grid.data() + row * runs, grid.data() + (rows + row) * runs});
    }
  }
  return nb::make_tuple(blocks, grid);
}

void write_codes(const Values& values, const std::string& name, const Array<uint8_t>& blocks,
                 const Array<float>& grid) {
  const Format format = format_named(name);
  const int columns = checked_columns(values, format);
  const size_t rows = values.shape(0), stride = row_bytes(format, columns),
               runs = columns / kGridRun;
  require(blocks.size() == rows * stride && grid.size() == 2 * rows * runs,
          "the blocks do not match the values");
  nb::gil_scoped_release unlocked;
  for (size_t row = 0; row < rows; ++row) {
    fastest().round_row(format, values.data() + row * columns, columns,
                        blocks.data() + row * stride,
                        {grid.data() + row * runs, grid.data() + (rows + row) * runs});
  }
}

void feed_back(const std::string& name, const Values& weights, const Values& grid,
               const Values& shares, const Array<float>& values) {
  const Format format = format_named(name);
  require(is_searched(format) && weights.ndim() == 2 && weights.shape(0) <= kMostFedBack &&
              weights.shape(1) <= kMaxDimension && weights.shape(1) % kRowTile == 0 &&
              values.size() == weights.size() && grid.size() == 2 * weights.size() &&
              shares.size() == weights.shape(0) * weights.shape(0),
          "the columns do not match each other");
  nb::gil_scoped_release unlocked;
  fastest().feed_back(format, {static_cast<int>(weights.shape(0)),
                               static_cast<int>(weights.shape(1)), weights.data(), grid.data(),
                               grid.data() + weights.size(), shares.data(), values.data()});
}

}  // namespace

void bind_rounding(nb::module_& module) {
  module.def("quantize", quantize, "values"_a, "format"_a, "importance"_a = nb::none());
  module.def("fit_scales", fit_scales);
  module.def("write_codes", write_codes, "values"_a, "format"_a, "blocks"_a.noconvert(), "grid"_a);
  module.def("feed_back", feed_back, "format"_a, "weights"_a, "grid"_a, "shares"_a,
             "values"_a.noconvert());
}

}  // namespace numadeck
