// The Python module numadeck._native; engine/numadeck/_native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/program.h"
#include "bindings/rounding.h"
#include "bindings/sampling.h"
#include "decoder/checks.h"
#include "decoder/loader.h"
#include "kernels/dispatch.h"
#include "numa/bandwidth.h"
#include "numa/system.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace numadeck {
namespace {

using ShardList = std::vector<std::pair<int, std::vector<int>>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("unknown name " + name);
  return static_cast<Enum>(found - names.begin());
}

std::vector<Shard> shards_of(const ShardList& list) {
  std::vector<Shard> shards;
  for (const auto& [node, cpus] : list) shards.push_back({node, cpus});
  return shards;
}

std::optional<std::string> problem_of(std::error_code error) {
  return error ? std::optional(error.message()) : std::nullopt;
}

nb::list listed(const std::vector<Region>& regions) {
  nb::list list;
  for (const Region& region : regions) {
    list.append(
        nb::make_tuple(region.shard, reinterpret_cast<uintptr_t>(region.address), region.bytes));
  }
  return list;
}

// Runs `work` without the GIL. Meanwhile `check` and Python's signal handlers get their turns, and
// an exception from either stops the work and is raised.
template <class Work>
auto interruptible(const nb::callable& check, Work&& work) {
  std::exception_ptr raised;
  const StopPoll poll([&] {
    nb::gil_scoped_acquire locked;
    try {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      check();
    } catch (...) {
      raised = std::current_exception();
    }
    return raised != nullptr;
  });
  const auto result = [&] {
    nb::gil_scoped_release unlocked;
    return work(poll);
  }();
  if (raised) std::rethrow_exception(raised);
  return result;
}

void bind_machine(nb::module_& module) {
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : supported_instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def(
      "page_nodes",
      [](uintptr_t address, size_t bytes) {
        require(bytes <= UINTPTR_MAX / 2 && address <= UINTPTR_MAX / 2, "no such address");
        return system::page_nodes(reinterpret_cast<void*>(address), bytes);
      },
      Unlocked());
  module.def("binding_problem",
             [](int node) { return problem_of(Arena(0, node).binding_error()); });
  module.def(
      "read_bandwidth",
      [](const ShardList& shards, size_t bytes) {
        return read_bandwidth(shards_of(shards), bytes, *supported_instruction_sets()[0].kernels);
      },
      Unlocked());

  nb::class_<Pool>(module, "Pool", nb::is_weak_referenceable())
      .def("__init__",
           [](Pool* self, const ShardList& shards) { new (self) Pool(shards_of(shards)); })
      .def_prop_ro("pinning_problem", [](Pool& self) { return problem_of(self.pinning_error()); })
      .def("adopt_caller", &Pool::adopt_caller, Unlocked())
      .def("release_caller", &Pool::release_caller, Unlocked())
      .def(
          "counts",
          [](Pool& self, int shard) {
            require(shard >= 0 && shard < self.shard_count(), "no such shard");
            const WorkCounts counts = self.counts(shard);
            return std::tuple(counts.across_shards, counts.within_shard, counts.tasks);
          },
          Unlocked())
      .def(
          "affinities",
          [](Pool& self) {
            std::vector<std::vector<std::vector<int>>> found;
            for (const Shard& shard : self.shards()) found.emplace_back(shard.cpus.size());
            self.run(
                [&](Worker& worker) { found[worker.shard][worker.index] = system::affinity(); });
            return found;
          },
          Unlocked());
}

