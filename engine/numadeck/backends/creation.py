"""Starts the backend that a plan names, importing only that one."""

from numadeck.backends.backend import Backend, LoadRequest
from numadeck.monitor import Monitor


def create_backend(request: LoadRequest, monitor: Monitor) -> Backend:
    monitor.check()
    if request.plan.shares:
        from numadeck.backends.spread.backend import SpreadBackend
        from numadeck.backends.spread.circuit import Circuit

        return SpreadBackend(request, monitor, Circuit, create_backend)
    if request.plan.parts:
        from numadeck.backends.divided.backend import DividedBackend

        return DividedBackend(request, monitor)
    if request.plan.backend == "native":
        from numadeck.backends.native.backend import NativeBackend

        return NativeBackend(request, monitor)
    from numadeck.backends.torch.backend import TorchBackend

    return TorchBackend(request, monitor)
