// The values that the 16 codes of the table formats stand for.
#pragma once

namespace numadeck {

// iq4_nl's and iq4_xs's, which lie closest together around zero.
inline constexpr int kCurveLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
// Twice the 4-bit floats of mxfp4 and nvfp4, whose scales count half.
inline constexpr int kFloat4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

}  // namespace numadeck
