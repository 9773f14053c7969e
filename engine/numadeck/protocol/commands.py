"""What a client can ask of the engine. Each docstring names the result."""

from typing import Literal

import msgspec

from numadeck.checkpoints.choices import ModelChoice
from numadeck.planning.ceiling import Bandwidth
from numadeck.planning.plan import Share
from numadeck.protocol import trace_report
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.hosts import Fingerprint
from numadeck.protocol.quality_report import DEFAULT_TOKENS
from numadeck.protocol.race_report import Entrant
from numadeck.protocol.server_report import ServerOptions
from numadeck.protocol.sweep_report import SweepRequest
from numadeck.protocol.tune_report import TuneRequest
from numadeck.settings import Auto, Quant, Settings
from numadeck.settings.chat import ChatOptions, Json
from numadeck.settings.sampling import Sampling


class Command(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Work that waits its turn behind earlier work."""

    id: int = 0  # The client numbers a command that has no id yet.


class Query(Command, frozen=True):
    """A command that is answered beside running work, and never changes the model."""


class OnModel(Command, frozen=True, kw_only=True):
    """Work for a loaded model."""

    model: str = ""  # No name stands for the first that was loaded.


class Cancel(Command, frozen=True):
    """Has no result of its own. Use `EngineClient.cancel`."""

    target: int


class DescribeMachine(Query, frozen=True):
    """`MachineDescribed`, with what these settings resolve to."""

    settings: Settings = msgspec.field(default_factory=Settings)


class ListLibrary(Query, frozen=True):
    """`LibraryListed`: the hub cache and these folders."""

    folders: tuple[str, ...] = ()


class Plan(Query, frozen=True):
    """`Planned`. A newer `Plan` cancels an older one that is still unanswered."""

    settings: Settings
    other_head: Quant | Auto | None = None  # The head of the other formats, if it would change.


class FitChoices(Query, frozen=True):
    """`Done`, after a `ChoiceFitted` for each of the choices that a `Failed` gave."""

    settings: Settings
    choices: tuple[ModelChoice, ...]


class Load(Command, frozen=True):
    """`Loaded`. Loaded models are replaced, but only once the new one is on disk and fits."""

    settings: Settings
    beside_as: str = ""  # A name to join the others under. It replaces its namesake first.


class Unload(Command, frozen=True):
    """`Done`."""

    model: str = ""  # No name stands for all.


class Chat(OnModel, frozen=True):
    """`Replied`, after `Text` events. A `rival` model answers at the same time, in lane 1."""

    messages: tuple[Json, ...]
    sampling: Sampling = msgspec.field(default_factory=Sampling)
    options: ChatOptions = msgspec.field(default_factory=ChatOptions)
    rival: str = ""
    alternatives: int | None = None  # If given, the text comes with a note for each token.
    is_recorded: bool = True  # Whether its numbers join the history.


class CountTokens(Query, frozen=True):
    """`Counted`, with the turns that would have to go for it to have at most `most`."""

    messages: tuple[Json, ...]
    options: ChatOptions
    most: int


class CountText(Query, frozen=True):
    """`Counted`."""

    text: str


class Generate(OnModel, frozen=True):
    """Continues raw text: `Replied`, after `Text` events."""

    prompt: str
    sampling: Sampling = msgspec.field(default_factory=Sampling)


class Embed(OnModel, frozen=True):
    """`Embedded`."""

    texts: tuple[str, ...]


class Classify(OnModel, frozen=True):
    """`Classified`."""

    text: str


class Rerank(OnModel, frozen=True):
    """`Classified`, with the documents as labels."""

    query: str
    documents: tuple[str, ...]


class ScoreReward(OnModel, frozen=True):
    """`Rewarded`."""

    text: str


class Bench(OnModel, frozen=True):
    """`Benched`."""

    workload: Workload = msgspec.field(default_factory=Workload)


class MeasureQuality(Command, frozen=True):
    """`QualityMeasured`. Needs no loaded model, and leaves one alone."""

    settings: Settings
    text: str | None = None  # None takes the bundled text.
    text_name: str = ""
    tokens: int = DEFAULT_TOKENS  # The most to read.


class Tune(Command, frozen=True):
    """`Tuned`, also after a cancel. Unloads the model, and sends `TuneUpdated` as it goes."""

    settings: Settings
    request: TuneRequest = msgspec.field(default_factory=TuneRequest)


class Sweep(Command, frozen=True):
    """`Swept`, also after a cancel. Unloads the model, and sends `SweepUpdated` as it goes."""

    settings: Settings
    request: SweepRequest


class Trace(OnModel, frozen=True):
    """`Traced`."""

    depth: int = 0
    tokens: int = trace_report.DEFAULT_TOKENS
    bandwidth: Bandwidth | None = None  # If there is none, it is measured.


class Watch(Query, frozen=True):
    """`Done`. From now on, samples do or do not carry the first model's `Activity`."""

    is_on: bool


class MeasureMachine(Command, frozen=True):
    """`Done`. Plans for this device and backend then come with estimates."""

    settings: Settings
    again: bool = False


class RateModels(Query, frozen=True):
    """`Done`, after a `ModelRated` for each."""

    models: tuple[str, ...]
    settings: Settings


class SearchHub(Query, frozen=True):
    """`LibraryListed`."""

    text: str


class RecordRace(Command, frozen=True):
    """`RaceRecorded`. Each entrant that fits sends `LaneStarted`, `Text` and `LaneRecorded`.

    Leaves nothing loaded.
    """

    entrants: tuple[Entrant, ...]
    prompt: str
    tokens: int = 96  # Then the reply ends with its sentence.


class AskTogether(OnModel, frozen=True):
    """`Done`, after `Voices` events: a reply to each prompt, at once. The history keeps none."""

    prompts: tuple[str, ...]
    tokens: int = 96  # Then each reply ends with its sentence.


class ProvePlacement(OnModel, frozen=True):
    """`PlacementProved`."""


class ProbeBandwidth(Command, frozen=True):
    """`BandwidthProbed`, from which `decode_ceiling` derives any plan's ceiling."""

    devices: tuple[str, ...] = ()  # Besides the host.


class DeviceAction(Command, frozen=True):
    """`Done`. `memory_cap` takes `fraction`; `snapshot` takes a `path` on the engine's machine."""

    action: Literal["free_cache", "reset_peak", "memory_cap", "snapshot"]
    device: str
    fraction: float = 1.0
    path: str = ""


class ClearCompileCache(Command, frozen=True):
    """`Done`."""


class Export(OnModel, frozen=True):
    """`Exported`: the loaded model as GGUF, at a `path` on the engine's machine."""

    path: str
    overwrite: bool = False


class StartServer(Query, frozen=True):
    """`ServerDescribed`. The server outlives loads and unloads, and sends `ServerChanged`."""

    options: ServerOptions = msgspec.field(default_factory=ServerOptions)
    settings: Settings = msgspec.field(default_factory=Settings)  # For the library's models.
    folders: tuple[str, ...] = ()


class StopServer(Query, frozen=True):
    """`ServerDescribed`. Unfinished requests fail."""


class DescribeServer(Query, frozen=True):
    """`ServerDescribed`."""


class DescribeHost(Command, frozen=True):
    """`HostDescribed`, for planning another engine's model."""

    settings: Settings
    may_measure: bool


class RunShare(Command, frozen=True):
    """Loads some layers of another engine's model, says `ShareLoaded`, and runs them for good."""

    settings: Settings
    share: Share
    expected: Fingerprint
    rank: int  # Its place in the ring of machines.
    size: int
    may_download: bool


class Introduce(Query, frozen=True):
    """`Done`. Passes on what another machine of the ring has `Introduced`."""

    key: str
    value: bytes


class ProveShare(Query, frozen=True):
    """`PlacementProved`."""


class KeepAlive(Command, frozen=True):
    """Has no result. From now on, the engine ends if it hears nothing for this long."""

    patience_s: float


AnyCommand = (
    Cancel
    | KeepAlive
    | DescribeHost
    | RunShare
    | Introduce
    | ProveShare
    | Export
    | StartServer
    | StopServer
    | DescribeServer
    | DescribeMachine
    | ListLibrary
    | Plan
    | FitChoices
    | Load
    | Unload
    | Chat
    | CountTokens
    | CountText
    | Generate
    | Embed
    | Classify
    | Rerank
    | ScoreReward
    | Bench
    | MeasureQuality
    | Tune
    | RecordRace
    | AskTogether
    | Sweep
    | Trace
    | Watch
    | MeasureMachine
    | RateModels
    | SearchHub
    | ProvePlacement
    | ProbeBandwidth
    | DeviceAction
    | ClearCompileCache
)
