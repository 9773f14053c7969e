"""Running totals of a model's work, for live charts."""

from dataclasses import dataclass, replace

_SAMPLE_TOKENS = 4  # Of a reply, for each sample of its speed.


@dataclass(frozen=True, slots=True)
class Totals:
    prefill_tokens: int = 0
    prefill_s: float = 0.0
    decode_tokens: int = 0
    decode_s: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reply_s: float = 0.0  # `decode_s`, counted once for each reply that shared it.

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(*(getattr(self, name) - getattr(earlier, name) for name in self.__slots__))

    @property
    def prefill_tps(self) -> float | None:
        return self.prefill_tokens / self.prefill_s if self.prefill_tokens else None

    @property
    def decode_tps(self) -> float | None:
        return self.decode_tokens / self.decode_s if self.decode_tokens else None

    @property
    def replies(self) -> float:
        """How many decoded together, on average."""
        return self.reply_s / self.decode_s if self.decode_s else 1.0

    @property
    def acceptance(self) -> float | None:
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None


class Meter:
    """One thread at a time adds; any thread may read `totals`, which is swapped whole."""

    def __init__(self, parent: "Meter | None" = None) -> None:
        self.totals = Totals()
        self._parent = parent

    def prefilled(self, tokens: int, seconds: float) -> None:
        old = self.totals
        self.totals = replace(
            old, prefill_tokens=old.prefill_tokens + tokens, prefill_s=old.prefill_s + seconds
        )
        if self._parent:
            self._parent.prefilled(tokens, seconds)

    def decoded(
        self, tokens: int, seconds: float, drafted: int = 0, accepted: int = 0, replies: float = 1
    ) -> None:
        old = self.totals
        self.totals = Totals(
            old.prefill_tokens,
            old.prefill_s,
            old.decode_tokens + tokens,
            old.decode_s + seconds,
            old.drafted_tokens + drafted,
            old.accepted_tokens + accepted,
            old.reply_s + replies * seconds,
        )
        if self._parent:
            self._parent.decoded(tokens, seconds, drafted, accepted, replies)


class ReplyMeter(Meter):
    """Samples one reply's speed as it is counted, because its reader may be far behind."""

    def __init__(self) -> None:
        super().__init__()
        self._rates: list[float] = []
        self._sampled = Totals()

    def decoded(
        self, tokens: int, seconds: float, drafted: int = 0, accepted: int = 0, replies: float = 1
    ) -> None:
        super().decoded(tokens, seconds, drafted, accepted, replies)
        rest = self.totals.since(self._sampled)
        if rest.decode_tps and rest.decode_tokens >= _SAMPLE_TOKENS:
            self._rates.append(rest.decode_tps)
            self._sampled = self.totals

    def rates(self) -> list[float]:
        """Tokens per second along the reply, once it has ended."""
        rest = self.totals.since(self._sampled).decode_tps
        return [*self._rates, rest] if rest else self._rates.copy()
