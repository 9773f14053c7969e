#pragma once

#include <deque>
#include <span>
#include <vector>

#include "decoder/page_pool.h"
#include "decoder/state_pool.h"

namespace numadeck {

// Consecutive positions of one sequence. A batch's rows are its spans' tokens, end to end.
struct Span {
  int tokens;
  int position;                         // Of the first token.
  std::vector<std::vector<int>> pages;  // By pool, the page of each tile from position 0 on.
  int read_slot = kNoSlot, write_slot = kNoSlot;
};

// Refuses spans that would reach outside the pools, or write a page that is used elsewhere in the
// batch. Returns the position of each row.
std::vector<int> checked_positions(std::span<const Span> spans, const std::deque<PagePool>& pools,
                                   int context, int batch);
// The same for slots.
void check_slots(std::span<const Span> spans, const StatePool& states);

}  // namespace numadeck
