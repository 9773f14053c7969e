#include "kernels/neon/operations.h"
#include "kernels/shared/table.h"

namespace numadeck {
extern const Kernels kNeonDotprodKernels = kTable;
}
