"""Runs inside the guest and writes down what it sees; test_guest.py judges it."""

import hashlib
import mmap
import os
import sys
from pathlib import Path

import msgspec
import numpy as np

import numadeck
from numadeck.architectures.mapping import map_checkpoint
from numadeck.backends.backend import LoadRequest
from numadeck.backends.native.backend import NativeBackend
from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.backends.solo import SoloSequence
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.memory_sampler import MemorySampler
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.review import review_plan
from numadeck.planning.shards import choose_shards
from numadeck.settings import Settings
from tests.numa.kernel_account import pages_by_node, peak_resident_bytes, thread_affinities

MODELS = ("dense", "experts")
PLACEMENTS = ("split", "mirror", "first")
CONTEXT = 512
DECODED = 3


def plan_load(model, **chosen):
    """The request that would load `model` natively, and its review."""
    settings = Settings(model=str(model), **chosen)
    checkpoint = open_checkpoint(settings.model, Monitor())
    program = map_checkpoint(checkpoint, "auto", Monitor()).program
    review = review_plan(checkpoint, program, settings, read_topology(), ResolvedDevice())
    checkpoint.fetch(Monitor())
    return LoadRequest(checkpoint, program, review.plan, settings), review


def fill_context(backend):
    """A digest of the logits of a full sequence, mostly prefilled and then decoded."""
    context = backend.plan.cache.context
    tokens = np.random.default_rng(0).integers(backend.program.vocabulary, size=context)
    sequence = SoloSequence(backend)
    prompt = tokens[:-DECODED]
    logits = [sequence.forward(prompt, logits_at=range(0, len(prompt), 37)).logits]
    logits += [sequence.forward([token]).logits for token in tokens[-DECODED:]]
    joined = np.concatenate(logits)
    assert joined.std() > 0
    return hashlib.sha256(joined.tobytes()).hexdigest()


def run_model(model, **chosen):
    request, _ = plan_load(model, quant="q4_0", context=CONTEXT, **chosen)
    backend = NativeBackend(request, Monitor())
    digest = fill_context(backend)
    spans = {shard.memory_node: [] for shard in request.plan.shards}
    for region in backend.regions():
        if region.kind != "scratch" and region.size:
            spans[request.plan.shards[region.shard].memory_node].append(
                (region.address, region.size)
            )
    seen = {
        "plan": request.plan,
        "digest": digest,
        "placement": backend.prove_placement(),
        "numa_maps": {node: pages_by_node(own) for node, own in spans.items()},
        "affinities": thread_affinities(),
    }
    backend.close()
    return seen


def leave_page_cache(model):
    """Read the weights from the last CPU, as an earlier run would have. Says where they landed."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    with (model / "model.safetensors").open("rb") as file:
        file.read()
        view = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    view[:: mmap.PAGESIZE].sum()
    os.sched_setaffinity(0, allowed)
    return pages_by_node([(view.ctypes.data, view.size)])


def overflow_one_node(model):
    """Take memory from one node until a split fits it and a mirror does not; try the mirror."""
    split, mirror = (
        plan_load(model, quant="fp32", placement=placement)[1].fit.pools[-1]
        for placement in ("split", "mirror")
    )
    surplus = mirror.headroom_bytes - (split.needed_bytes + mirror.needed_bytes) // 2
    pool = Path(f"/sys/devices/system/node/node{mirror.node}/hugepages/hugepages-2048kB")
    (pool / "nr_hugepages").write_text(str(surplus >> 21))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, refusal = peak_resident_bytes(), None
    try:
        numadeck.load(str(model), device="cpu", quant="fp32", placement="mirror").close()
    except numadeck.NumadeckError as error:
        refusal = f"{type(error).__name__}: {error}"
    return {"node": mirror.node, "refusal": refusal, "growth": peak_resident_bytes() - before}


def enter_cgroup(model):
    """Confine this process, fill most of its memory limit with page cache, and look again."""
    root = Path("/sys/fs/cgroup")
    (root / "cgroup.subtree_control").write_text("+cpu +cpuset +memory")
    group = root / "confined"
    group.mkdir()
    limits = {"cpuset.cpus": "1-3", "cpu.max": "250000 100000", "memory.max": 64 << 20}
    for name, value in (*limits.items(), ("cgroup.procs", os.getpid())):
        (group / name).write_text(str(value))
    with (model / "model.safetensors").open("rb") as file:
        for _ in range(40):
            file.read(1 << 20)
        topology = read_topology()
        used = int((group / "memory.current").read_text())
    shards = choose_shards(Settings(), topology).shards
    return {"limits": topology.limits, "used": used, "cpus": [each.cpus for each in shards]}


def main(folder):
    models, topology = (folder / "models").resolve(), read_topology()
    seen = {"topology": topology}
    for name in MODELS:
        seen[name] = {
            "page_cache": leave_page_cache(models / name),
            "one_node": run_model(models / name, nodes=(0,), threads=1),
            **{each: run_model(models / name, placement=each) for each in PLACEMENTS},
        }
    seen["sample"] = MemorySampler(topology).sample()
    seen["bandwidth"] = probe_bandwidth(topology, Monitor(), 2 << 20)
    seen["overflow"] = overflow_one_node(models / "oversized")
    seen["cgroup"] = enter_cgroup(models / "oversized")
    (folder / "seen.json").write_bytes(msgspec.json.encode(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
