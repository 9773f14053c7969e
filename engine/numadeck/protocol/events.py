"""What the engine tells a client."""

from typing import Self

import msgspec

from numadeck import errors
from numadeck.checkpoints.choices import ChoiceNeededError, ModelChoice
from numadeck.checkpoints.library_entry import LibraryEntry
from numadeck.hardware.device_report import DeviceSample
from numadeck.monitor import Unit
from numadeck.planning.ceiling import Bandwidth
from numadeck.planning.machines import Machine
from numadeck.planning.placement import Placement
from numadeck.protocol.activity import Activity
from numadeck.protocol.bench_report import BenchReport
from numadeck.protocol.export_report import ExportReport
from numadeck.protocol.hosts import Headway, HostSample
from numadeck.protocol.machine_report import MachineReport
from numadeck.protocol.preview import ChoiceFit, LoadFacts, Preview
from numadeck.protocol.quality_report import QualityReport
from numadeck.protocol.race_report import Lane
from numadeck.protocol.rating import Rating
from numadeck.protocol.results import LabelScore, ReplyStats, Reward, TokenLogprob, TokenNote
from numadeck.protocol.runs import Run
from numadeck.protocol.server_report import ServedRequest, ServerStatus
from numadeck.protocol.sweep_report import SweepReport
from numadeck.protocol.trace_report import TraceReport
from numadeck.protocol.tune_report import TuneReport


