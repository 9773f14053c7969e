#include "bindings/sampling.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "sampling/sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace numadeck {
namespace {

using sampling::Sampler;
template <class T>
using Row = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

std::span<const float> span_of(const Row<float>& row) { return {row.data(), row.size()}; }

sampling::Mask mask_of(const std::optional<Row<int32_t>>& words) {
  if (!words) return std::nullopt;
  return std::span(reinterpret_cast<const uint32_t*>(words->data()), words->size());
}

}  // namespace

void bind_sampling(nb::module_& module) {
  module.attr("MAX_VOCABULARY") = sampling::kMaxVocabulary;
  nb::class_<Sampler>(module, "Sampler")
      .def("__init__",
           [](Sampler* self, double temperature, int top_k, double top_p, float min_p,
              float penalty, const std::vector<int32_t>& prompt,
              const std::vector<int32_t>& suppressed, const std::string& isa) {
             new (self)
                 Sampler({temperature, top_k, top_p, min_p, penalty}, prompt, suppressed, isa);
           })
      .def(
          "sample",
          [](Sampler& self, const Row<float>& logits, const std::optional<Row<int32_t>>& mask,
             double first, double second) -> std::optional<std::pair<int, int>> {
            nb::gil_scoped_release unlocked;
            const auto choice = self.sample(span_of(logits), mask_of(mask), {first, second});
            if (!choice) return std::nullopt;
            return std::pair(choice->token, choice->draws_used);
          },
          "logits"_a, "mask"_a.none(), "first"_a, "second"_a)
      .def(
          "candidates",
          [](Sampler& self, const Row<float>& logits, const std::optional<Row<int32_t>>& mask) {
            nb::gil_scoped_release unlocked;
            sampling::Candidates found = self.candidates(span_of(logits), mask_of(mask));
            return std::pair(std::move(found.tokens), std::move(found.weights));
          },
          "logits"_a, "mask"_a.none());

  module.def("top_tokens", [](const Row<float>& scores, int count, const std::string& isa) {
    nb::gil_scoped_release unlocked;
    return sampling::top_tokens(span_of(scores), count, isa);
  });
}

}  // namespace numadeck
