"""The marks that families put around their reasoning."""

from dataclasses import dataclass

from numadeck.text.replies.declaration import FieldSpec, Region, region


@dataclass(frozen=True)
class Thoughts:
    open: str
    close: str
    answer: str = ""  # What then opens the answer.
    skipped: str = ""  # A pattern of marks that say nothing.
    can_recur: bool = False  # Also after the answer has begun.

    @property
    def region(self) -> Region:
        return region(
            "reasoning", FieldSpec(open=self.open, close=self.close), only_leads=not self.can_recur
        )


THINK = Thoughts("<think>", "</think>")
_HARMONY_SKIPPED = (
    r"<\|end\|>|<\|start\|>assistant"
    r"|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w+)?<\|message\|>"
)
# Each under what gives it away in a chat template.
KNOWN = {
    "<|channel|>": Thoughts(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        _HARMONY_SKIPPED,
        can_recur=True,
    ),
    "<channel|>": Thoughts("<|channel>thought", "<channel|>"),
    "[THINK]": Thoughts("[THINK]", "[/THINK]"),
    "<mm:think>": Thoughts("<mm:think>", "</mm:think>"),
    "<seed:think>": Thoughts("<seed:think>", "</seed:think>"),
    "<response>": Thoughts("<think>", "</think>", skipped="</?response>"),
    "</think>": THINK,
}
