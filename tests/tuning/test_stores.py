import csv
import json
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from numadeck.errors import SettingsError, StorageError
from numadeck.protocol.runs import Run
from numadeck.records import profiles
from numadeck.records.history import History
from numadeck.records.history_export import export_runs
from numadeck.settings import Settings, WeightLayout
from tests.planning.machines import two_sockets
from tests.tuning.helpers import Listener, a_run

SAMPLES = Path(__file__).parent / "samples"
EVERYTHING = Settings(
    adapter="~/my adapter",
    model="~/Modèles/“a” b",
    task="generate",
    pooling="mean",
    draft="lookup",
    device="cuda:1",
    backend="torch",
    dtype="bf16",
    isa="avx2",
    compile="on",
    layout=WeightLayout(pad_gemm=True, transpose_head=False),
    memory_fraction=0.8,
    quant="q4_0",
    head_quant="bf16",
    calibrate=True,
    calibration="quick",
    calibration_text="~/notes é.txt",
    weight_budget=9 << 29,
    parallel=3,
    cache_tokens=1 << 20,
    kv="q8_0",
    context=2048,
    batch=128,
    threads=4,
    nodes=(0, 1),
    cpus=((0, 1), (900, 901)),
    placement="mirror",
    role_placement={"head": "split"},
    overcommit=True,
    cpu_experts="all",
    device_layers=0,
    kernels=False,
)
# Saves for ever, and prints each number once it is safe.
WRITER = """
import itertools, sys
from numadeck.settings import Settings
from numadeck.records.history import History
from numadeck.records.profiles import save_profile
from numadeck.protocol.runs import Run
for n in itertools.count(1):
    samples = {"kl": (0.5,) * 20_000}
    run = Run(f"{sys.argv[1]}-{n}", "bench", n, "m", False, Settings(), {}, "", "", {}, samples)
    History().save(run)
    save_profile("shared", Settings(model="m" * 20_000, context=n))
    print(n, flush=True)
"""


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def test_history_finds_filters_and_deletes():
    history = History()
    assert history.runs() == []
    runs = [a_run("aa1"), a_run("aa2", time_s=2.0, kind="tune", model="Big'); DROP TABLE runs;--")]
    for run in (*runs, runs[0]):
        history.save(run)
    assert history.runs() == runs[::-1]
    assert history.runs("tune") == history.runs(model="big')") == history.runs(limit=1) == runs[1:]
    assert history.runs(model="%") == []
    with pytest.raises(StorageError, match="More than one"):
        history.delete(["aa1", "aa"])
    history.delete(["AA2"])
    assert history.run("a") == runs[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "newer"),
        (lambda path: execute(path, "PRAGMA user_version = 0"), "another program"),
    ],
)
def test_a_spoilt_history_is_reported_and_left_intact(spoil, message):
    (history := History()).save(a_run())
    spoil(history.path)
    before = history.path.read_bytes()
    for use in (history.runs, lambda: history.save(a_run("new"))):
        with pytest.raises(StorageError, match=message):
            use()
    assert history.path.read_bytes() == before


def test_one_damaged_run_hides_no_other():
    (history := History()).save(a_run("good"))
    execute(history.path, "INSERT INTO runs VALUES ('bad', 'bench', 5, 'm', '{')")
    listener = Listener()
    assert [run.id for run in history.runs(monitor=listener)] == ["good"]
    assert "Run bad" in listener.warnings[0]
    history.delete(["bad"])


def test_killed_writers_that_share_the_stores_lose_nothing():
    profiles.save_profile("earlier", EVERYTHING)
    confirmed = set()
    for turn in range(4):
        writers = {
            name: subprocess.Popen([sys.executable, "-c", WRITER, name], stdout=subprocess.PIPE)
            for name in (f"a{turn}", f"b{turn}")
        }
        try:
            lines = {name: [w.stdout.readline() for _ in range(3)] for name, w in writers.items()}
            time.sleep(0.003 * turn)
        finally:
            for writer in writers.values():
                writer.kill()
        for name, writer in writers.items():
            with writer:
                confirmed |= {f"{name}-{int(line)}" for line in (*lines[name], *writer.stdout)}
            assert writer.returncode == -signal.SIGKILL
        assert confirmed <= {run.id for run in History().runs()}
        earlier, shared = profiles.list_profiles()
        assert earlier.profile.settings == EVERYTHING
        assert len(shared.profile.settings.model) == 20_000


def test_a_kill_in_the_middle_of_a_write_keeps_the_old_content():
    """The kernel itself kills the process, at the write that crosses a file size limit."""
    History().save(a_run())
    profiles.save_profile("shared", EVERYTHING)
    limit = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""
    for size, writer in [(40_000, WRITER), (1000, WRITER.replace("History().save", ""))]:
        command = [sys.executable, "-B", "-c", limit.format(size) + writer, "x"]
        assert subprocess.run(command, timeout=120).returncode == -signal.SIGXFSZ
        assert History().runs() == [a_run()]
        assert [entry.profile.settings for entry in profiles.list_profiles()] == [EVERYTHING]


