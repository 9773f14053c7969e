// q2_k and q3_k with their factors multiplied into their bytes, which is exact. A four-byte dot
// product is as quick on wide bytes as on narrow ones, and one run then does the work of two.
#pragma once

#include "kernels/shared/super_blocks.h"

namespace numadeck {
namespace {

template <class B>
struct Folded : B {
  static constexpr int kTop = B::kZero ? 255 : 15 * B::kTop, kZero = B::kZero ? 128 : 0;
  static constexpr int kParts = 1;

  void factors() const = delete;
  // Two bytes are multiplied at once, since neither result leaves its byte. q3_k's products run
  // from -124 to 128, so they are negated.
  NUMADECK_INLINE Words word(int k) const {
    using Pairs = uint16_t __attribute__((vector_size(sizeof(Words))));
    const Pairs factor = bits_as<Pairs>(doubled_short(B::factors(), k / 4));
    const Pairs products = bits_as<Pairs>(B::word(k)) * factor;
    if constexpr (kZero == 0) return bits_as<Words>(products);
    return bits_as<Words>(factor * (B::kZero * 0x0101) + kZero * 0x0101 - products);
  }
  NUMADECK_INLINE Floats scale(int) const { return kZero ? -B::unit() : B::unit(); }
  NUMADECK_INLINE Floats offset(int run) const { return offset_of<B>(*this, run); }
};

template <Format kFormat>
auto choose_block() {
  if constexpr (kUnsignedInt8 && (kFormat == Format::q2_k || kFormat == Format::q3_k)) {
    return Folded<Block<kFormat>>{};
  } else {
    return Block<kFormat>{};
  }
}

// A format's blocks as products take them.
template <Format kFormat>
using Multiplied = decltype(choose_block<kFormat>());

}  // namespace
}  // namespace numadeck