void bind_weights(nb::module_& module) {
  nb::enum_<LoadResult>(module, "LoadResult")
      .value("done", LoadResult::done)
      .value("cut_short", LoadResult::cut_short)
      .value("unreadable", LoadResult::unreadable)
      .value("not_finite", LoadResult::not_finite)
      .value("too_large", LoadResult::too_large);

  nb::class_<Vector>(module, "Vector").def("regions", [](Vector& self) {
    return listed(self.regions());
  });

  nb::class_<Matrix>(module, "Matrix")
      .def("regions", [](Matrix& self) { return listed(self.regions()); })
      .def("observe", [](Matrix& self) { self.observed.assign(self.count, {}); })
      .def("take_observed", [](Matrix& self, size_t item) {
        std::vector<float>& rows = self.observed.at(item);
        const size_t columns = self.columns;
        auto taken = new_array<float>({rows.size() / columns, columns});
        std::ranges::copy(std::exchange(rows, {}), taken.data());
        return taken;
      });

  nb::class_<Weights>(module, "Weights")
      .def("__init__",
           [](Weights* self, std::shared_ptr<Pool> pool, const std::string& isa,
              const std::vector<size_t>& bytes) {
             new (self) Weights(std::move(pool), kernels_for(isa), bytes);
           })
      .def_prop_ro("binding_problem",
                   [](Weights& self) { return problem_of(self.binding_error()); })
      .def(
          "add_vector",
          [](Weights& self, const Array<const float>& values) {
            return &self.add_vector(span_of(values));
          },
          nb::rv_policy::reference_internal)
      .def(
          "add_matrix",
          [](Weights& self, const std::string& format, int count, int rows, int columns,
             const std::string& store, std::vector<int> row_bounds) {
            return &self.add_matrix(format_named(format), count, rows, columns,
                                    named<Store>(store, {"split", "mirror", "first"}),
                                    std::move(row_bounds));
          },
          nb::rv_policy::reference_internal)
      .def("set_codebook",
           [](Weights& self, const std::string& format, const Array<const uint32_t>& entries) {
             self.set_codebook(format_named(format), span_of(entries));
           })
      .def("set_factor", &Weights::set_factor)
      .def("reorder_inputs", &Weights::reorder_inputs)
      .def(
          "load_file",
          [](Weights& self, Matrix& matrix, int item, const std::string& encoding, int file,
             const std::vector<std::pair<int64_t, int>>& runs,
             const std::optional<Array<const float>>& importance, const nb::callable& check) {
            require(file >= 0, "not a file descriptor");
            RowSource source{format_named(encoding), {}, file, {}, span_of(importance)};
            for (const auto& [offset, rows] : runs) source.runs.push_back({offset, rows});
            return interruptible(check, [&](StopPoll poll) {
              return load_rows(self, matrix, item, 0, source, poll);
            });
          },
          "matrix"_a, "item"_a, "encoding"_a, "file"_a, "runs"_a, "importance"_a.none(), "check"_a)
      .def(
          "load_memory",
          [](Weights& self, Matrix& matrix, int item, const std::string& encoding, int first_row,
             const Array<const uint8_t>& rows,
             const std::optional<Array<const float>>& importance) {
            const Format format = format_named(encoding);
            require(rows.ndim() == 2 && rows.shape(0) <= kMaxDimension &&
                        rows.shape(1) == row_bytes(format, matrix.columns),
                    "the rows do not match the matrix");
            const RowSource source{format,
                                   {{0, static_cast<int>(rows.shape(0))}},
                                   -1,
                                   span_of(rows),
                                   span_of(importance)};
            nb::gil_scoped_release unlocked;
            return load_rows(self, matrix, item, first_row, source);
          },
          "matrix"_a, "item"_a, "encoding"_a, "first_row"_a, "rows"_a, "importance"_a.none())
      .def("use_pool", &Weights::use_pool)
      .def(
          "read_stack",
          [](Weights& self, Matrix& matrix, int first_item, const Array<uint8_t>& rows) {
            nb::gil_scoped_release unlocked;
            save_stack(self, matrix, first_item, span_of(rows));
          },
          "matrix"_a, "first_item"_a, "rows"_a.noconvert())
      .def(
          "read_blocks",
          [](Weights& self, Matrix& matrix, int item, int start, std::optional<int> stop) {
            const int64_t count = int64_t{stop.value_or(matrix.rows)} - start;
            require(count >= 0 && count <= matrix.rows, "the rows lie outside the matrix");
            auto rows = new_array<uint8_t>(
                {static_cast<size_t>(count), row_bytes(matrix.format, matrix.columns)});
            nb::gil_scoped_release unlocked;
            save_rows(self, matrix, item, start, {rows.data(), rows.size()});
            return rows;
          },
          "matrix"_a, "item"_a, "start"_a = 0, "stop"_a = nb::none());
}

// [worker][mark][field]. A worker that passed fewer barriers ends in marks of no length.
auto marks_of(const Decoder& decoder) {
  size_t most = 0;
  for (const Stopwatch& each : decoder.stopwatches()) most = std::max(most, each.marks().size());
  auto marks = new_array<int64_t>({decoder.stopwatches().size(), most, 3});
  int64_t* out = marks.data();
  for (const Stopwatch& each : decoder.stopwatches()) {
    Mark mark{};
    for (size_t at = 0; at < most; ++at) {
      mark =
          at < each.marks().size() ? each.marks()[at] : Mark{mark.operation, mark.left, mark.left};
      for (int64_t field : {mark.operation, mark.arrived, mark.left}) *out++ = field;
    }
  }
  return marks;
}

