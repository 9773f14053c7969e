#include "decoder/shortcuts.h"

namespace numadeck {
namespace {

enum class Use { none, reads, replaces };

using Buffers = std::initializer_list<const Buffer*>;

Use use_of(const Buffer* buffer, Buffers sources, const Buffer* target, bool accumulate = false) {
  if (std::ranges::count(sources, buffer) > 0 || (buffer == target && accumulate))
    return Use::reads;
  return buffer == target ? Use::replaces : Use::none;
}

Use use_of(const Buffer* buffer, const Embed& op) { return use_of(buffer, {}, op.target); }
Use use_of(const Buffer* buffer, const Normalize& op) {
  return use_of(buffer, {op.source}, op.target, op.accumulate);
}
Use use_of(const Buffer* buffer, const Multiply& op) {
  return use_of(buffer, {op.values, op.gate}, op.target, op.accumulate);
}
Use use_of(const Buffer* buffer, const Match& op) {
  return use_of(buffer, {op.left, op.right}, op.target);
}
Use use_of(const Buffer* buffer, const MixStreams& op) {
  return use_of(buffer, {op.streams, op.logits}, op.target);
}
Use use_of(const Buffer* buffer, const ProjectHeads& op) {
  return use_of(buffer, {op.source}, op.target);
}
Use use_of(const Buffer* buffer, const FeedForward& op) {
  return use_of(buffer, {op.source}, op.target, op.accumulate);
}
Use use_of(const Buffer* buffer, const RouteExperts& op) {
  return use_of(buffer, {op.experts.source, op.logits, op.routing.chosen}, op.experts.target,
                op.experts.accumulate);
}
Use use_of(const Buffer* buffer, const Attend& op) {
  return use_of(buffer, {op.query, op.key, op.value}, op.target);
}
Use use_of(const Buffer* buffer, const Project& op) {
  const bool writes = std::ranges::count(op.outputs, buffer, &Project::Output::target) > 0;
  return use_of(buffer, {op.source}, writes ? buffer : nullptr, op.accumulate);
}
Use use_of(const Buffer* buffer, const Convolve& op) {
  return use_of(buffer, {op.source}, op.target, op.accumulate);
}
Use use_of(const Buffer* buffer, const Recur& op) {
  return use_of(buffer, {op.query, op.key, op.value, op.gate, op.steps, op.strength}, op.target);
}
Use use_of(const Buffer* buffer, const Average& op) {
  return use_of(buffer, {op.source, op.gate}, op.target);
}
Use use_of(const Buffer* buffer, const Remember& op) {
  return use_of(buffer, {op.key, op.value}, nullptr);
}
Use use_of(const Buffer* buffer, const Choose& op) {
  return use_of(buffer, {op.query, op.weights}, op.target);
}
Use use_of(const Buffer* buffer, const AttendSparse& op) {
  const bool lists = std::ranges::count(op.recalls, buffer, &AttendSparse::Recall::chosen) > 0;
  return use_of(buffer, {op.query, lists ? buffer : nullptr}, op.target);
}

// Whether what `buffer` holds now is read by these operations, or after them.
bool is_needed(const Buffer* buffer, std::span<const Operation> later, Results results) {
  for (const Operation& operation : later) {
    const Use use = std::visit([&](const auto& op) { return use_of(buffer, op); }, operation);
    if (use != Use::none) return use == Use::reads;
  }
  return std::ranges::count(results, buffer) > 0;
}

// The first of the later operations, if it is a plain projection and alone reads `target`.
const Project* only_reader(const Buffer* target, std::span<const Operation> later,
                           Results results) {
  const Project* next = later.empty() ? nullptr : std::get_if<Project>(&later[0]);
  const bool reads = next && next->source == target && !next->norm;
  return reads && !is_needed(target, later.subspan(1), results) ? next : nullptr;
}

// Whether each KV head's rows of `matrix` are computed by the shard that keeps the head.
bool follows_heads(const Matrix& matrix, const PagePool& pool) {
  const int heads = pool.shape().kv_heads, rows = matrix.rows / heads;
  for (int head = 0; head < heads; ++head) {
    const int owner = pool.owner(0, head);
    if (head * rows < matrix.row_bounds[owner] ||
        (head + 1) * rows > matrix.row_bounds[owner + 1]) {
      return false;
    }
  }
  return true;
}

bool feeds_own_heads(const Project& project, const Attend& attend, const PagePool& pool) {
  const auto feeds = [&](const Project::Output& output) {
    const Buffer* target = output.target;
    return (target == attend.query || target == attend.key || target == attend.value) &&
           target != attend.target && follows_heads(*output.linear.weight, pool);
  };
  // One shard may finish attending while another still reads the projection's source.
  return pool.keeps_heads_whole() && attend.target != project.source &&
         std::ranges::all_of(project.outputs, feeds);
}

}  // namespace

void find_shortcuts(std::span<Operation> operations, const std::deque<PagePool>& pools,
                    Results results) {
  for (size_t at = 0; at < operations.size(); ++at) {
    const std::span<Operation> later = operations.subspan(at + 1);
    if (Recur* recur = std::get_if<Recur>(&operations[at])) {
      recur->reader = only_reader(recur->target, later, results);
    }
    Attend* attend = std::get_if<Attend>(&operations[at]);
    if (!attend) continue;
    if (Project* before = at > 0 ? std::get_if<Project>(&operations[at - 1]) : nullptr) {
      before->stays_on_shard = feeds_own_heads(*before, *attend, pools[attend->pool]) &&
                               std::ranges::none_of(before->outputs, [&](const auto& output) {
                                 return is_needed(output.target, later, results);
                               });
    }
    attend->reader = only_reader(attend->target, later, results);
  }
}

}  // namespace numadeck
