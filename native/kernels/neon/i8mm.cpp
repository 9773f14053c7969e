#include "kernels/neon/operations.h"

namespace numadeck {
namespace {

// One instruction multiplies eight columns of two tokens by those of two rows.
#define NUMADECK_HAS_PAIRED_DOTS
template <class R, class Source, int kPanels, int kTokens>
NUMADECK_INLINE void paired_dots(const Source (&weights)[kPanels],
                                 const ActivationBlock* const (&inputs)[kTokens], int part,
                                 Ints (&dots)[kTokens][kPanels]) {
  constexpr int kWords = 8 / R::kParts;
  int32x4_t upper_rows[kTokens / 2][kPanels] = {}, lower_rows[kTokens / 2][kPanels] = {};
  NUMADECK_UNROLL
  for (int step = 0; step < kWords; step += 2) {
    const int k = part * kWords + step;
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const Words left = weights[p].word(k), right = weights[p].word(k + 1);
      const int8x16_t upper = vreinterpretq_s8_u32(vzip1q_u32(left, right));
      const int8x16_t lower = vreinterpretq_s8_u32(vzip2q_u32(left, right));
      NUMADECK_UNROLL
      for (int t = 0; t < kTokens; t += 2) {
        const int8x16_t pair =
            vcombine_s8(vld1_s8(inputs[t]->values + 4 * k), vld1_s8(inputs[t + 1]->values + 4 * k));
        upper_rows[t / 2][p] = vmmlaq_s32(upper_rows[t / 2][p], pair, upper);
        lower_rows[t / 2][p] = vmmlaq_s32(lower_rows[t / 2][p], pair, lower);
      }
    }
  }
  NUMADECK_UNROLL
  for (int t = 0; t < kTokens; t += 2) {
    NUMADECK_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const int32x4_t upper = upper_rows[t / 2][p], lower = lower_rows[t / 2][p];
      dots[t][p] = vcombine_s32(vget_low_s32(upper), vget_low_s32(lower));
      dots[t + 1][p] = vcombine_s32(vget_high_s32(upper), vget_high_s32(lower));
      dots[t][p] += R::start(*inputs[t]);
      dots[t + 1][p] += R::start(*inputs[t + 1]);
    }
  }
}

}  // namespace
}  // namespace numadeck

#include "kernels/shared/table.h"

namespace numadeck {
extern const Kernels kNeonI8mmKernels = kTable;
}
