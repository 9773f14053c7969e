#include "bindings/program.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "decoder/checks.h"

namespace nb = nanobind;

namespace numadeck {
namespace {

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

class Translator {
 public:
  explicit Translator(const nb::dict& loaded) : loaded_(loaded) {}

  Program translate(nb::handle source) {
    Program program;
    buffers_["hidden"] = program.add_buffer(field<int>(source, "hidden_size"));
    for (nb::handle item : source.attr("buffers").attr("items")()) {
      const auto name = nb::cast<std::string>(item[0]);
      if (!buffers_.contains(name)) buffers_[name] = program.add_buffer(nb::cast<int>(item[1]));
    }
    caches_ = nb::list(nb::handle(source.attr("caches").attr("keys")()));
    for (nb::handle op : source.attr("operations")) program.operations.push_back(operation(op));
    if (const nb::object head = source.attr("head"); !head.is_none()) {
      program.head = linear(head.attr("linear"));
      program.head_scale = field<float>(head, "scale");
    }
    program.rope_tables = static_cast<int>(field<nb::tuple>(source, "ropes").size());
    return program;
  }

 private:
  template <class T>
  T* weight(nb::handle object, const char* name) const {
    return &nb::cast<T&>(loaded_[object.attr(name).attr("name")]);
  }

  template <class T>
  T* optional_weight(nb::handle object, const char* name) const {
    return object.attr(name).is_none() ? nullptr : weight<T>(object, name);
  }

  const Buffer* named_buffer(nb::handle name) const {
    const auto found = buffers_.find(nb::cast<std::string>(name));
    require(found != buffers_.end(), "an operation names an unknown buffer");
    return found->second;
  }

  const Buffer* buffer(nb::handle op, const char* name) const {
    return named_buffer(op.attr(name));
  }

  Linear linear(nb::handle source) const {
    return {weight<Matrix>(source, "weight"), optional_weight<Vector>(source, "bias")};
  }

  std::optional<Norm> norm(nb::handle op, const char* name = "norm") const {
    const nb::object source = op.attr(name);
    if (source.is_none()) return {};
    return Norm{weight<Vector>(source, "weight"), optional_weight<Vector>(source, "bias"),
                field<float>(source, "epsilon"), field<bool>(source, "centered")};
  }

  Project project(nb::handle op) const {
    Project result{buffer(op, "source"),
                   {},
                   norm(op),
                   field<float>(op, "scale"),
                   field<bool>(op, "accumulate")};
    for (nb::handle output : op.attr("outputs")) {
      result.outputs.push_back({named_buffer(output[0]), linear(output[1])});
    }
    return result;
  }

  Attend attend(nb::handle op) const {
    Attend result{buffer(op, "query"),
                  buffer(op, "key"),
                  op.attr("value").is_none() ? nullptr : buffer(op, "value"),
                  buffer(op, "target"),
                  field<int>(op, "heads"),
                  field<int>(op, "kv_heads"),
                  field<int>(op, "key_width"),
                  field<int>(op, "value_width"),
                  field<float>(op, "scale"),
                  {},
                  norm(op, "query_norm"),
                  norm(op, "key_norm"),
                  {}};
    if (const nb::object rotation = op.attr("rotation"); !rotation.is_none()) {
      result.rotation = {field<int>(rotation, "table"), field<int>(rotation, "width"),
                         field<int>(rotation, "offset"), field<bool>(rotation, "adjacent_pairs")};
    }
    if (const nb::object alibi = op.attr("alibi"); !alibi.is_none()) {
      result.alibi_slopes = field<std::vector<float>>(alibi, "slopes");
      result.alibi_scale = field<float>(alibi, "scale");
      result.alibi_in_bf16 = field<bool>(alibi, "round_to_bf16");
    }
    if (!op.attr("window").is_none()) result.window = field<int>(op, "window");
    result.pool = nb::cast<int>(caches_.attr("index")(op.attr("cache")));
    return result;
  }

  FeedForward block(nb::handle op, std::optional<Linear> gate, Linear up, Linear down) const {
    static const std::map<std::string, Activation> activations{{"silu", Activation::silu},
                                                               {"gelu", Activation::gelu},
                                                               {"gelu_tanh", Activation::gelu_tanh},
                                                               {"relu", Activation::relu}};
    return {buffer(op, "source"),
            buffer(op, "target"),
            gate,
            up,
            down,
            activations.at(field<std::string>(op, "activation")),
            norm(op),
            nullptr,
            field<float>(op, "scale"),
            field<bool>(op, "accumulate")};
  }

  FeedForward feed_forward(nb::handle op) const {
    FeedForward result = block(op, {}, linear(op.attr("up")), linear(op.attr("down")));
    if (!op.attr("gate").is_none()) result.gate = linear(op.attr("gate"));
    result.output_gate = optional_weight<Vector>(op, "output_gate");
    return result;
  }

  RouteExperts route_experts(nb::handle op) const {
    const nb::object routing = op.attr("routing");
    return {
        block(op, Linear{weight<Matrix>(op, "gate")}, {weight<Matrix>(op, "up")},
              {weight<Matrix>(op, "down")}),
        linear(op.attr("router")),
        {field<int>(routing, "top_k"), field<std::string>(routing, "scoring") == "sigmoid",
         field<bool>(routing, "renormalize"), optional_weight<Vector>(routing, "selection_bias"),
         field<int>(routing, "groups"), field<int>(routing, "top_groups")}};
  }

  Operation operation(nb::handle op) const {
    const auto kind = field<std::string>(op.type(), "__name__");
    if (kind == "Embed") {
      return Embed{buffer(op, "target"), weight<Matrix>(op, "table"),
                   optional_weight<Matrix>(op, "positions"), field<float>(op, "scale")};
    }
    if (kind == "Normalize") {
      return Normalize{buffer(op, "source"), buffer(op, "target"), norm(op).value(),
                       field<bool>(op, "accumulate")};
    }
    if (kind == "ProjectHeads") {
      return ProjectHeads{buffer(op, "source"), buffer(op, "target"), weight<Matrix>(op, "stack"),
                          field<int>(op, "carried")};
    }
    if (kind == "Project") return project(op);
    if (kind == "Attend") return attend(op);
    if (kind == "FeedForward") return feed_forward(op);
    require(kind == "RouteExperts", "unknown operation");
    return route_experts(op);
  }

  const nb::dict& loaded_;
  nb::list caches_;
  std::map<std::string, const Buffer*> buffers_;
};

}  // namespace

Program translate_program(nb::handle program, const nb::dict& loaded) {
  return Translator(loaded).translate(program);
}

}  // namespace numadeck
