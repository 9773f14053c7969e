// Finds neighbouring operations that can skip copies, and barriers across nodes. No result changes.
#pragma once

#include <span>

#include "decoder/operations.h"

namespace numadeck {

// For prepared operations and allocated pools. The caller reads `result` after the last operation.
void find_shortcuts(std::span<Operation> operations, const std::deque<PagePool>& pools,
                    const Buffer* result);

}  // namespace numadeck
