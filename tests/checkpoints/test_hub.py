import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch

from numadeck.errors import CancelledError, CheckpointError
from numadeck.monitor import Monitor
from tests.checkpoints.local_hub import COMMIT
from tests.checkpoints.samples import (
    Recorder,
    assert_holds,
    opened,
    refusal,
    sample_tensors,
    train_sentencepiece,
    write_model,
    write_shards,
)

TENSORS = sample_tensors() | {"large": torch.arange(1e6).view(1000, 1000)}


@pytest.fixture
def repo(hub):
    return write_model(hub.root / "acme/tiny", TENSORS)


def sent_bytes(hub):
    return sum(stop - start for _, start, stop in hub.sent)


def test_headers_come_before_any_download(hub):
    write_shards(hub.root / "acme/tiny", TENSORS)
    checkpoint = opened("https://huggingface.co/acme/tiny")
    assert checkpoint.tensors["large"].shape == (1000, 1000)
    assert checkpoint.download_bytes > 4_000_000
    assert sent_bytes(hub) < 200_000
    assert not hub.cache.exists()
    checkpoint.fetch(Monitor())
    assert_holds(checkpoint, TENSORS)


def test_only_needed_files_arrive_where_the_hubs_client_finds_them(hub, repo):
    for name in ("pytorch_model.bin", "README.md", "model.onnx", "modeling.py"):
        (repo / name).write_text("unwanted")
    (repo / "tokenizer.model").write_bytes(train_sentencepiece())
    monitor = Recorder()
    opened("acme/tiny").fetch(monitor)
    [cached] = huggingface_hub.scan_cache_dir(hub.cache).repos
    names = {file.file_name for file in cached.refs["main"].files}
    assert names == {"config.json", "model.safetensors", "tokenizer.model"}
    for name in names:
        path = huggingface_hub.try_to_load_from_cache("acme/tiny", name, hub.cache)
        assert (repo / name).read_bytes() == (repo / path).read_bytes()
    _, done, total = monitor.reports[-1]
    assert done == total > 4_000_000


def test_a_fetched_model_needs_no_network(hub, repo, monkeypatch):
    opened("acme/tiny").fetch(Monitor())
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    checkpoint, monitor = opened("acme/tiny"), Recorder()
    checkpoint.fetch(monitor)
    checkpoint.load_text(monitor)
    assert_holds(checkpoint, TENSORS)
    assert (checkpoint.download_bytes, monitor.warnings) == (0, [])
    assert_holds(opened(hub.cache / "models--acme--tiny"), TENSORS)
    assert "HF_HUB_OFFLINE" in refusal("acme/other")


def test_a_snapshot_with_only_a_config_is_completed(hub, repo):
    cached = hub.cache / "models--acme--tiny"
    for folder in (f"snapshots/{COMMIT}", "refs"):
        (cached / folder).mkdir(parents=True)
    shutil.copy(repo / "config.json", cached / "snapshots" / COMMIT)
    (cached / "refs/main").write_text(COMMIT)
    checkpoint = opened("acme/tiny")
    checkpoint.fetch(Monitor())
    assert_holds(checkpoint, TENSORS)


@pytest.mark.parametrize("honour_ranges", [True, False])
def test_a_stalled_download_cancels_and_then_resumes(hub, repo, honour_ranges):
    checkpoint, monitor = opened("acme/tiny"), Monitor()
    hub.cut_after, hub.stall = 1_000_000, True
    whole = checkpoint.download_bytes
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(checkpoint.fetch, monitor)
        assert hub.stalled.wait(30)
        while checkpoint.download_bytes > whole - 900_000 and not fetching.done():
            hub.released.wait(0.01)
        monitor.cancel()
        assert isinstance(fetching.exception(timeout=8), CancelledError)
    hub.cut_after, hub.honour_ranges = None, honour_ranges
    checkpoint = opened("acme/tiny")
    hub.sent.clear()
    checkpoint.fetch(Monitor())
    assert_holds(checkpoint, TENSORS)
    assert (sent_bytes(hub) <= whole - 900_000) == honour_ranges


def test_a_link_that_keeps_dropping_still_finishes(hub, repo):
    checkpoint = opened("acme/tiny")
    hub.cut_after = 1_500_000
    checkpoint.fetch(Monitor())
    assert_holds(checkpoint, TENSORS)


def test_two_loads_share_one_download(hub, repo):
    checkpoints = [opened("acme/tiny"), opened("acme/tiny")]
    hub.sent.clear()
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda one: (together.wait(), one.fetch(Monitor())), checkpoints))
    assert sent_bytes(hub) == sum(path.stat().st_size for path in repo.iterdir())
    assert_holds(checkpoints[1], TENSORS)


def test_a_damaged_download_is_not_kept(hub, repo):
    checkpoint = opened("acme/tiny")
    hub.corrupt = True
    with pytest.raises(CheckpointError, match="checksum"):
        checkpoint.fetch(Monitor())
    hub.corrupt = False
    checkpoint.fetch(Monitor())
    assert opened("acme/tiny").config == checkpoint.config


def test_a_disk_that_fills_up_loses_nothing(hub, repo):
    checkpoint = opened("acme/tiny")
    limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    assert handler == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limit[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot be saved in .*HF_HUB_CACHE"):
            checkpoint.fetch(Monitor())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert checkpoint.download_bytes == (repo / "model.safetensors").stat().st_size - 2_000_000
    checkpoint.fetch(Monitor())
    assert_holds(checkpoint, TENSORS)


def test_a_disk_without_room_is_seen_beforehand(hub, repo, monkeypatch):
    usage = shutil.disk_usage(repo)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CheckpointError, match="needs 4 MiB more on disk"):
        opened("acme/tiny").fetch(Monitor())
    assert not hub.cache.exists()


def test_a_cache_that_cannot_be_written_still_allows_a_plan(hub, repo):
    hub.cache.write_text("in the way")  # Permissions would not stop root.
    checkpoint = opened("acme/tiny")
    with pytest.raises(CheckpointError, match="cannot be saved in"):
        checkpoint.fetch(Monitor())
    assert hub.cache.read_text() == "in the way"


def test_torch_files_are_listed_remotely_too(hub, repo):
    (repo / "model.safetensors").unlink()
    torch.save(TENSORS, repo / "pytorch_model.bin")
    checkpoint = opened("acme/tiny")
    assert checkpoint.tensors["large"].shape == (1000, 1000)
    assert sent_bytes(hub) < 100_000
    checkpoint.fetch(Monitor())
    assert_holds(checkpoint, TENSORS)


def test_refusals_name_the_model_and_the_remedy(hub, repo, monkeypatch):
    monkeypatch.setattr("numadeck.checkpoints.hub.client.RETRY_SECONDS", 0.001)
    write_model(hub.root / "acme/gated")
    assert "acme/gated/config.json is gated. Accept its terms" in refusal("acme/gated")
    assert "acme/tinny was not found" in refusal("acme/tinny")
    assert "has no file q4.gguf" in refusal("acme/tiny/q4.gguf")
    hub.cut_after = 0
    assert "Check the network" in refusal("acme/tiny")
