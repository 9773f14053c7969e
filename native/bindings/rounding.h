#pragma once

#include <nanobind/nanobind.h>

namespace numadeck {

void bind_rounding(nanobind::module_& module);

}  // namespace numadeck
