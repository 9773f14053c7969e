#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace numadeck {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this build has and this CPU runs, fastest first.
const std::vector<InstructionSet>& supported_instruction_sets();

// Throws std::invalid_argument for one that is not supported.
const Kernels& kernels_for(const std::string& name);

}  // namespace numadeck
