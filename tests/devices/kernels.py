"""Where the Triton kernels run in tests: on a GPU if there is one, else in Triton's interpreter."""

import os

import pytest

from numadeck.backends.torch import graphs, kernel_check
from numadeck.hardware import devices

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda:0"


@pytest.fixture
def kernels_on(monkeypatch):
    """For loads through the public interface. Returns the recordings that a stand-in has made."""
    recordings = []

    def record(recorder, work):
        """As a graph does, it sees new inputs only through the tensors that it was given."""
        recordings.append(results := work())
        addresses = dict(results)

        def replay():
            for name, values in work().items():
                addresses[name].copy_(values)
            return results

        return replay

    if IS_INTERPRETED:
        monkeypatch.setattr(devices, "_obstacle_to_kernels", lambda *_: "")
        monkeypatch.setattr(graphs, "graphs_available", lambda device: True)
        monkeypatch.setattr(graphs.Recorder, "record", record)
    return recordings


@pytest.fixture
def unchecked(monkeypatch):
    """The comparison at load would take the interpreter most of a test's time."""
    if IS_INTERPRETED:
        monkeypatch.setattr(kernel_check, "TRIAL_ROWS", ())
