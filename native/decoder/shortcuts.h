// Finds neighbouring operations that can skip copies, and barriers across nodes. No result changes.
#pragma once

#include <span>

#include "decoder/sequence_operations.h"

namespace numadeck {

using Results = std::span<const Buffer* const>;  // What is read after the last operation.

// For prepared operations and allocated pools.
void find_shortcuts(std::span<Operation> operations, const std::deque<PagePool>& pools,
                    Results results);

}  // namespace numadeck
