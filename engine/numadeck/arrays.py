"""Array types shared across the engine."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
TokenIds = NDArray[np.int32]
