"""What events say of the machine and the plan, and the pure functions that read it."""

from numadeck.architectures.summary import ModelSummary
from numadeck.checkpoints.choices import ModelChoice
from numadeck.checkpoints.library_entry import LibraryEntry
from numadeck.hardware.abilities import ABILITIES, Abilities
from numadeck.hardware.advice import Advice
from numadeck.hardware.device_report import DeviceCard, DeviceReport
from numadeck.hardware.devices import ResolvedDevice
from numadeck.hardware.machine import Node, Topology
from numadeck.planning.ceiling import Bandwidth, Ceiling, Link, decode_ceiling
from numadeck.planning.division_review import DivisionOption, DivisionReview
from numadeck.planning.explanations import Choice
from numadeck.planning.fit import Pool, by_memory_node, shard_weight_bytes
from numadeck.planning.machines import Machine
from numadeck.planning.placement import Placement, Residency
from numadeck.planning.plan import CachePlan, LoadPlan, Shard, Share, WeightPlan
from numadeck.planning.review import FormatOption, PlanReview
from numadeck.planning.shards import MAX_THREADS, describe_shards

__all__ = [
    "ABILITIES",
    "MAX_THREADS",
    "Abilities",
    "Advice",
    "Bandwidth",
    "CachePlan",
    "Ceiling",
    "Choice",
    "DeviceCard",
    "DeviceReport",
    "DivisionOption",
    "DivisionReview",
    "FormatOption",
    "LibraryEntry",
    "Link",
    "LoadPlan",
    "Machine",
    "ModelChoice",
    "ModelSummary",
    "Node",
    "Placement",
    "PlanReview",
    "Pool",
    "Residency",
    "ResolvedDevice",
    "Shard",
    "Share",
    "Topology",
    "WeightPlan",
    "by_memory_node",
    "decode_ceiling",
    "describe_shards",
    "shard_weight_bytes",
]
