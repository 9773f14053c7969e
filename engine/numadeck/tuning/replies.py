"""Real replies, for what random tokens cannot show: drafting, and the demo."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.runtime.decoding import Decoding
from numadeck.runtime.runner import Runner
from numadeck.settings.sampling import Sampling

# One repeats its prompt and one does not, as a day's work does.
_PROMPTS = (
    "Fix the typos: The nigth train left the old staton at nine, and its lamps lit the wet feilds.",
    "Explain why the sky is blue.",
)
_LEAST_TOKENS = 32  # A drafter first times a few plain steps.
_SENTENCE_END = re.compile(r"""(?:[^\W\dA-Z]{3}[.!?]["”')]*|[。！？]["”」]*)\s*$""")
_TAIL = 4  # Tokens that hold a sentence's last word.


def reply_rates(runner: Runner, workload: Workload, monitor: Monitor) -> tuple[float, ...]:
    """Decoded tokens a second in each repeat, for all users together, with any drafting."""
    sampling = Sampling(max_tokens=max(workload.decode, _LEAST_TOKENS), temperature=0)
    openings = [runner.open_chat([{"role": "user", "content": each}], monitor) for each in _PROMPTS]
    together = [openings[at % len(openings)] for at in range(workload.users)]
    rates = []
    for _ in range(workload.repeats):
        before = runner.meter.totals
        for group in [together] if workload.users > 1 else [[each] for each in openings]:
            replies = [runner.decoding(each, sampling, endless=True) for each in group]
            for _delivery in runner.run(replies, monitor):
                pass
        rates.append(runner.meter.totals.since(before).decode_tps or 0.0)
    return tuple(rates)


def whole_sentences(runner: Runner, prompt: str, sampling: Sampling, monitor: Monitor) -> Decoding:
    """A reply that goes on from `max_tokens` to the end of its sentence, for as many again."""
    opening = runner.open_chat([{"role": "user", "content": prompt}], monitor)
    tokenizer, least = runner.text.require_tokenizer(), sampling.max_tokens or 0

    def is_over(tokens: Sequence[int]) -> bool:
        if len(tokens) < len(opening.tokens) + least:
            return False
        tail = b"".join(map(tokenizer.token_bytes, tokens[-_TAIL:]))
        return bool(_SENTENCE_END.search(tail.decode(errors="replace")))

    reply = runner.decoding(opening, replace(sampling, max_tokens=2 * least))
    reply.is_over = is_over
    return reply
