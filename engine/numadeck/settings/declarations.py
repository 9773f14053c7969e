"""Every setting, declared once. Flags, keywords, profiles and the panels' help derive from this."""

from collections.abc import Mapping
from typing import Annotated, get_args

import msgspec

from numadeck.formats import ALIASES, Dtype, KvFormat, Quant
from numadeck.settings.hosts import HostList, LayerCounts, ProgramPath
from numadeck.settings.id_lists import MAX_CPUS, CpuLists, NodeIds
from numadeck.settings.kinds import (
    Auto,
    BackendName,
    CalibrationMethod,
    CompileMode,
    Layers,
    Pooling,
    Role,
    Store,
    Task,
    WeightLayout,
)
from numadeck.settings.names import (
    Address,
    DeviceName,
    DraftSource,
    IsaName,
    OptionalAddress,
    OptionalPath,
)
from numadeck.settings.pairs import LayoutSwitches, RoleStores
from numadeck.settings.readers import SWITCH_WORDS, Count, LayerCount, OneOf, Share, Switch
from numadeck.settings.setting import Group, Setting, annotations_of
from numadeck.settings.sizes import Size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MAX_TOKENS = 1 << 24
_TASK_ALIASES = {"generation": "generate", "embedding": "embed", "classification": "classify"}


def _auto_or(kind: object, aliases: Mapping[str, str]) -> OneOf:
    return OneOf(("auto", *get_args(kind)), aliases)


