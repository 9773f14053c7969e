#include "decoder/shortcuts.h"

namespace numadeck {
namespace {

enum class Use { none, reads, replaces };

Use use_of(const Buffer* buffer, const Buffer* source, const Buffer* target, bool accumulate) {
  if (buffer == source || (buffer == target && accumulate)) return Use::reads;
  return buffer == target ? Use::replaces : Use::none;
}

Use use_of(const Buffer* buffer, const Embed& op) {
  return use_of(buffer, nullptr, op.target, false);
}
Use use_of(const Buffer* buffer, const Normalize& op) {
  return use_of(buffer, op.source, op.target, op.accumulate);
}
Use use_of(const Buffer* buffer, const ProjectHeads& op) {
  return use_of(buffer, op.source, op.target, false);
}
Use use_of(const Buffer* buffer, const FeedForward& op) {
  return use_of(buffer, op.source, op.target, op.accumulate);
}
Use use_of(const Buffer* buffer, const RouteExperts& op) { return use_of(buffer, op.experts); }
Use use_of(const Buffer* buffer, const Attend& op) {
  if (buffer == op.key || buffer == op.value) return Use::reads;
  return use_of(buffer, op.query, op.target, false);
}
Use use_of(const Buffer* buffer, const Project& op) {
  const bool writes = std::ranges::count(op.outputs, buffer, &Project::Output::target) > 0;
  return use_of(buffer, op.source, writes ? buffer : nullptr, op.accumulate);
}

// Whether what `buffer` holds now is read by these operations, or after them.
bool is_needed(const Buffer* buffer, std::span<const Operation> later, const Buffer* result) {
  for (const Operation& operation : later) {
    const Use use = std::visit([&](const auto& op) { return use_of(buffer, op); }, operation);
    if (use != Use::none) return use == Use::reads;
  }
  return buffer == result;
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
                    const Buffer* result) {
  for (size_t at = 0; at < operations.size(); ++at) {
    Attend* attend = std::get_if<Attend>(&operations[at]);
    if (!attend) continue;
    const std::span<Operation> later = operations.subspan(at + 1);
    if (Project* before = at > 0 ? std::get_if<Project>(&operations[at - 1]) : nullptr) {
      before->stays_on_shard = feeds_own_heads(*before, *attend, pools[attend->pool]) &&
                               std::ranges::none_of(before->outputs, [&](const auto& output) {
                                 return is_needed(output.target, later, result);
                               });
    }
    const Project* after = later.empty() ? nullptr : std::get_if<Project>(&later[0]);
    if (after && after->source == attend->target && !after->norm &&
        !is_needed(attend->target, later.subspan(1), result)) {
      attend->reader = after;
    }
  }
}

}  // namespace numadeck
