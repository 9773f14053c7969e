"""How fast the host and the accelerators read their memory."""

from collections.abc import Iterable

from msgspec.structs import replace

from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.errors import FitError
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.ceiling import Bandwidth


def measure_bandwidth(devices: Iterable[str], monitor: Monitor) -> Bandwidth:
    """The host is always measured. Only an accelerator among `devices` imports torch."""
    bandwidth = probe_bandwidth(read_topology(), monitor)
    if not (accelerators := sorted(set(devices) - {"cpu"})):
        return bandwidth
    from numadeck.backends.torch.bandwidth import read_rate

    return replace(bandwidth, devices={name: read_rate(name) for name in accelerators})


def bandwidth_if_possible(devices: Iterable[str], monitor: Monitor) -> Bandwidth | None:
    """For work that only compares itself with the limit."""
    try:
        return measure_bandwidth(devices, monitor)
    except FitError as error:
        monitor.warn(f"The limit of memory is not known. {error.cause}")
        return None
