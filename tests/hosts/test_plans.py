"""Plans for several machines that are described here, and what each machine fetches."""

import shutil
from itertools import combinations, pairwise

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.torch import save_file

from numadeck.backends.spread.fingerprint import fetch_the_same, take_fingerprint
from numadeck.errors import CheckpointError, SettingsError
from numadeck.formats import row_bytes
from numadeck.hardware.devices import resolve_device
from numadeck.loading.inspection import inspect_model
from numadeck.monitor import Monitor
from numadeck.planning.balancing import Stage, balance
from numadeck.planning.ceiling import Bandwidth, Link, decode_ceiling
from numadeck.planning.fit import credit_for
from numadeck.planning.machines import Machine
from numadeck.planning.review import review_plan
from numadeck.planning.spread_review import check_spread_fit
from numadeck.planning.spreading import SpreadPlanner
from numadeck.settings.parser import parse_settings
from tests.checkpoints.conftest import hub  # noqa: F401 (a fixture)
from tests.checkpoints.samples import write_json
from tests.devices.hardware import FakeProbe
from tests.planning.machines import two_sockets
from tests.planning.test_offload import LARGE, shape, speeds
from tests.support.tiny_models import tiny_model

LINKS = tuple(Link(a, b, 16, 1e11 if a == b else 4e10) for a in (0, 1) for b in (0, 1))
BANDWIDTH = Bandwidth(LINKS, 2e11)


def described(host, gibibytes, slowness=1, gpus=()):
    known = {"native on cpu": speeds(slowness / 2e11, BANDWIDTH), "torch on cuda:0": speeds(1e-12)}
    device = resolve_device(parse_settings({}), FakeProbe(cuda=list(gpus)))
    own = replace(known[f"{device.backend} on {device.name}"], beside=known)
    return Machine(host, two_sockets(16, gibibytes / 2), device, own)


def review(name, *machines, credit=None, **choices):
    hosts = [each.host for each in machines[:-1]]
    settings, home = parse_settings({"quant": "q4_0", "hosts": hosts} | choices), machines[-1]
    planned = *shape(name), settings, home.topology, home.device
    return review_plan(*planned, credit, machines=machines)


def layers(found):
    return [share.stop - share.start for share in found.plan.shares]


def test_a_model_too_large_for_any_machine_fits_them_together():
    machines = described("a", 256), described("b", 64, gpus=[LARGE]), described("", 128)
    found, program = review("671b-experts", *machines), shape("671b-experts")[1]
    assert found.fit.fits
    assert [(pool.host, pool.node, pool.device) for pool in found.fit.pools] == [
        ("a", 0, ""), ("a", 1, ""), ("b", 0, ""), ("b", 1, ""), ("b", None, "cuda:0"),
        ("", 0, ""), ("", 1, ""),
    ]  # fmt: skip
    assert [part.label for part in found.plan.parts] == ["CPU", "a", "b", "b cuda:0"]
    assert [each.host for each in found.plan.segments if each.start == 0] == ["a"]
    held = [each.name for share in found.plan.shares for each in share.plan.weights]
    assert sorted(held) == sorted(each.name for each in program.weights)
    for weight, planned in zip(program.weights, found.plan.weights, strict=True):
        if not weight.is_vector and weight.role != "router":
            size = weight.count * weight.rows * row_bytes(planned.format, weight.columns)
            assert size <= sum(planned.shard_bytes) <= 1.07 * size
    assert sum(each.size_bytes for each in found.holdings) == found.fit.cache_bytes
    assert "network that you trust" in found.warnings[0]


def test_layers_follow_speed_until_memory_runs_short():
    assert layers(review("70b-dense", described("a", 256), described("", 256))) == [41, 39]
    assert layers(review("70b-dense", described("a", 256, 3), described("", 256))) == [20, 60]
    short = review("70b-dense", described("a", 256, 3), described("", 16))
    assert short.fit.fits
    assert 26 <= layers(short)[1] <= 32
    assert (
        layers(review("70b-dense", described("a", 256, gpus=[LARGE]), described("", 256)))[0] > 48
    )


@pytest.mark.slow
def test_what_cannot_fit_names_its_machines_and_a_replaced_model_makes_room():
    full = review("70b-dense", described("a", 16), described("", 16))
    assert {text.partition(":")[0] for text in full.fit.problems} == {"a", "This machine"}
    loaded = review("70b-dense", described("a", 64), described("", 64))
    credit = credit_for(loaded.plan, {0: 1 << 40, 1: 1 << 40})
    assert review("70b-dense", described("a", 16), described("", 16), credit=credit).fit.fits
    uneven = review("70b-dense", described("a", 32), described("", 32), host_layers="78")
    assert "host_layers auto" in uneven.would_fit


