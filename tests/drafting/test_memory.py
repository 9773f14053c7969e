"""A draft's memory is planned with the model's, before anything loads."""

import pytest
from msgspec.structs import replace

from numadeck.errors import FitError
from numadeck.hardware.topology import read_topology
from numadeck.loading import inspection
from numadeck.monitor import Monitor
from numadeck.planning.fit import credit_for
from numadeck.runtime.starting import prepare
from numadeck.settings import Settings
from tests.support.tiny_models import tiny_model


@pytest.fixture
def plain():
    return Settings(str(tiny_model(tokenizer=True).path), device="cpu", threads=1, context=32)


def review(settings, **changes):
    return prepare(replace(settings, **changes), Monitor()).preview.review


def test_a_model_that_drafts_for_itself_needs_and_frees_twice_as_much(plain):
    alone, both = review(plain), review(plain, draft=plain.model)
    assert [pool.needed_bytes for pool in both.fit.pools] == [
        2 * pool.needed_bytes for pool in alone.fit.pools
    ]
    assert review(plain, draft="lookup").fit.peak_bytes == alone.fit.peak_bytes
    resident = {pool.node: 1 << 40 for pool in both.fit.pools}
    freed = credit_for(both.plan, resident, both.draft).node_bytes
    assert freed == {pool.node: pool.needed_bytes for pool in both.fit.pools}


def test_a_draft_that_does_not_fit_is_refused_before_the_model_loads(plain, monkeypatch):
    topology = read_topology()
    limits = replace(topology.limits, memory_headroom_bytes=review(plain).fit.peak_bytes)
    monkeypatch.setattr(inspection, "read_topology", lambda: replace(topology, limits=limits))
    assert review(plain).fit.fits
    with pytest.raises(FitError, match="cgroup"):
        review(plain, draft=plain.model)
