"""Downloads from a hub that misbehaves or changes, onto file systems that lack something."""

import errno
import fcntl
import hashlib
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import huggingface_hub
import pytest
from huggingface_hub.utils import WeakFileLock

from numadeck.checkpoints.addresses import HubAddress
from numadeck.checkpoints.hub import background, client
from numadeck.checkpoints.hub.repository import open_repository
from numadeck.errors import CancelledError, CheckpointError
from numadeck.monitor import Monitor, WarningCollector
from tests.checkpoints.local_hub import COMMIT, HANG_UP, SIGN_IN_PAGE

NAME = "q8.gguf"
DATA = random.Random(0).randbytes(4_200_000)
HASH = hashlib.sha256(DATA).hexdigest()
CONFIG = b'{"model_type": "llama"}'


@pytest.fixture(autouse=True)
def repo(hub, monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", 0.001)
    folder = hub.root / "acme/tiny"
    folder.mkdir(parents=True)
    (folder / NAME).write_bytes(DATA)
    (folder / "config.json").write_bytes(CONFIG)
    return folder


@pytest.fixture
def blobs(hub):
    folder = hub.cache / "models--acme--tiny/blobs"
    folder.mkdir(parents=True)
    return folder


class Watcher(Monitor):
    """Calls `act` when the work reaches a stage."""

    def __init__(self, stage, act=None):
        super().__init__()
        self.stage, self.act = stage, act or self.cancel

    def progress(self, stage, done, total, unit="bytes"):
        if stage.startswith(self.stage):
            self.act()


def files_of(name=None, monitor=None, repo="acme/tiny"):
    return open_repository(HubAddress(repo, file=name), lambda _: False, monitor or Monitor())


def fetched(name=NAME, monitor=None, repo="acme/tiny"):
    files = files_of(name, monitor, repo)
    files.fetch([name], monitor or Monitor())
    return (files.folder / name).read_bytes()


def failure(*arguments, **options):
    with pytest.raises(CheckpointError) as caught:
        fetched(*arguments, **options)
    assert caught.value.remedy
    return str(caught.value)


def sent_bytes(hub):
    return sum(stop - start for _, start, stop in hub.sent)


def assert_tidy(hub):
    assert huggingface_hub.scan_cache_dir(hub.cache).warnings == []
    assert not [*hub.cache.rglob("*.incomplete"), *hub.cache.rglob("*.tmp")]


def refusing(code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return refuse


def await_first_megabyte(hub, is_running):
    while files_of().missing_bytes([NAME]) > len(DATA) - 1_000_000:
        assert is_running()
        hub.released.wait(0.01)
    hub.cut_after = None


@contextmanager
def stalled_download(hub, monitor, name=NAME):
    """A download that has written its first megabyte and waits for more."""
    hub.cut_after, hub.stall = 1_000_000, True
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(fetched, name, monitor)
        try:
            assert hub.stalled.wait(30)
            await_first_megabyte(hub, lambda: not running.done())
            yield running
        finally:
            monitor.cancel()


@pytest.mark.parametrize("route", ["revision", "resolve", "cdn"])
@pytest.mark.parametrize("fault", [(429, {}), (503, {}), HANG_UP], ids=["429", "503", "hang-up"])
def test_passing_faults_are_waited_out(hub, route, fault):
    hub.faults[route] = [fault] * 3
    assert fetched() == DATA
    assert hub.faults[route] == []


def test_a_throttled_listing_is_waited_out(hub):
    hub.faults["tree"] = [(429, {})]
    assert fetched() == DATA


def test_a_mirror_that_names_a_commit_which_it_lacks_gives_the_one_that_it_serves(hub):
    hub.named_commit = "b" * 40
    assert fetched() == DATA
    assert [each.name for each in hub.cache.glob("*/snapshots/*")] == [hub.commit]


def test_a_wait_that_the_hub_asks_for_is_shown_and_can_be_cancelled(hub, monkeypatch):
    monkeypatch.setattr(background, "SILENCE_SECONDS", 0.3)
    files = files_of()
    hub.faults["resolve"] = [(429, {"RateLimit": '"resolvers";r=0;t=3600'})]
    monitor = Watcher("Waiting for the hub", lambda: hub.faults["resolve"] or monitor.cancel())
    with pytest.raises(CancelledError):
        files.fetch([NAME], monitor)
    assert hub.asked.count("resolve") == 1


def test_headers_survive_a_link_that_keeps_dropping(hub):
    hub.cut_after = 1000
    assert files_of().read(NAME, 10, 9000) == DATA[10:9010]


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (429, {}, "limits requests"),
        (503, {}, "HTTP status 503"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "your token"),
        (403, {"X-Error-Message": "Enable gated repositories for this token"}, "for this token"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "is disabled"),
        (402, {"X-Error-Code": "EgressLimitReached", "X-Error-Message": "Used 9 TB"}, "Used 9 TB"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "hf download"),
    ],
)
def test_a_refusal_gives_the_hubs_reason(hub, status, headers, words):
    hub.faults["resolve"] = [(status, headers)] * 20
    message = failure()
    assert words in message
    assert "network" not in message
    assert "spelling" not in message