@pytest.mark.parametrize(
    ("host", "home", "choices"),
    [
        (("a", 32, 1, [LARGE]), ("", 256, 3), {"quant": "bf16"}),
        (("a", 256), ("", 64, 1, [LARGE]), {"device_layers": "all"}),
        (("a", 32), ("", 256, 3), {"role_placement": "up=mirror,gate=mirror"}),
    ],
)
def test_a_share_whose_own_plan_overflows_gives_up_layers(host, home, choices):
    machines = described(*host), described(*home)
    (checkpoint, program), settings = (
        shape("70b-dense"),
        parse_settings({"quant": "q4_0"} | choices),
    )
    plan = SpreadPlanner(checkpoint, program, settings, machines).plan()
    assert check_spread_fit(plan, program, machines, None, None).problems == ()


def test_one_user_gains_no_speed():
    spread = review("70b-dense", described("a", 256), described("", 256))
    home = described("", 256)
    settings = parse_settings({"quant": "q4_0"})
    alone = review_plan(
        *shape("70b-dense"), settings, home.topology, home.device, speeds=home.speeds
    )
    ceilings = [decode_ceiling(e.plan, e.traffic, BANDWIDTH) for e in (spread, alone)]
    assert ceilings[0].tokens_per_second == pytest.approx(ceilings[1].tokens_per_second, rel=0.01)
    rates = [each.formats[-1].estimate.decode_tps for each in (spread, alone)]
    assert rates[0] == pytest.approx(rates[1], rel=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_no_other_division_has_a_quicker_slowest_machine(seed):
    random, count = np.random.default_rng(seed), 9
    sizes = random.integers(1, 9, count)

    def stage(room, slowness):
        return Stage(room, lambda a, b: sizes[a:b].sum(), lambda a, b: slowness * sizes[a:b].sum())

    stages = [stage(int(random.integers(25, 60)), random.uniform(1, 2)) for _ in range(3)]

    def slowest(stops):
        pairs = list(zip(stages, pairwise([0, *stops]), strict=True))
        fits = all(each.size(*own) <= each.room for each, own in pairs)
        return max(each.seconds(*own) for each, own in pairs) if fits else np.inf

    ways = [(a, b, count) for a, b in combinations(range(1, count), 2)]
    assert slowest(balance(stages, range(count + 1))) == pytest.approx(min(map(slowest, ways)))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"hosts": "-oProxyCommand=x"}, "different machines"),
        ({"hosts": "a;$(id)"}, "different machines"),
        ({"hosts": "a,a"}, "different machines"),
        ({"hosts": "a", "host_program": "-x"}, "path"),
        ({"hosts": "a,b", "host_layers": "3"}, "one for each host"),
        ({"hosts": "a", "host_layers": "0"}, "from 1"),
        ({"hosts": "a", "calibrate": True}, "only its own layers"),
    ],
)
def test_bad_settings_are_refused(values, words):
    with pytest.raises(SettingsError, match=words):
        parse_settings(values)


def test_layers_that_cannot_be_cut_so_are_refused():
    with pytest.raises(SettingsError, match="has 80 layers"):
        review("70b-dense", described("a", 256), described("", 256), host_layers="80")


def test_lists_are_read_as_people_type_them():
    settings = parse_settings({"hosts": "me@a:2222, [::1]", "host_layers": "3 4"})
    assert (settings.hosts, settings.host_layers) == (("me@a:2222", "[::1]"), (3, 4))


def first_layer(address):
    found = inspect_model(str(address), "auto", Monitor())
    return found.checkpoint, found.mapped.program.section(0, 1)


def test_other_values_and_another_config_are_found():
    model, name = tiny_model("mixtral"), "model.layers.0.self_attn.q_proj.weight"
    expected = take_fingerprint(*first_layer(model.path), Monitor())
    fetch_the_same(*first_layer(model.variant().path), expected, Monitor())
    tuned = model.variant(tensors=model.tensors | {name: model.tensors[name] * 1.01})
    with pytest.raises(CheckpointError, match=f"{name} holds other values"):
        fetch_the_same(*first_layer(tuned.path), expected, Monitor())
    changed = model.variant(config=model.config | {"rms_norm_eps": 0.1})
    with pytest.raises(CheckpointError, match="its config"):
        fetch_the_same(*first_layer(changed.path), expected, Monitor())


def test_a_machine_downloads_only_the_files_of_its_layers(hub):  # noqa: F811
    model, repo = tiny_model("llama"), hub.root / "acme/tiny"
    repo.mkdir(parents=True)
    shutil.copy(model.path / "config.json", repo)
    firsts = ("model.embed_tokens", "model.layers.0")
    owners = {
        name: f"model-0000{2 - name.startswith(firsts)}-of-00002.safetensors"
        for name in model.tensors
    }
    for file in set(owners.values()):
        save_file({n: t for n, t in model.tensors.items() if owners[n] == file}, repo / file)
    write_json(repo / "model.safetensors.index.json", {"weight_map": owners})

    checkpoint, section = first_layer("acme/tiny")
    expected = take_fingerprint(checkpoint, section, Monitor())
    assert expected.samples is None
    with pytest.raises(CheckpointError, match="revision"):
        fetch_the_same(checkpoint, section, replace(expected, revision="0" * 40), Monitor())
    fetch_the_same(checkpoint, section, expected, Monitor())
    assert [path.name for path in hub.cache.rglob("*.safetensors")] == [min(owners.values())]