# The formatter would give every argument a line of its own.
# fmt: off
class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Validated choices. "auto", None and empty values leave the choice to numadeck."""

    model: Annotated[str, Setting(
        "Model", "Model", "A hub id, a folder, or a file in one.",
        Address(), "MODEL",
    )] = DEFAULT_MODEL
    task: Annotated[Task | Auto, Setting(
        "Model", "Task", "What the model is asked for.",
        _auto_or(Task, _TASK_ALIASES), "TASK",
    )] = "auto"
    pooling: Annotated[Pooling | Auto, Setting(
        "Model", "Pooling", "Which states are embedded.",
        _auto_or(Pooling, {"last_token": "last", "average": "mean"}), "KIND",
    )] = "auto"
    draft: Annotated[str | None, Setting(
        "Model", "Draft", "Proposes several tokens for each step to verify, by lookup, with "
        "the model's own layer for it (mtp), a smaller model or draft heads. The output stays the "
        "same.",
        DraftSource(), "SOURCE",
    )] = None
    adapter: Annotated[str | None, Setting(
        "Model", "Adapter", "The folder or hub id of a LoRA adapter, merged while loading.",
        OptionalAddress(), "ADAPTER",
    )] = None

    device: Annotated[str, Setting(
        "Device", "Device", "Where the model runs: auto, cpu, cuda, cuda:N, npu, npu:N or mps. "
        "Several GPUs, as cuda:0,cuda:1, take consecutive layers.",
        DeviceName(), "DEVICE",
    )] = "auto"
    backend: Annotated[BackendName | Auto, Setting(
        "Device", "Backend", "What runs the model.",
        _auto_or(BackendName, {"pytorch": "torch"}), "NAME",
    )] = "auto"
    dtype: Annotated[Dtype | Auto, Setting(
        "Device", "Torch dtype", "What torch computes in.",
        _auto_or(Dtype, ALIASES), "TYPE",
    )] = "auto"
    isa: Annotated[str, Setting(
        "Device", "Instruction set", "That of the native kernels, among those that this CPU has. "
        "`numadeck devices` lists them.",
        IsaName(), "NAME",
    )] = "auto"
    compile: Annotated[CompileMode | Auto, Setting(
        "Device", "Compile", 'For torch: "on" checks what torch.compile needs, "force" skips the '
        'checks, and "script" uses TorchScript.',
        _auto_or(CompileMode, SWITCH_WORDS), "MODE",
    )] = "auto"
    layout: Annotated[WeightLayout, Setting(
        "Device", "Weight layout", "For torch: weight layout, as pad_gemm=on,transpose_head=off.",
        LayoutSwitches(), "PAIRS",
    )] = WeightLayout()
    memory_fraction: Annotated[float | None, Setting(
        "Device", "Memory cap", "The most of an accelerator's memory to use, as 80%.",
        Share(), "SHARE",
    )] = None

    quant: Annotated[Quant | Auto, Setting(
        "Formats", "Weights", "The format of the weights.",
        _auto_or(Quant, ALIASES), "FORMAT",
    )] = "auto"
    head_quant: Annotated[Quant | Auto, Setting(
        "Formats", "Head", "The format of the output head and the embedding.",
        _auto_or(Quant, ALIASES), "FORMAT",
    )] = "auto"
    calibrate: Annotated[bool, Setting(
        "Formats", "Calibrate", "Rounds weights of 3 to 6 bits to suit a sample text: a far "
        "smaller loss at the same size and speed. The first load takes longer; the result is "
        "cached.",
        Switch(),
    )] = False
    calibration: Annotated[CalibrationMethod | Auto, Setting(
        "Formats", "Method", '"feedback" makes up for each rounding in the later ones, and takes '
        'minutes. "quick" only chooses scales. Auto is feedback up to 10 billion parameters.',
        _auto_or(CalibrationMethod, {"gptq": "feedback", "weighted": "quick"}), "METHOD",
    )] = "auto"
    calibration_text: Annotated[str | None, Setting(
        "Formats", "Sample text", "A text file to calibrate on, instead of the bundled prose, "
        "code and chats.",
        OptionalPath(), "FILE",
    )] = None
    weight_budget: Annotated[int | None, Setting(
        "Formats", "Mixed budget", "Gives each tensor the format that loses least, until the "
        "weights take this much memory.",
        Size(), "SIZE",
    )] = None
    kv: Annotated[KvFormat | Auto, Setting(
        "Formats", "KV cache", "How past keys and values are stored.",
        _auto_or(KvFormat, ALIASES), "FORMAT",
    )] = "auto"

    context: Annotated[int | None, Setting(
        "Capacity", "Context", "Tokens of one prompt and its reply.",
        Count(_MAX_TOKENS), "TOKENS",
    )] = None
    batch: Annotated[int, Setting(
        "Capacity", "Batch", "The most tokens in one step.",
        Count(1 << 16), "TOKENS",
    )] = 256
    parallel: Annotated[int, Setting(
        "Capacity", "Parallel replies", "The most replies in one step. Further requests wait.",
        Count(256), "COUNT",
    )] = 8
    cache_tokens: Annotated[int | None, Setting(
        "Capacity", "Cache tokens", "The size of the KV cache that all replies share: at least "
        "one context, which is the default.",
        Count(_MAX_TOKENS), "TOKENS",
    )] = None

    threads: Annotated[int | None, Setting(
        "Placement", "Threads", "In total, over all nodes.",
        Count(MAX_CPUS), "COUNT",
    )] = None
    nodes: Annotated[tuple[int, ...], Setting(
        "Placement", "Nodes", "NUMA nodes, as 0,1. A repeated id makes several shards on one node.",
        NodeIds(), "IDS",
    )] = ()
    cpus: Annotated[tuple[tuple[int, ...], ...], Setting(
        "Placement", "CPU lists", "One list for each node, as '0-3,8;4-7'. Each listed CPU gets "
        "one pinned thread.",
        CpuLists(), "LISTS",
    )] = ()
    placement: Annotated[Store, Setting(
        "Placement", "Placement", '"split" divides each matrix\'s rows among the nodes, "mirror" '
        'copies it to every node, and "first" keeps one copy on the first node.',
        OneOf(get_args(Store)), "METHOD",
    )] = "split"
    role_placement: Annotated[dict[Role, Store], Setting(
        "Placement", "Store method for each role", "Methods by role, as head=mirror,down=split.",
        RoleStores(), "PAIRS",
    )] = {}
    overcommit: Annotated[bool, Setting(
        "Capacity", "Load even if it does not fit", "Loads a plan that does not fit, at the risk "
        "of running out of memory.",
        Switch(),
    )] = False

    cpu_experts: Annotated[Layers | None, Setting(
        "Device", "Experts on the CPU", "How many layers, from the first, keep their experts on "
        "the NUMA nodes, or all. By default the fewest that let the rest fit the GPU.",
        LayerCount(), "LAYERS",
    )] = None
    device_layers: Annotated[Layers | None, Setting(
        "Device", "Layers on the GPU", "How many layers, from the last, run on torch. The rest run "
        "on the NUMA nodes. By default all that fit.",
        LayerCount(), "LAYERS",
    )] = None
    kernels: Annotated[bool, Setting(
        "Device", "GPU kernels", "Uses numadeck's Triton kernels and CUDA graphs where they can "
        "run. Off leaves everything to torch's own operations.",
        Switch(),
    )] = True

    hosts: Annotated[tuple[str, ...], Setting(
        "Machines", "Further machines", "Machines that take the first layers, in order, as for "
        "ssh. They add room, and throughput for many users, but no speed for one. The network "
        "must be trusted.",
        HostList(), "HOSTS",
    )] = ()
    host_layers: Annotated[tuple[int, ...], Setting(
        "Machines", "Layers on each", "How many layers each host takes; the rest stay here. By "
        "default by their free memory and measured speed.",
        LayerCounts(), "COUNTS",
    )] = ()
    host_program: Annotated[str | None, Setting(
        "Machines", "numadeck's path there", "For hosts that do not have it on the PATH of ssh "
        "commands.",
        ProgramPath(), "PATH",
    )] = None
# fmt: on


SETTINGS: dict[str, Setting] = annotations_of(Settings)


def settings_in(*groups: Group) -> frozenset[str]:
    return frozenset(name for name, setting in SETTINGS.items() if setting.group in groups)
