#pragma once

#include <nanobind/nanobind.h>

namespace numadeck {

void bind_sampling(nanobind::module_& module);

}  // namespace numadeck
