#include "bindings/program.h"

#include <nanobind/stl/optional.h>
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

template <class Enum>
Enum choice(nb::handle object, const char* name, std::initializer_list<const char*> names) {
  const auto found = std::ranges::find(names, field<std::string>(object, name));
  require(found != names.end(), "an operation names an unknown function");
  return static_cast<Enum>(found - names.begin());
}

Activation activation(nb::handle op, const char* name = "activation") {
  return choice<Activation>(
      op, name,
      {"silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "softplus", "tanh", "identity"});
}

template <class T>
T or_zero(nb::handle object, const char* name) {
  return field<std::optional<T>>(object, name).value_or(0);
}

std::optional<Rotation> rotation(nb::handle op) {
  const nb::object source = op.attr("rotation");
  if (source.is_none()) return {};
  return Rotation{field<int>(source, "table"), field<int>(source, "width"),
                  field<int>(source, "offset"), field<bool>(source, "adjacent_pairs")};
}

bool is_text(nb::handle object, const char* name) {
  return nb::isinstance<nb::str>(object.attr(name));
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
    for (nb::handle name : source.attr("given")) program.inputs.push_back(named_buffer(name));
    for (nb::handle name : source.attr("outputs")) program.outputs.push_back(named_buffer(name));
    for (nb::handle each : source.attr("legs")) {
      Leg& leg = program.legs.emplace_back();
      leg.start = field<size_t>(each, "start");
      leg.stop = field<size_t>(each, "stop");
      for (nb::handle name : each.attr("arrivals")) leg.arrivals.push_back(named_buffer(name));
      for (nb::handle name : each.attr("departures")) leg.departures.push_back(named_buffer(name));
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

  const Buffer* optional_buffer(nb::handle op, const char* name) const {
    return is_text(op, name) ? buffer(op, name) : nullptr;
  }

  int pool_of(nb::handle op) const {
    return nb::cast<int>(caches_.attr("index")(op.attr("cache")));
  }

  Linear linear(nb::handle source) const {
    return {weight<Matrix>(source, "weight"), optional_weight<Vector>(source, "bias")};
  }

  std::optional<Norm> norm(nb::handle op, const char* name = "norm") const {
    const nb::object source = op.attr(name);
    if (source.is_none()) return {};
    return Norm{optional_weight<Vector>(source, "weight"), optional_weight<Vector>(source, "bias"),
                field<float>(source, "epsilon"), field<bool>(source, "centered"),
                field<int>(source, "group")};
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
                  optional_buffer(op, "key"),
                  optional_buffer(op, "value"),
                  buffer(op, "target"),
                  field<int>(op, "heads"),
                  field<int>(op, "kv_heads"),
                  field<int>(op, "key_width"),
                  field<int>(op, "value_width"),
                  field<float>(op, "scale"),
                  rotation(op),
                  norm(op, "query_norm"),
                  norm(op, "key_norm"),
                  {}};
    if (const nb::object alibi = op.attr("alibi"); !alibi.is_none()) {
      result.alibi_slopes = field<std::vector<float>>(alibi, "slopes");
      result.alibi_scale = field<float>(alibi, "scale");
      result.alibi_in_bf16 = field<bool>(alibi, "round_to_bf16");
    }
    result.window = or_zero<int>(op, "window");
    result.pool = pool_of(op);
    result.value_norm = norm(op, "value_norm");
    result.sinks = optional_weight<Vector>(op, "sinks");
    result.is_causal = field<bool>(op, "is_causal");
    return result;
  }

  FeedForward block(nb::handle op) const {
    FeedForward result{buffer(op, "source"),
                       buffer(op, "target"),
                       {},
                       linear(op.attr("up")),
                       linear(op.attr("down")),
                       activation(op),
                       norm(op),
                       nullptr,
                       field<float>(op, "scale"),
                       field<bool>(op, "accumulate")};
    if (!op.attr("gate").is_none()) result.gate = linear(op.attr("gate"));
    if (const nb::object clamp = op.attr("clamp"); !clamp.is_none()) {
      result.clamp = {field<float>(clamp, "limit"), field<float>(clamp, "sharpness"),
                      field<float>(clamp, "offset")};
    }
    return result;
  }

  FeedForward feed_forward(nb::handle op) const {
    FeedForward result = block(op);
    result.output_gate = optional_weight<Vector>(op, "output_gate");
    return result;
  }

  RouteExperts route_experts(nb::handle op) const {
    const nb::object routing = op.attr("routing");
    return {
        block(op),
        is_text(op, "router") ? Linear{nullptr} : linear(op.attr("router")),
        {field<int>(routing, "top_k"),
         choice<RouteExperts::Scoring>(routing, "scoring", {"softmax", "sigmoid", "sqrtsoftplus"}),
         field<bool>(routing, "renormalize"), optional_weight<Vector>(routing, "selection_bias"),
         field<int>(routing, "groups"), field<int>(routing, "top_groups"),
         or_zero<float>(routing, "softcap"), optional_weight<Vector>(routing, "expert_scales"),
         optional_buffer(routing, "chosen")},
        optional_buffer(op, "router")};
  }

  Multiply multiply(nb::handle op) const {
    return {buffer(op, "target"),
            optional_buffer(op, "values"),
            optional_buffer(op, "gate"),
            is_text(op, "gate") ? nullptr : optional_weight<Vector>(op, "gate"),
            activation(op),
            field<float>(op, "scale"),
            field<bool>(op, "accumulate")};
  }

  MixStreams mix_streams(nb::handle op) const {
    return {buffer(op, "streams"),        buffer(op, "logits"),
            buffer(op, "target"),         optional_buffer(op, "openings"),
            weight<Vector>(op, "scales"), weight<Vector>(op, "biases"),
            field<float>(op, "epsilon"),  field<int>(op, "rounds")};
  }

  Convolution convolution(nb::handle source) const {
    return {weight<Vector>(source, "weight"), optional_weight<Vector>(source, "bias"),
            field<int>(source, "taps"), activation(source)};
  }

  Recur recur(nb::handle op) const {
    const nb::object each = op.attr("convolutions"), range = op.attr("step_range");
    return {buffer(op, "query"),
            buffer(op, "key"),
            buffer(op, "value"),
            buffer(op, "gate"),
            buffer(op, "step"),
            optional_buffer(op, "strength"),
            buffer(op, "target"),
            field<int>(op, "heads"),
            field<int>(op, "key_heads"),
            field<int>(op, "key_width"),
            field<int>(op, "value_width"),
            {convolution(each[0]), convolution(each[1]), convolution(each[2])},
            weight<Vector>(op, "rate"),
            weight<Vector>(op, "step_bias"),
            optional_weight<Vector>(op, "skip"),
            activation(op, "gate_activation"),
            norm(op),
            field<std::optional<float>>(op, "floor"),
            nb::cast<float>(range[0]),
            nb::cast<float>(range[1]),
            field<bool>(op, "is_tiled")};
  }

  Memory memory(nb::handle op) const {
    const auto found = memories_.find(field<std::string>(op, "memory"));
    require(found != memories_.end(), "an operation names an unknown memory");
    return found->second;
  }

  Remember remember(nb::handle op) {
    const nb::object cache = op.attr("cache");
    const int pool = pool_of(op), values = or_zero<int>(cache, "value_width");
    memories_[field<std::string>(op, "memory")] = {pool, layers_[pool]++};
    return {buffer(op, "key"),
            optional_buffer(op, "value"),
            {field<int>(cache, "kv_heads"), field<int>(cache, "key_width"), values, values == 0,
             or_zero<int>(cache, "window"), or_zero<int>(cache, "stride")},
            norm(op, "key_norm"),
            rotation(op),
            memory(op)};
  }

  Choose choose(nb::handle op) const {
    return {memory(op),
            buffer(op, "query"),
            optional_buffer(op, "weights"),
            buffer(op, "target"),
            field<int>(op, "heads"),
            field<int>(op, "count"),
            norm(op, "query_norm"),
            rotation(op),
            field<bool>(op, "adds_tail"),
            or_zero<int>(op, "block"),
            field<int>(op, "forced")};
  }

  AttendSparse attend_sparse(nb::handle op) const {
    std::vector<AttendSparse::Recall> recalls;
    for (nb::handle each : op.attr("recalls")) {
      recalls.push_back({memory(each), optional_buffer(each, "chosen"), field<int>(each, "group"),
                         field<int>(each, "lists")});
    }
    return {buffer(op, "query"),
            buffer(op, "target"),
            field<int>(op, "heads"),
            field<int>(op, "value_width"),
            field<float>(op, "scale"),
            recalls,
            rotation(op),
            norm(op, "query_norm"),
            optional_weight<Vector>(op, "sinks"),
            field<bool>(op, "rotates_back")};
  }

  Operation operation(nb::handle op) {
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
    if (kind == "Match") {
      return Match{buffer(op, "left"), buffer(op, "right"), buffer(op, "target"),
                   field<float>(op, "scale")};
    }
    if (kind == "Convolve") {
      return Convolve{buffer(op, "source"), buffer(op, "target"),
                      convolution(op.attr("convolution")), field<int>(op, "dilation"),
                      field<bool>(op, "accumulate")};
    }
    if (kind == "Average") {
      return Average{buffer(op, "source"),   optional_buffer(op, "gate"),
                     buffer(op, "target"),   optional_weight<Vector>(op, "bias"),
                     field<int>(op, "size"), field<bool>(op, "overlaps")};
    }
    if (kind == "Multiply") return multiply(op);
    if (kind == "MixStreams") return mix_streams(op);
    if (kind == "Recur") return recur(op);
    if (kind == "Remember") return remember(op);
    if (kind == "Choose") return choose(op);
    if (kind == "AttendSparse") return attend_sparse(op);
    if (kind == "Project") return project(op);
    if (kind == "Attend") return attend(op);
    if (kind == "FeedForward") return feed_forward(op);
    require(kind == "RouteExperts", "unknown operation");
    return route_experts(op);
  }

  const nb::dict& loaded_;
  nb::list caches_;
  std::map<std::string, const Buffer*> buffers_;
  std::map<std::string, Memory> memories_;
  std::map<int, int> layers_;  // Of each pool of entries, so far.
};

}  // namespace

Program translate_program(nb::handle program, const nb::dict& loaded) {
  return Translator(loaded).translate(program);
}

}  // namespace numadeck
