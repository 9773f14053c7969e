#define NUMADECK_LANES 4
#include "sampling/vector_passes.h"

namespace numadeck::sampling {
const Passes kPortablePasses = kPasses;
}