@pytest.mark.parametrize("route", ["revision", "tree", "cdn"])
def test_a_sign_in_page_is_not_taken_for_the_hub(hub, route):
    hub.faults[route] = [SIGN_IN_PAGE]
    with pytest.raises(CheckpointError, match="HF_ENDPOINT"):
        files_of().read_object("config.json")


def test_a_fault_in_the_hubs_client_is_not_blamed_on_the_network(monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", None)
    message = failure()
    assert f"huggingface_hub {huggingface_hub.__version__}" in message
    assert "network" not in message


def test_the_clients_other_offline_switch_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "TRANSFORMERS_OFFLINE" in failure()


def test_masked_hashes_mean_a_gate_until_a_token_opens_it(hub, repo, monkeypatch):
    repo.rename(repo.with_name("gated"))
    hub.mask_hashes = True
    assert "acme/gated is gated. Accept its terms" in failure(repo="acme/gated")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", f"“{hub.token}”")
    assert "your token" in failure(repo="acme/gated")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert fetched(repo="acme/gated") == DATA
    assert (hub.cache / "models--acme--gated/blobs" / HASH).is_file()


@pytest.mark.parametrize("honour_ranges", [True, False])
def test_a_huge_file_comes_in_bounded_ranges_and_only_once(hub, monkeypatch, honour_ranges):
    monkeypatch.setattr(client, "RANGE_BYTES", 1_000_000)
    hub.longest_range, hub.honour_ranges = 1_000_000, honour_ranges
    assert fetched() == DATA
    assert sent_bytes(hub) == len(DATA)


def test_a_range_that_starts_early_is_trimmed(hub):
    hub.align_ranges = 4096
    assert files_of().read(NAME, 5000, 100) == DATA[5000:5100]


def test_a_repository_that_git_hashes_with_sha256(hub):
    hub.git_hash, hub.commit = hashlib.sha256, "d" * 64
    assert fetched("config.json") == CONFIG


def test_empty_and_nested_files_arrive(repo):
    (repo / "1_Pooling").mkdir()
    (repo / "1_Pooling/a b.json").touch()
    assert fetched("1_Pooling/a b.json") == b""


def test_loads_at_once_where_locks_exclude_nobody(hub, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(lambda: (together.wait(), fetched())[1]) for _ in range(4)]
    assert [len(load.result()) for load in loads] == [len(DATA)] * 4
    assert fetched() == DATA
    assert_tidy(hub)


def test_an_overtaken_load_leaves_the_finished_file_alone(hub, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with stalled_download(hub, Monitor()) as first:
        assert fetched() == DATA
        hub.corrupt = True
        hub.released.set()
        assert len(first.result(30)) == len(DATA)
    assert fetched() == DATA
    assert_tidy(hub)


def test_the_file_on_disk_is_what_gets_verified(hub):
    with stalled_download(hub, Monitor()) as running:
        [partial] = hub.cache.rglob("*.incomplete")
        with partial.open("r+b") as file:
            file.write(b"damage")
        hub.released.set()
        assert "checksum" in str(running.exception(30))
    assert fetched() == DATA


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(hub, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", refusing(code))
    assert fetched() == DATA
    assert_tidy(hub)


def test_the_hubs_own_client_is_waited_for(hub):
    lock = hub.cache / f".locks/models--acme--tiny/{HASH}.lock"
    lock.parent.mkdir(parents=True)
    with WeakFileLock(lock), pytest.raises(CancelledError):
        fetched(NAME, Watcher("Waiting for another download"))
    assert hub.sent == []


@pytest.mark.filterwarnings("ignore:.*symlinks")
def test_a_file_system_without_links_holds_one_copy(hub, blobs, monkeypatch):
    for function in ("symlink", "link"):
        monkeypatch.setattr(os, function, refusing(errno.EPERM))
    assert fetched() == DATA
    assert list(blobs.iterdir()) == []
    assert huggingface_hub.try_to_load_from_cache("acme/tiny", NAME, hub.cache)
    assert_tidy(hub)


def test_turning_links_off_breaks_none_that_exist(repo, monkeypatch):
    shutil.copy(repo / NAME, repo / "twin.gguf")
    fetched()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", True)
    assert fetched("twin.gguf") == DATA
    assert not (files_of().folder / "twin.gguf").is_symlink()
    assert (files_of().folder / NAME).read_bytes() == DATA


def test_a_file_system_that_reports_no_size(repo, monkeypatch):
    usage = shutil.disk_usage(repo)._replace(total=0, used=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert fetched() == DATA


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS])
def test_only_a_full_disk_is_told_to_make_room(monkeypatch, code):
    files = files_of()
    monkeypatch.setattr(os, "mkdir", refusing(code))
    with pytest.raises(CheckpointError, match="HF_HUB_CACHE") as caught:
        files.fetch([NAME], Monitor())
    assert ("Make room" in caught.value.remedy) == (code in {errno.ENOSPC, errno.EDQUOT})


def test_a_cancelled_first_download_leaves_a_sound_cache(hub):
    with stalled_download(hub, Monitor()) as running:
        pass
    assert isinstance(running.exception(), CancelledError)
    found = huggingface_hub.scan_cache_dir(hub.cache)
    assert found.warnings == []
    assert [file.size_on_disk for file in found.incomplete_files] == [1_000_000]
    assert (hub.cache / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d17")


def test_a_killed_download_resumes(hub):
    hub.cut_after, hub.stall = 1_000_000, True
    script = f"""
from numadeck.checkpoints.hub.repository import HubAddress, Monitor, open_repository
open_repository(HubAddress("acme/tiny"), bool, Monitor()).fetch([{NAME!r}], Monitor())
"""
    private = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | private) as process:
        try:
            assert hub.stalled.wait(60)
            await_first_megabyte(hub, lambda: process.poll() is None)
        finally:
            process.kill()
    assert fetched() == DATA
    assert sent_bytes(hub) == len(DATA)
    assert_tidy(hub)


@pytest.mark.parametrize(
    ("left", "needed"),
    [
        (DATA[:1_200_000], 3_000_000),
        (DATA, 0),
        (bytes(1_200_000), 7_200_000),
        (DATA * 2, 4_200_000),
    ],
    ids=["part", "whole", "damaged", "overgrown"],
)
def test_an_unfinished_blob_under_the_plain_name_is_used_if_sound(hub, blobs, left, needed):
    (blobs / f"{HASH}.incomplete").write_bytes(left)
    listing = f'{{"size":{len(DATA)},"blob_id":"{"a" * 40}","lfs_sha256":"{HASH}"}}'
    stored = {
        "refs/main": COMMIT,
        f"trees/{COMMIT}.numadeck.json": f'{{"files":{{"{NAME}":{listing}}}}}',
    }
    for name, text in stored.items():
        (blobs.parent / name).parent.mkdir()
        (blobs.parent / name).write_text(text)
    assert fetched() == DATA
    assert sent_bytes(hub) == needed
    assert "tree" not in hub.asked
    assert_tidy(hub)


def test_a_blob_is_verified_before_it_is_linked(blobs):
    (blobs / HASH).write_bytes(bytes(len(DATA)))
    assert fetched() == DATA


def test_a_cached_blob_of_the_wrong_size_is_replaced(blobs):
    fetched()
    (blobs / HASH).write_bytes(DATA + DATA[:2_400_000])
    monitor = WarningCollector()
    assert len(fetched(NAME, monitor)) == len(DATA)
    assert ["6,600,000" in warning for warning in monitor.warnings] == [True]


def test_what_somebody_changed_in_a_snapshot_is_kept():
    fetched(), fetched("config.json")
    (files_of().folder / NAME).unlink()
    for name in (NAME, "config.json"):
        (files_of().folder / name).write_text("mine")
        assert fetched(name) == b"mine"


def test_a_file_added_upstream_is_found_and_the_others_stay_cached(hub, repo, monkeypatch):
    fetched()
    (repo / "q4.gguf").write_bytes(b"added")
    hub.commit = "d" * 40
    hub.asked.clear()
    assert (fetched(), hub.asked) == (DATA, [])
    assert not files_of("q5.gguf").has("q5.gguf")
    assert fetched("q4.gguf") == b"added"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (fetched(), fetched("q4.gguf")) == (DATA, b"added")
    assert "cached copy of acme/tiny has no file q5.gguf" in failure("q5.gguf")
    assert_tidy(hub)


def test_weights_added_upstream_are_found(hub, repo):
    (repo / NAME).unlink()
    fetched("config.json")
    (repo / NAME).write_bytes(DATA)
    hub.commit = "d" * 40
    assert files_of().has(NAME)


def test_only_a_finished_download_of_a_newer_commit_moves_the_revision(hub, repo):
    fetched()
    earlier, main = files_of(), hub.cache / "models--acme--tiny/refs/main"
    (repo / "q4.gguf").write_bytes(b"added")
    hub.commit = "d" * 40
    hub.faults["cdn"] = [(403, {})]
    failure("q4.gguf")
    assert main.read_text() == COMMIT
    fetched("q4.gguf")
    earlier.fetch(["config.json"], Monitor())
    assert main.read_text() == hub.commit


def test_a_failing_hub_does_not_hold_up_what_is_cached(hub):
    fetched()
    shutil.rmtree(hub.cache / "models--acme--tiny/trees")
    hub.asked.clear()
    hub.faults["revision"] = [(503, {})] * 20
    monitor = WarningCollector()
    assert fetched(NAME, monitor) == DATA
    assert (hub.asked, len(monitor.warnings)) == (["revision"], 1)