def test_exports(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "＝1", 'é, "b";=1\nc']
    runs = [a_run(model=name, setup={name: name}, metrics={"delta": -1.5}) for name in names]
    export_runs(runs, tmp_path / "runs.JSON")
    assert (
        msgspec.convert(json.loads((tmp_path / "runs.JSON").read_bytes())["runs"], list[Run])
        == runs
    )
    export_runs(runs, tmp_path / "runs.csv")
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["model"] for row in rows] == [f"'{name}" for name in names[:-1]] + names[-1:]
    assert {row.pop("delta") for row in rows} == {"-1.5"}
    cells = [cell for row in rows for pair in row.items() for cell in pair]
    assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@＝"))]
    with pytest.raises(SettingsError, match="format"):
        export_runs(runs, tmp_path / "runs.xlsx")


def test_a_profile_keeps_every_setting():
    # These cannot be had together with calibration.
    spread = Settings(hosts=("me@a:2222", "[::1]"), host_layers=(3, 4), host_program="~/n")
    assert set(msgspec.to_builtins(EVERYTHING) | msgspec.to_builtins(spread)) == set(
        Settings.__struct_fields__
    )
    assert profiles.load_profile(profiles.save_profile("Café 2", spread)).settings == spread
    path = profiles.save_profile("Café 2", EVERYTHING, "a machine")
    expected = profiles.Profile("Café 2", EVERYTHING, "a machine")
    assert profiles.load_profile("café 2") == profiles.load_profile(path) == expected
    assert profiles.save_profile("CAFÉ 2", Settings()) == path
    with pytest.raises(StorageError, match="Did you mean Café 2"):
        profiles.load_profile("Cafe 2")
    profiles.delete_profile("café 2")
    assert profiles.list_profiles() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_profile_edited_on_windows(tmp_path, encoding):
    text = 'version = "1"\r\n[settings]\r\nModel = "Müller/très"\r\nHead-Quant = " Q8 "\r\n'
    (path := tmp_path / "p.TOML").write_bytes(text.encode(encoding))
    assert profiles.load_profile(path).settings == Settings("Müller/très", head_quant="q8_0")


@pytest.mark.parametrize("name", ["", "../up", ".hidden", "a\nb", "x" * 300, "a.toml"], ids=len)
def test_bad_profile_names(name):
    with pytest.raises(SettingsError):
        profiles.save_profile(name, Settings())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version = 1\n[settings\n", "line 2"),
        ("version = 2\n[future]\n", "newer"),
        ("", "no version"),
        ("version = 1\nquant = 'q4_0'\n[settings]\n", "quant is out of place"),
        ("version = 1\n[settings]\nqaunt = 'q4_0'\n", "Did you mean quant"),
    ],
)
def test_a_spoilt_profile_is_reported_and_left_intact(content, message):
    (path := profiles.save_profile("p", Settings())).write_text(content)
    for use in (profiles.load_profile, lambda name: profiles.save_profile(name, Settings())):
        with pytest.raises(StorageError, match=message):
            use("p")
    assert message in profiles.list_profiles()[0].problem
    assert path.read_text() == content


def test_a_profile_from_another_machine_says_what_does_not_apply():
    profile = profiles.Profile("big", EVERYTHING, "a server")
    settings, notes = profiles.adapt_profile(
        profile, two_sockets(), ["cpu", "cuda:0"], ["portable"]
    )
    reset = {"device": "auto", "memory_fraction": None, "isa": "auto", "cpus": ()}
    assert settings == msgspec.structs.replace(EVERYTHING, **reset)
    assert all(key in note and "a server" in note for key, note in zip(reset, notes, strict=True))
    at_home = profiles.Profile("home", Settings(device="cuda", nodes=(0, 1), threads=4))
    assert profiles.adapt_profile(at_home, two_sockets(), ["cuda:0"], []) == (at_home.settings, ())


def test_version_1_samples_still_open(tmp_path):
    """These files never change. A new version adds its own."""
    sample = profiles.load_profile(SAMPLES / "profile-1.toml").settings
    assert (sample.parallel, sample.cache_tokens) == (Settings().parallel, Settings().cache_tokens)
    later = "adapter", "parallel", "cache_tokens", "calibration", "calibration_text"
    later += "cpu_experts", "device_layers", "kernels"
    assert all(getattr(sample, name) == getattr(Settings(), name) for name in later)
    added = {name: getattr(EVERYTHING, name) for name in later}
    assert msgspec.structs.replace(sample, **added) == EVERYTHING
    history = History(tmp_path / "history.sqlite")
    history.path.write_bytes((SAMPLES / "history-1.sqlite").read_bytes())
    runs = history.runs()
    assert [run.kind for run in runs] == ["tune", "quality", "generate", "bench"]
    assert runs[0].tune.winner.decode_tps.value == runs[0].metrics["decode_tps"]
    exported = json.loads((SAMPLES / "export-1.json").read_bytes())
    assert msgspec.convert(exported["runs"], list[Run]) == runs
    history.save(a_run())
    assert len(history.runs()) == 5
