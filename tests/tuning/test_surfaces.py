"""The workbench through the engine process, the command line and Python."""

import csv

import pytest
from msgspec.structs import replace

import numadeck
from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.client import EngineClient
from numadeck.protocol.race_report import Entrant
from numadeck.protocol.tune_report import TuneRequest
from numadeck.records.history import History
from numadeck.records.profiles import load_profile, save_profile
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling
from tests.cli.test_commands import cli, report  # noqa: F401
from tests.service.waiting import only, until, until_result

# ruff: noqa: F811 (the imported fixtures)

SECRET = "xylophone marmalade"


@pytest.fixture
def client():
    with EngineClient(cancel_grace_s=60) as started:
        yield started


def test_every_run_is_recorded_without_its_text(client, tiny):
    seen = []
    client.call(commands.Load(tiny), seen.append)
    bench = client.call(commands.Bench(Workload(8, 4)), seen.append).report
    sampling = Sampling(max_tokens=24, temperature=0)
    reply = client.call(commands.Generate(SECRET, sampling), seen.append)
    quality = client.call(commands.MeasureQuality(tiny, SECRET, SECRET), seen.append).report
    runs = History().runs()[::-1]
    assert runs == [event.run for event in only(seen, events.RunRecorded)]
    assert [(run.kind, run.settings, run.version) for run in runs] == [
        (kind, tiny, numadeck.__version__) for kind in ("bench", "generate", "quality")
    ]
    assert runs[0].samples["decode_tps"] == pytest.approx(bench.decode_samples, rel=1e-5)
    assert runs[1].metrics["generated_tokens"] == reply.stats.generated_tokens
    assert len(runs[1].samples["decode_tps"]) == -(-(reply.stats.generated_tokens - 1) // 4)
    assert runs[2].metrics["kl"] == quality.kl.value
    stored = History().path.read_bytes()
    assert b"xylo" not in stored
    assert reply.text.encode() not in stored


def test_tune_reports_live_and_a_cancel_keeps_its_trials(client, tiny):
    client.call(commands.Load(tiny))
    search = client.send(commands.Tune(tiny, TuneRequest(budget_s=3600)))
    seen = until(client, lambda event: isinstance(event, events.TuneUpdated))
    client.cancel(search)
    final = until_result(client, search)[-1].report
    assert only(seen, events.ModelUnloaded)
    assert (final.outcome, final.trials[0]) == ("cancelled", seen[-1].report.trials[0])
    assert [run.tune for run in History().runs()] == [final]
    assert (
        client.call(commands.Load(final.winner.settings)).preview.settings == final.winner.settings
    )


def test_a_race_records_what_each_format_really_says(client, tiny):
    seen = []
    entrants = [Entrant(quant, replace(tiny, quant=quant)) for quant in ("fp32", "q4_0")]
    entrants.insert(1, Entrant("absent", replace(tiny, nodes=(63,))))
    lanes = client.call(commands.RecordRace(tuple(entrants), "Hi", 6), seen.append).lanes
    assert "absent is left out" in only(seen, events.Warned)[0].text
    assert list(lanes) == [event.lane for event in only(seen, events.LaneRecorded)]
    assert lanes[0].weight_bytes > 2 * lanes[1].weight_bytes
    for lane in lanes:
        with numadeck.load(tiny.model, device="cpu", threads=1, quant=lane.name) as model:
            pieces = model.chat([{"role": "user", "content": "Hi"}], max_tokens=12, temperature=0)
            assert [each.text for each in lane.moments] == [piece.text for piece in pieces]
        times = [each.time_s for each in lane.moments]
        assert times == sorted(set(times))
        assert lane.moments[-1].tokens == lane.stats.generated_tokens


def test_quality_command(cli, report, tiny, tmp_path):
    (path := tmp_path / "[b]é.txt").write_bytes("Un café, s'il vous plaît.\r\n".encode("utf-16"))
    command = "quality", tiny.model, "--quant", "q4_0", "--threads", 1, "--text", path
    found = report(*command)
    assert "".join(token["text"] for token in found["tokens"]) == "Un café, s'il vous plaît.\n"
    assert min(found["kl"], found["kl_error"], found["top1"], found["perplexity"]) > 0
    shown = cli(*command, "--layers").out
    assert all(part in shown for part in (f"{found['kl']:.5f}", "[b]é.txt", "Error by layer"))


def test_tune_profiles_and_history_commands(cli, report, tiny, tmp_path):
    tuned = report(
        "tune", tiny.model, "--budget", 0.001, "--threads", 1, "--kv", "q8", "--save", "p"
    )
    assert tuned["runs"] == [tuned["best"]]
    assert load_profile("p").settings == Settings(tiny.model, kv="q8_0", threads=1)
    setup = report("bench", "--profile", "p", "--quant", "q4_0", "--prefill", 4, "--decode", 2)[
        "setup"
    ]
    assert (setup["kv"], setup["quant"]) == ("q8_0", "q4_0")
    report("run", "--profile", "P", "--prompt", "Hi", "--max-tokens", 2)
    ids = [run["id"] for run in report("history")["runs"]]
    assert all(id[:8] in cli("history").out and id[:8] in cli("history", *ids).out for id in ids)
    assert cli("history", "--export", tmp_path / "runs.csv").status == 0
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        assert [row["kind"] for row in csv.DictReader(file)] == [
            "generate",
            "bench",
            "tune",
            "trial",
        ]
    assert cli("history", ids[0][:8], "--delete").status == 0
    assert [run["id"] for run in report("history", "--kind", "Tune")["runs"]] == ids[2:]
    assert report("profiles", "save", "q", "--profile", "p", "--kv", "auto")["settings"] == {
        "model": tiny.model,
        "threads": 1,
    }
    assert cli("profiles", "delete", "p").status == 0
    assert [each["name"] for each in report("profiles")["profiles"]] == ["q"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("bench", 2, "No model"),
        ("bench --profile absent", 1, "no profile"),
        ("tune random:small --budget 0", 2, "budget"),
        ("tune random:small --goal speed", 2, "decode, prefill, memory"),
        ("tune random:small --save a/b", 2, "cannot be called"),
        ("tune random:small --memory-cap 1MB", 1, "No trial fitted"),
        ("history --delete", 2, "ids"),
        ("history 12345", 1, "No run"),
        ("profiles show", 2, "name"),
    ],
)
def test_refusals(cli, arguments, status, message):
    done = cli(*arguments.split())
    assert done.status == status
    assert message in done.err


def test_a_damaged_history_costs_a_run_only_a_warning(cli):
    History().path.parent.mkdir(parents=True)
    History().path.write_text("ruined" * 100)
    done = cli("bench", "random:small", "--threads", 1, "--prefill", 0, "--decode", 1)
    assert (done.status, "not in the history" in done.err) == (0, True)
    assert "random weights" in done.out


def test_python_loads_a_profile_from_another_machine(tiny, caplog):
    save_profile("far", Settings(tiny.model, device="cpu", context=64, nodes=(77,), threads=999))
    with numadeck.load(profile="far", threads=1) as model:
        assert model.context == 64
    [note] = caplog.messages
    assert "node 77 is not available" in note
