import pytest

from numadeck.architectures.mapping import map_checkpoint
from numadeck.architectures.operations import RouteExperts
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.hardware.devices import ResolvedDevice
from numadeck.monitor import Monitor
from numadeck.planning.review import review_plan
from numadeck.settings import Settings
from tests.planning.machines import FakeNode, cores, machine
from tests.support.tiny_cases import FAMILY_CASES
from tests.support.tiny_models import tiny_model

UNEQUAL = machine({0: FakeNode(cores(0, 5), 8), 1: FakeNode(cores(5, 2), 8)})


@pytest.mark.parametrize("name", FAMILY_CASES)
def test_a_token_reads_the_active_matrices_of_every_family(name):
    checkpoint = open_checkpoint(str(tiny_model(name).path), Monitor())
    mapped = map_checkpoint(checkpoint)
    program, settings = mapped.program, Settings(quant="fp32")
    review = review_plan(checkpoint, program, settings, UNEQUAL, ResolvedDevice())
    assert review.fit.fits
    looked_up = sum(
        weight.parameters
        for weight in program.weights
        if weight.role == "embedding" and weight is not program.head.linear.weight
    )
    routed = (op.router for op in program.operations if isinstance(op, RouteExperts))
    routers = sum(each.weight.parameters for each in routed if not isinstance(each, str))
    expected = 4 * (mapped.summary.active_parameters - looked_up + routers)  # Each shard routes.
    # Vectors are padded, and read by both shards.
    vectors = sum(4 * weight.parameters + 128 for weight in program.weights if weight.is_vector)
    assert expected <= review.traffic.weight_bytes <= expected + 2 * vectors
