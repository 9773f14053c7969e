#pragma once

#include <nanobind/nanobind.h>

#include "decoder/decoder.h"

namespace numadeck {

// Translates a Python `Program`. `loaded` maps each weight's name to its Matrix or Vector.
Program translate_program(nanobind::handle program, const nanobind::dict& loaded);

}  // namespace numadeck
