// Moves kRowTile rows between GGUF's row-by-row layout and panels.
#pragma once

#include "kernels/kernels.h"
#include "quant/formats.h"

namespace numadeck {

void interleave(const uint8_t* rows, const Panels& tile, const Kernels& kernels);
void deinterleave(const Panels& tile, uint8_t* rows, const Kernels& kernels);

// False if a block of these GGUF rows has an infinite or NaN scale.
bool has_finite_scales(Format format, const uint8_t* rows, size_t blocks);

}  // namespace numadeck
