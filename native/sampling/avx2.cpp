#define NUMADECK_LANES 8
#include "sampling/vector_passes.h"

namespace numadeck::sampling {
const Passes kAvx2Passes = kPasses;
}