class Event(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    id: int = 0  # The command that it is about, or 0.


class Ready(Event, frozen=True):
    pid: int


class Log(Event, frozen=True):
    """A line that the engine, a library or ssh printed."""

    text: str


class Sample(Event, frozen=True):
    """Measured now. A rate is None when no such work was done since the last sample."""

    time_s: float  # Unix time.
    resident_bytes: int
    node_bytes: dict[int, int]
    limit_bytes: int  # The host's memory, or the control group's limit if that is lower.
    device: DeviceSample | None = None
    prefill_tps: float | None = None
    decode_tps: float | None = None
    acceptance: float | None = None  # The share of drafted tokens that were kept.
    replies: float = 1.0  # How many shared `decode_tps`, on average.
    reply_tps: dict[int, float] = {}  # What each reply got of `decode_tps`, by its number.
    activity: Activity | None = None  # Only after `Watch`.
    further_devices: tuple[DeviceSample, ...] = ()
    hosts: tuple[HostSample, ...] = ()
    headway: Headway | None = None  # Of an engine that is another's host.
    work_s: float = 0.0  # What the rates were measured over. A slow step spans several samples.

    @property
    def devices(self) -> tuple[DeviceSample, ...]:
        return (self.device, *self.further_devices) if self.device else ()


class EngineEnded(Event, frozen=True):
    """Made by the client. The model is gone; the next command starts a new engine."""

    cause: str
    remedy: str
    to_cancel: bool = False  # The client ended it, on request or for an unanswered cancel.


class Warned(Event, frozen=True):
    text: str


class Progress(Event, frozen=True):
    stage: str
    done: int
    total: int  # 0 when unknown.
    unit: Unit


class ModelUnloaded(Event, frozen=True):
    """Sent by `Unload`, and by a `Load` that replaces a model."""

    model: str = ""
    is_main: bool = True  # Or else it was loaded beside that one.


class HostLost(Event, frozen=True):
    """The model answers with this error until it is loaded again. Its hosts have been let go."""

    model: str
    cause: str
    remedy: str
    is_main: bool


class Introduced(Event, frozen=True):
    """How the other machines of a ring can reach this one, in gloo's own words."""

    key: str
    value: bytes


class RingJoined(Event, frozen=True):
    pass


class RingBroken(Event, frozen=True):
    """The fault may well be another machine's."""

    cause: str


class ShareLoaded(Event, frozen=True):
    pass


class LoadStarted(Event, frozen=True):
    """The weights are on disk, and now go where this plan says."""

    preview: Preview


class WeightsLoaded(Event, frozen=True):
    names: tuple[str, ...]


class Text(Event, frozen=True):
    text: str
    tokens: int
    reasoning: str = ""
    reasoning_s: float = 0.0
    notes: tuple[TokenNote, ...] = ()
    lane: int = 0
    stats: ReplyStats | None = None  # So far, unless it `is_final`.
    is_final: bool = False

    def joined(self, later: "Text") -> "Text":
        added = ("text", "tokens", "reasoning", "reasoning_s", "notes")
        sums = {name: getattr(self, name) + getattr(later, name) for name in added}
        return msgspec.structs.replace(later, **sums)


class ChoiceFitted(Event, frozen=True):
    fit: ChoiceFit


class ServerChanged(Event, frozen=True):
    status: ServerStatus
    finished: tuple[ServedRequest, ...]  # Since the last such event.


class RunRecorded(Event, frozen=True):
    """A run has joined the history on the engine's machine."""

    run: Run


class TuneUpdated(Event, frozen=True):
    report: TuneReport


class SweepUpdated(Event, frozen=True):
    report: SweepReport


class ModelRated(Event, frozen=True):
    rating: Rating


class Voices(Event, frozen=True):
    """What replies that run together have added, by the place of their prompts."""

    texts: dict[int, str]
    tokens: dict[int, int]
    ended: dict[int, ReplyStats]


class LaneStarted(Event, frozen=True):
    name: str


class LaneRecorded(Event, frozen=True):
    lane: Lane


class Result(Event, frozen=True):
    """The last event of a command."""


class Done(Result, frozen=True):
    message: str = ""


class Failed(Result, frozen=True):
    kind: str  # The name of a class in `numadeck.errors`.
    cause: str
    remedy: str
    choices: tuple[ModelChoice, ...] = ()  # When the address stands for several models.
    setting: str | None = None  # The one to blame.

    @classmethod
    def from_error(cls, error: errors.NumadeckError, command_id: int = 0) -> Self:
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        choices = tuple(error.choices) if isinstance(error, ChoiceNeededError) else ()
        # A file name that is not UTF-8 could not be sent as it is.
        cause, remedy = (text.encode(errors="replace").decode() for text in error.args)
        return cls(kind.__name__, cause, remedy, choices, error.setting, id=command_id)

    def to_error(self) -> errors.NumadeckError:
        kind: type[errors.NumadeckError] = getattr(errors, self.kind)
        error = kind(self.cause, self.remedy)
        error.setting = self.setting
        return error


class MachineDescribed(Result, frozen=True):
    machine: MachineReport


class HostDescribed(Result, frozen=True):
    machine: Machine | None  # None if it has to be measured first.
    torch_version: str


class LibraryListed(Result, frozen=True):
    entries: tuple[LibraryEntry, ...]


class Planned(Result, frozen=True):
    preview: Preview
    idle_torch_bytes: int = 0  # The part of its peaks that earlier work on torch left behind.


class Loaded(Result, frozen=True):
    preview: Preview
    facts: LoadFacts


class Replied(Result, frozen=True):
    text: str
    stats: ReplyStats
    logprobs: tuple[TokenLogprob, ...] = ()


class Counted(Result, frozen=True):
    prompt_tokens: int
    is_exact: bool
    surplus_turns: int | None = 0  # None if it would be too long without any.


class Embedded(Result, frozen=True):
    vectors: tuple[tuple[float, ...], ...]


class Classified(Result, frozen=True):
    scores: tuple[LabelScore, ...]


class Rewarded(Result, frozen=True):
    reward: Reward


class Benched(Result, frozen=True):
    report: BenchReport


class QualityMeasured(Result, frozen=True):
    report: QualityReport


class Tuned(Result, frozen=True):
    report: TuneReport
    wants_restart: bool = False  # It holds memory that only its end frees, and serves nobody.


class Swept(Result, frozen=True):
    report: SweepReport


class Traced(Result, frozen=True):
    report: TraceReport


class RaceRecorded(Result, frozen=True):
    lanes: tuple[Lane, ...]


class PlacementProved(Result, frozen=True):
    proof: Placement


class BandwidthProbed(Result, frozen=True):
    bandwidth: Bandwidth


class Exported(Result, frozen=True):
    report: ExportReport


class ServerDescribed(Result, frozen=True):
    status: ServerStatus | None  # None while it is stopped.


AnyEvent = (
    Ready
    | HostLost
    | Introduced
    | RingJoined
    | RingBroken
    | ShareLoaded
    | HostDescribed
    | Exported
    | ServerChanged
    | ServerDescribed
    | Log
    | Sample
    | Warned
    | Progress
    | ModelUnloaded
    | LoadStarted
    | WeightsLoaded
    | Text
    | Done
    | Failed
    | MachineDescribed
    | LibraryListed
    | Planned
    | ChoiceFitted
    | Loaded
    | Replied
    | Counted
    | Embedded
    | Classified
    | Rewarded
    | Benched
    | RunRecorded
    | TuneUpdated
    | LaneRecorded
    | QualityMeasured
    | Tuned
    | RaceRecorded
    | LaneStarted
    | Voices
    | ModelRated
    | SweepUpdated
    | Swept
    | Traced
    | PlacementProved
    | BandwidthProbed
)
