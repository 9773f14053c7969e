"""Everything that the window shows, as plain data. Only the session changes it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from numadeck.protocol.events import EngineEnded, Failed, HostLost, Loaded
from numadeck.protocol.hosts import HostSample
from numadeck.protocol.machine_report import MachineReport
from numadeck.protocol.preview import Preview
from numadeck.protocol.remote import Remote
from numadeck.protocol.reports import (
    Abilities,
    Advice,
    Bandwidth,
    Ceiling,
    Placement,
    ResolvedDevice,
    Topology,
    decode_ceiling,
)
from numadeck.settings import Settings
from numadeck_gui.formatting import formats_label, short_name
from numadeck_gui.model.carrying_over import differences
from numadeck_gui.model.telemetry import Telemetry

LogTone = Literal["text", "muted", "warning", "bad"]
_MOST_LOG_ENTRIES = 2_000


def machine_name(remote: Remote | None) -> str:
    return remote.label if remote else "this machine"


class LogEntry(NamedTuple):
    time: float
    text: str
    tone: LogTone

    @property
    def labelled(self) -> str:
        return {"warning": "Warning: ", "bad": "Error: "}.get(self.tone, "") + self.text


@dataclass
class State:
    settings: Settings
    remote: Remote | None = None  # Where the engine runs, if not here.
    machine: MachineReport | None = None
    bandwidth: Bandwidth | None = None
    ended: EngineEnded | None = None  # Set from the engine's death until its restart.
    lost: HostLost | None = None  # Set from a host's failure until the next load.
    is_silent: bool = False  # It has not ended, but nothing has come from it for seconds.
    untuned: Settings | None = None  # `settings` without Tune's choices, if it made any.

    # What `settings` would load, or why they would not. Both lag while `is_planning`.
    preview: Preview | None = None
    refusal: Failed | None = None
    is_planning: bool = False
    idle_torch_bytes: int = 0  # The part of the preview's peaks that torch left behind.
    rejected_edit: Failed | None = None

    is_loading: bool = False
    incoming: Preview | None = None  # The plan of the load in progress.
    loaded_weights: set[str] = field(default_factory=set)
    model: Loaded | None = None
    model_settings: Settings | None = None  # As they were when Load was pressed.
    proof: Placement | None = None
    is_proving: bool = False

    first_token_s: float | None = None
    decode_tps: float | None = None
    replies: float = 1.0  # That shared `decode_tps`, on average.
    prefill_tps: float | None = None
    host_times: dict[str, HostSample] = field(default_factory=dict)  # The latest that saw steps.
    telemetry: Telemetry = field(default_factory=Telemetry)

    log: deque[LogEntry] = field(default_factory=lambda: deque(maxlen=_MOST_LOG_ENTRIES))
    news: LogEntry | None = None  # The latest entry that is not the engine's raw output.

    @property
    def topology(self) -> Topology | None:
        return self.machine.topology if self.machine else None

    @property
    def device(self) -> ResolvedDevice | None:
        """What `settings` resolve to."""
        return self.machine.resolved if self.machine else None

    @property
    def abilities(self) -> Abilities | None:
        """Of what `settings` would run on: both executors, if the model is divided."""
        if self.preview and self.preview.review.plan.parts:
            return self.preview.review.plan.abilities
        return self.device.abilities if self.device else None

    @property
    def ceiling(self) -> Ceiling | None:
        return self.ceiling_of(self.model.preview if self.model else None)

    @property
    def links_s(self) -> float | None:
        """What a step of a spread model lately spent between its machines."""
        return next((each.links_s for each in self.host_times.values()), None)

    def step_s(self, host: str) -> float | None:
        """And on one of them. The engine's own has no name."""
        if host:
            return times.step_s if (times := self.host_times.get(host)) else None
        return next((each.last_s for each in self.host_times.values()), None)

    @property
    def can_chat(self) -> bool:
        model = None if self.is_loading else self.model
        return bool(
            model and model.facts.has_tokenizer and model.preview.summary.task == "generate"
        )

    @property
    def is_drafting(self) -> bool:
        return bool(self.model and self.model.preview.settings.draft)

    @property
    def ceiling_share(self) -> float | None:
        """One user's, since replies that run together share each reading of the weights."""
        if (ceiling := self.ceiling) and self.decode_tps:
            return self.decode_tps / self.replies / ceiling.tokens_per_second
        return None

    @property
    def is_above_ceiling(self) -> bool:
        return round(self.ceiling_share or 0, 2) > 1  # In whole percent, as it is shown.

    def ceiling_of(self, preview: Preview | None) -> Ceiling | None:
        """Derived here, because the measured bandwidth outlives a restarted engine."""
        if preview is None or self.bandwidth is None or preview.summary.task != "generate":
            return None
        return decode_ceiling(preview.review.plan, preview.review.traffic, self.bandwidth)

    @property
    def model_name(self) -> str:
        return short_name(self.model.preview.settings.model) if self.model else ""

    @property
    def model_format(self) -> str:
        return self.model.preview.review.choices["quant"].value if self.model else ""

    @property
    def model_formats(self) -> str:
        """With the head's, where that was not left to Auto."""
        return formats_label(self.model_format, self.model.preview.settings) if self.model else ""

    @property
    def restart_verb(self) -> str:
        return "Reconnect" if self.remote else "Restart the engine"

    @property
    def failure(self) -> Failed | None:
        """The latest thing that is wrong with the settings."""
        return self.rejected_edit or self.refusal

    @property
    def obstacle_to_settings(self) -> str:
        """Why they cannot be used, if that is known."""
        failure = self.rejected_edit or (None if self.is_planning else self.refusal)
        return failure.cause if failure else ""

    @property
    def tuned(self) -> set[str]:
        """The names of the settings that Tune chose."""
        return differences(self.settings, self.untuned) if self.untuned else set()

    @property
    def advice(self) -> tuple[Advice, ...]:
        """From the machine, the plan and the loaded model, each topic once."""
        sources = (
            self.machine,
            self.preview and self.preview.review,
            self.model and self.model.facts,
        )
        found = {each.topic: each for source in sources if source for each in source.advice}
        return tuple(found.values())

    @property
    def changed(self) -> set[str]:
        """The names of the settings that differ from those of the loaded model."""
        if self.model is None or self.model_settings is None:
            return set()
        return differences(self.settings, self.model_settings) - {"overcommit"}
