// Builds every kernel from what an instruction set defines before including this file:
//
//   multiply_add, load_fp16, store_fp16, load_uint16, load_int8, store_int8
//   Int8Dot                         sums of four byte products a lane; see also recipe.h
//   shuffle_bytes                   picks bytes within each run of 16
//   pick_of_64                      optional: looks up 16-bit values; see codebook_blocks.h
//   kUnsignedInt8                   whether Int8Dot wants its weights plus 128
//   kQuantizedPanels, kQuantizedTokens, kFloatTokens, kFloatSums   tile sizes for its registers
//   kPrefetchStreams                how many places in memory decoding fetches from at once
#pragma once

#include "kernels/shared/attention.h"
#include "kernels/shared/elementwise.h"
#include "kernels/shared/encode.h"
#include "kernels/shared/matmul.h"
#include "kernels/shared/recurrence.h"

namespace numadeck {
namespace {

constexpr Kernels kTable{
    .lanes = kLanes,
    .unsigned_int8 = kUnsignedInt8,
    .widen = widen,
    .encode_row = encode_row,
    .fit_row = fit_row,
    .round_row = round_row,
    .feed_back = feed_back,
    .decode_row = decode_row,
    .quantize_input = quantize_input,
    .multiply = multiply,
    .multiply_columns = multiply_columns,
    .measure_row = measure_row,
    .normalize = normalize,
    .activate = activate,
    .clamp = clamp,
    .scale_add = scale_add,
    .dot = dot,
    .rotate = rotate,
    .convolve = convolve,
    .update_state = update_state,
    .store_entry = store_entry,
    .load_entry = load_entry,
    .store_position = store_position,
    .attend_tile = attend_tile,
    .merge_partial = merge_partial,
    .read_all = read_all,
};

}  // namespace
}  // namespace numadeck
