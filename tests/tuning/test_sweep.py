import pytest
from msgspec.structs import replace

from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.planning.ceiling import Bandwidth, Link
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.sweep_report import Point, SweepReport, SweepRequest, parse_axis
from numadeck.records.history import History
from numadeck.tuning import rig
from numadeck.tuning.recording import Recorder
from numadeck.tuning.sweep import itinerary, sweep

BRIEF = Workload(4, 2, repeats=2)
BANDWIDTH = Bandwidth((Link(0, 0, 1, 1e10),), 1e10)


def swept(settings, *axes, monitor=None, on_update=lambda report: None):
    request, monitor = SweepRequest(tuple(map(parse_axis, axes)), BRIEF), monitor or Monitor()
    return sweep(settings, request, BANDWIDTH, Recorder(monitor), monitor, on_update)


@pytest.fixture
def loads(monkeypatch):
    seen, load = [], rig.load_prepared

    def counting(prepared, *others):
        seen.append(prepared.preview.settings)
        return load(prepared, *others)

    monkeypatch.setattr(rig, "load_prepared", counting)
    return seen


def test_two_axes_make_curves_with_the_fewest_loads_and_join_the_history(tiny, loads):
    report = swept(tiny, " Quant = q8_0, q4_0", "depth=300,0")
    assert [each.quant for each in loads] == ["q8_0", "q4_0"]
    shallow, deep = report.curves("decode_tps")
    assert (shallow.name, len(shallow.spots)) == ("depth 0", 2)
    assert shallow.spots[1].ceiling > shallow.spots[0].ceiling > deep.spots[0].ceiling
    [run] = History().runs("sweep")
    assert (run.sweep, run.proof.proven) == (report, True)


def test_a_setting_that_no_plan_shows_still_reloads(tiny, loads):
    report = swept(tiny, "isa=auto,portable", "draft=auto,lookup")
    assert len({(each.isa, each.draft) for each in loads}) == 4
    assert all(point.decode_tps.value > 0 for point in report.points)


def test_a_point_that_cannot_run_is_noted_and_the_rest_go_on(tiny):
    first, second = swept(replace(tiny, threads=None), "nodes=63|0,0", "users=3").points
    assert (first.decode_tps, "63" in first.note) == (None, True)
    assert second.decode_tps.value > 0


def test_a_varied_parallel_is_not_raised_to_seat_the_users(tiny):
    stops = itinerary(tiny, SweepRequest((parse_axis("parallel=2,16"),), Workload(users=4)))
    assert [(each.settings.parallel, each.workload.users) for each in stops] == [(2, 2), (16, 4)]


def test_a_cancel_keeps_the_points(tiny):
    monitor = Monitor()
    report = swept(tiny, "users=1,2,4", monitor=monitor, on_update=lambda _: monitor.cancel())
    assert (report.outcome, len(report.points)) == ("cancelled", 1)
    assert History().runs()[0].sweep == report


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (["colour=red"], "cannot be varied"),
        (["threads"], "no usable values"),
        (["threads=1,many"], "many"),
        (["depth=-1"], "depth cannot be"),
        (["users=0"], "below 1"),
        (["users=1", "users=2"], "two different"),
        (["users=1", "depth=2", "batch=3"], "two different"),
        (["depth=" + ",".join(map(str, range(300)))], "300 points"),
        (["draft=lookup", "depth=9"], "empty cache"),
    ],
)
def test_wrong_axes_are_refused_before_any_load(tiny, loads, axes, cause):
    with pytest.raises(SettingsError, match=cause):
        swept(tiny, *axes)
    assert loads == []


@pytest.mark.parametrize(
    ("rates", "knee"),
    [
        ((10, 19, 36, 39, 38), 2),
        ((50, 49, 47, 30, 15), 2),
        ((10, 20, 40, 80, 160), None),
        ((50, 48, 51, 47, 44), None),
    ],
)
def test_the_knee(rates, knee):
    axis = parse_axis("threads=1,2,4,8,16")
    points = tuple(Point((v,), Estimate(r, 1)) for v, r in zip(axis.values, rates, strict=True))
    [curve] = SweepReport(SweepRequest((axis,)), "", points, "complete").curves("decode_tps")
    assert (curve.knee and curve.knee.place) == knee