void bind_decoder(nb::module_& module) {
  using PoolList = std::vector<std::pair<int, std::vector<int>>>;
  using SpanList = std::vector<std::tuple<int, int, std::vector<std::vector<int>>, int, int>>;
  nb::class_<Decoder>(module, "Decoder")
      .def(
          "__init__",
          [](Decoder* self, Weights& weights, nb::handle program, const nb::dict& loaded, int batch,
             const std::string& cache_format, int context, PoolList pools, int slots) {
            for (nb::handle weight : loaded.values()) {
              require(nb::inst_check(weight) && weights.holds(nb::inst_ptr<void>(weight)),
                      "a weight belongs to another model");
            }
            CachePlan cache;
            cache.format = format_named(cache_format);
            cache.context = context;
            cache.slots = slots;
            for (auto& [pages, owners] : pools) cache.pools.push_back({pages, std::move(owners)});
            new (self)
                Decoder(weights, translate_program(program, loaded), batch, std::move(cache));
          },
          nb::keep_alive<1, 2>())
      .def("scratch_regions", [](Decoder& self) { return listed(self.scratch_regions()); })
      .def("cache_regions", [](Decoder& self) { return listed(self.cache_regions()); })
      .def("copy_page", &Decoder::copy_page, Unlocked())
      .def(
          "step",
          [](Decoder& self, SpanList spans, const std::optional<Array<const int32_t>>& token_ids,
             const std::optional<Array<const float>>& hidden_inputs,
             const std::vector<Array<const float>>& rope_angles,
             const Array<const int32_t>& logit_rows, const Array<float>& logits,
             const std::optional<Array<float>>& hidden_outputs, const Array<const int32_t>& stop,
             const std::optional<nb::callable>& check, const std::optional<Array<int32_t>>& choices,
             bool is_timed, std::tuple<int, int, int64_t> delay, std::optional<size_t> leg,
             const std::vector<Array<float>>& arrivals,
             const std::vector<Array<float>>& departures) {
            require(stop.size() == 1, "the stop flag needs one cell");
            StepRequest request{{},
                                span_of(token_ids),
                                span_of(hidden_inputs),
                                {},
                                span_of(logit_rows),
                                span_of(logits),
                                span_of(hidden_outputs),
                                stop.data(),
                                span_of(choices),
                                is_timed,
                                {std::get<0>(delay), std::get<1>(delay), std::get<2>(delay)}};
            for (auto& [tokens, position, pages, read, write] : spans) {
              request.spans.push_back({tokens, position, std::move(pages), read, write});
            }
            for (const auto& angles : rope_angles) request.rope_angles.push_back(span_of(angles));
            request.leg = leg;
            for (const auto& rows : arrivals) request.arrivals.push_back(span_of(rows));
            for (const auto& rows : departures) request.departures.push_back(span_of(rows));
            if (check) {
              return interruptible(*check, [&](StopPoll poll) { return self.step(request, poll); });
            }
            nb::gil_scoped_release unlocked;
            return self.step(request);
          },
          "spans"_a, "token_ids"_a.none(), "hidden_inputs"_a.none(), "rope_angles"_a,
          "logit_rows"_a, "logits"_a.noconvert(), "hidden_outputs"_a.noconvert().none(),
          "stop"_a.noconvert(), "check"_a.none(), "choices"_a.noconvert().none() = nb::none(),
          "is_timed"_a = false, "delay"_a = std::tuple(-1, -1, 0), "leg"_a = nb::none(),
          "arrivals"_a.noconvert() = nb::list(), "departures"_a.noconvert() = nb::list())
      .def("marks", &marks_of)
      .def(
          "multiply",
          [](Decoder& self, Matrix& matrix, const Array<const float>& inputs,
             const Array<float>& outputs) {
            nb::gil_scoped_release unlocked;
            self.multiply(matrix, span_of(inputs), span_of(outputs));
          },
          "matrix"_a, "inputs"_a, "outputs"_a.noconvert());
}

}  // namespace
}  // namespace numadeck

NB_MODULE(_native, module) {
  // A model that is still open when Python exits is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& raised, void*) {
    try {
      std::rethrow_exception(raised);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  numadeck::bind_machine(module);
  numadeck::bind_sampling(module);
  numadeck::bind_rounding(module);
  numadeck::bind_weights(module);
  numadeck::bind_decoder(module);
}
