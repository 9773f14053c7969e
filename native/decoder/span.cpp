#include "decoder/span.h"

#include "decoder/checks.h"

namespace numadeck {
namespace {

void check_pages(std::span<const Span> spans, const PagePool& pool, size_t index) {
  enum Use : uint8_t { kUnused, kRead, kWritten };
  std::vector<Use> uses(pool.pages(), kUnused);
  for (const Span& span : spans) {
    const std::vector<int>& pages = span.pages[index];
    const int tiles = ceil_div(span.position + span.tokens, kCacheTile);
    require(std::ssize(pages) >= tiles, "a span needs a page for each of its tiles");
    for (int tile = pool.shape().first_seen(span.position) / kCacheTile; tile < tiles; ++tile) {
      require(pages[tile] >= 0 && pages[tile] < pool.pages(), "a page lies outside its pool");
      const Use use = tile < span.position / kCacheTile ? kRead : kWritten;
      Use& earlier = uses[pages[tile]];
      require(earlier == kUnused || (earlier == kRead && use == kRead),
              "a page that is written needs to be used only once in the batch");
      earlier = use;
    }
  }
}

}  // namespace

std::vector<int> checked_positions(std::span<const Span> spans, const std::deque<PagePool>& pools,
                                   int context, int batch) {
  std::vector<int> positions;
  require(!spans.empty(), "the batch is empty");
  for (const Span& span : spans) {
    require(span.tokens >= 1 && span.tokens <= batch - std::ssize(positions),
            "a span is empty, or the batch too large");
    require(span.position >= 0 && span.position <= context - span.tokens,
            "the positions lie outside the context");
    require(span.pages.size() == pools.size(), "a span needs pages of each pool");
    for (int token = 0; token < span.tokens; ++token) positions.push_back(span.position + token);
  }
  for (size_t index = 0; index < pools.size(); ++index) check_pages(spans, pools[index], index);
  return positions;
}

void check_slots(std::span<const Span> spans, const StatePool& states) {
  if (states.is_empty()) return;
  const auto is_slot = [&](int slot) { return slot >= 0 && slot < states.slots(); };
  std::vector<bool> is_written(states.slots());
  for (const Span& span : spans) {
    require(is_slot(span.write_slot) && !is_written[span.write_slot],
            "a span needs a slot of its own to write");
    is_written[span.write_slot] = true;
  }
  for (const Span& span : spans) {
    require(span.position == 0 ? span.read_slot == kNoSlot
                               : is_slot(span.read_slot) && !is_written[span.read_slot],
            "a span past position 0, and no other, needs a slot to read that is not written");
  }
}

}  // namespace numadeck
