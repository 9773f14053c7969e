"""Who can take part in a race, and the usual line-ups."""

from collections.abc import Sequence

from msgspec.structs import replace

from numadeck.formats import FORMATS
from numadeck.records.profiles import Profile
from numadeck.settings import Quant, Settings, Store
from numadeck_gui.formatting import short_name
from numadeck_gui.model.state import State

MOST_LANES = 4
_FORMATS: tuple[Quant, ...] = ("bf16", "q8_0", "q4_0", "fp32", "q6_k", "q5_k", "q4_k", "iq4_xs")
_STORES: tuple[Store, ...] = ("first", "mirror", "split")

Group = dict[str, Settings]


def groups(state: State, profiles: Sequence[Profile]) -> dict[str, Group]:
    """The first three of a group are its line-up. One of fewer than two cannot race alone."""
    own, preview = state.settings, state.preview
    plain = replace(own, head_quant="auto", weight_budget=None)
    shards = preview.review.plan.each_part[0].shards if preview else ()
    placements = {f"{each} placement": replace(own, placement=each) for each in _STORES}
    drafts = [own.draft, "mtp" if preview and preview.summary.has_mtp else None, "lookup"]
    kept = "model", "adapter", "device", "context", "hosts", "host_program"
    usual = Settings(**{name: getattr(own, name) for name in kept})
    return {
        "Formats": {
            quant: replace(plain, quant=quant, calibrate=own.calibrate and FORMATS[quant].error > 0)
            for quant in _FORMATS
        },
        "Placements": placements if len(shards) > 1 else {},
        "Drafting": {"No draft": replace(own, draft=None)}
        | {f"{short_name(each)} draft": replace(own, draft=each) for each in drafts if each},
        "Tuned against default": {"Default": usual, "Tuned" if state.tuned else "Yours": own},
        "Saved profiles": {f"“{each.name}”": each.settings for each in profiles},
    }
