"""A load plan and its proof, as tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from numadeck.cli.machine_tables import device_choices, print_advice
from numadeck.cli.output import print_facts, print_table
from numadeck.hardware.kernel_files import format_ids
from numadeck.planning.ceiling import Ceiling
from numadeck.planning.fit import shard_weight_bytes
from numadeck.planning.placement import Placement
from numadeck.planning.plan import LoadPlan
from numadeck.planning.review import PlanReview
from numadeck.protocol.figures import rough_rate
from numadeck.protocol.preview import Preview
from numadeck.units import format_bytes


def print_preview(preview: Preview, ceiling: Ceiling | None, *, folded: bool) -> None:
    review = preview.review
    _print_mapping(preview)
    choices: dict[str, str] = {
        name: f"{each.value}: {each.reason}" for name, each in review.choices.items()
    }
    print_facts("Chosen", {**device_choices(preview.device), **choices})
    _print_tensors(preview, folded)
    print_table(
        "Conversions",
        ("From", "To", "Kind", "Roles", ">Stored", ">Loaded"),
        (
            (
                *(each.source_encoding, each.format, each.kind, ", ".join(each.roles)),
                *map(format_bytes, (each.source_bytes, each.planned_bytes)),
            )
            for each in review.conversions
        ),
    )
    _print_parts(review.plan)
    if placed := review.plan.placed_part:
        _print_shards(placed)
    _print_holdings(review)
    _print_traffic(review, ceiling)
    _print_fit(review)
    print_advice(review.advice)


def print_proof(proof: Placement) -> None:
    kinds = {"weights": proof.weights, "KV cache": proof.cache, "scratch": proof.scratch}
    print_table(
        "Pages, by the kernel's account",
        ("Memory", "Node", ">Planned", ">Resident"),
        (
            (
                kind,
                node,
                format_bytes(each.planned.get(node, 0)),
                format_bytes(each.resident.get(node, 0)) if proof.measured else "unknown",
            )
            for kind, each in kinds.items()
            for node in sorted(each.planned | each.resident)
        ),
    )
    _print_layer_map(proof)
    print_table(
        "Workers",
        ("Shard", "Node", "Planned CPU", "Allowed CPUs"),
        ((w.shard, w.node, w.planned_cpu, format_ids(w.allowed_cpus)) for w in proof.workers),
    )
    hosts = {host: each.summary for host, each in proof.hosts.items()}
    verdict = {"verdict": proof.summary, **hosts, "problems": " ".join(proof.problems)}
    print_facts("Proven" if proof.proven else "Not proven", verdict)


def _print_layer_map(proof: Placement) -> None:
    nodes: dict[tuple[str, int | None], set[int]] = defaultdict(set)
    for weight in proof.by_weight:
        held = weight.residency.resident
        nodes[weight.role, weight.layer].update(node for node in held if held[node])
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for (role, layer), own in nodes.items():
        alike[role, format_ids(own)] += [] if layer is None else [layer]
    print_table(
        "Nodes that hold each tensor",
        ("Role", "Layers", "Nodes"),
        ((role, format_ids(layers), own) for (role, own), layers in alike.items() if own),
    )


def _print_mapping(preview: Preview) -> None:
    model = preview.summary
    active = f", {model.active_parameters:,} active" if model.experts else ""
    experts = f"{model.active_experts} of {model.experts}, stored {model.expert_storage}"
    print_facts(
        preview.name,
        {
            "architecture": f"{model.architecture} (family {model.family})",
            "task": model.task,
            "labels": ", ".join(model.labels),
            "parameters": f"{model.parameters:,}{active}",
            "layers": f"{model.layers}, width {model.hidden_size:,}",
            "heads": f"{model.heads}, with {model.kv_heads} KV",
            "experts": experts if model.experts else None,
            "vocabulary": f"{model.vocabulary:,}",
            "longest context": f"{model.context:,}",
            "to download": format_bytes(preview.download_bytes) if preview.download_bytes else None,
        },
    )


def _print_tensors(preview: Preview, folded: bool) -> None:
    rows = Counter(
        (
            re.sub(r"(?<=\.)\d+(?=\.)", "*", row.tensor) if folded else row.tensor,
            _join(row.roles) or "skipped",
            "×".join(map(str, row.shape)),
            row.encoding,
            formats,
            stores,
        )
        for row, formats, stores in preview.destinations()
    )
    columns = ("Tensor", "Role", "Shape", "Stored", "Format", "Method", ">Count")
    print_table("Tensors", columns, ((*row, count) for row, count in rows.items()))


def _print_parts(plan: LoadPlan) -> None:
    rows = []
    for part in plan.parts:
        matrices = [each for each in part.weights if each.role not in ("norm", "bias")]
        roles: dict[int, set[str]] = defaultdict(set)
        for each in matrices:
            if each.layer is not None:
                roles[each.layer].add(each.role)
        whole = [layer for layer, own in roles.items() if not own <= {"gate", "up", "down"}]
        experts = roles.keys() - set(whole) if part.abilities.places_memory else set()
        held = (
            f"layers {format_ids(whole)}" if whole else "",
            f"experts of layers {format_ids(experts)}" if experts else "",
            *(each.role for each in matrices if each.layer is None),
        )
        sizes = shard_weight_bytes(part), part.cache.shard_bytes, part.scratch_bytes
        rows.append((part.label, _join(filter(None, held)), *(format_bytes(sum(n)) for n in sizes)))
    print_table("Division", ("Where", "Holds", ">Weights", ">KV cache", ">Scratch"), rows)


def _print_shards(plan: LoadPlan) -> None:
    sizes = zip(shard_weight_bytes(plan), plan.cache.shard_bytes, plan.scratch_bytes, strict=True)
    print_table(
        "Placement",
        ("Shard", "Node", "Memory", "CPUs", ">Threads", ">Weights", ">KV cache", ">Scratch"),
        (
            (
                *(index, shard.node, f"node {shard.memory_node}"),
                *(format_ids(shard.cpus), len(shard.cpus), *map(format_bytes, own)),
            )
            for index, (shard, own) in enumerate(zip(plan.shards, sizes, strict=True))
        ),
    )


def _print_holdings(review: PlanReview) -> None:
    print_table(
        "KV cache",
        ("Pool", ">Tokens", ">Full-length replies", ">Size", "Why"),
        (
            (
                each.label,
                f"{each.tokens:,}",
                each.replies,
                format_bytes(each.size_bytes),
                each.reason,
            )
            for each in review.holdings
        ),
    )


def _print_traffic(review: PlanReview, ceiling: Ceiling | None) -> None:
    traffic = review.traffic
    facts: dict[str, object] = {"weights read": format_bytes(traffic.weight_bytes)}
    if review.plan.abilities.places_memory:
        facts["read from other nodes"] = format_bytes(traffic.remote_read_bytes)
        facts["exchanged between nodes"] = format_bytes(traffic.exchanged_bytes)
        facts["read again by other threads"] = format_bytes(traffic.redundant_bytes)
        facts["barriers"] = f"{traffic.barriers}, and {traffic.shard_barriers} within each shard"
    if traffic.crossings:
        facts["crossings"] = f"{traffic.crossings}, with {format_bytes(traffic.crossing_bytes)}"
    if ceiling:
        facts["ceiling"] = f"{ceiling.tokens_per_second:,.1f} tok/s, set by {ceiling.bottleneck}"
    print_facts("Each decoded token", facts)


def _print_fit(review: PlanReview) -> None:
    fit = review.fit
    print_table(
        "Formats",
        (
            "quant",
            ">Weights",
            ">Peak",
            "Fits",
            ">Estimated tok/s" * any(e.estimate for e in review.formats),
        ),
        (
            (
                each.quant,
                *map(format_bytes, (each.weight_bytes, each.peak_bytes)),
                _yes(each.fits),
                rough_rate(each.estimate.decode_tps) if each.estimate else "",
            )
            for each in review.formats
        ),
    )
    print_table(
        "Fit, with the KV cache full",
        ("Memory", ">Weights", ">KV cache", ">Scratch", ">Needed", ">Free", "Fits"),
        (
            (
                pool.label,
                *map(format_bytes, (pool.weight_bytes, pool.cache_bytes, pool.scratch_bytes)),
                *map(format_bytes, (pool.needed_bytes, pool.headroom_bytes)),
                _yes(pool.fits),
            )
            for pool in fit.pools
        ),
    )
    print_facts(
        "It fits" if fit.fits else "It does not fit",
        {
            "peak": format_bytes(fit.peak_bytes),
            f"free ({fit.limited_by})": format_bytes(fit.headroom_bytes),
            "room for weights": format_bytes(review.largest_budget),
            "tables": review.disk_note,
            "why": " ".join(fit.problems),
            "would fit with": ", or with ".join(review.would_fit),
        },
    )


def _join(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _yes(is_true: bool) -> str:
    return "yes" if is_true else "no"
