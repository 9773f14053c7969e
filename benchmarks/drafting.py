"""Decode speed with drafting against without, on editing and on open-ended prompts.

    python benchmarks/drafting.py [MODEL] [--draft lookup] [--quant q4_0] [--rounds 1]

The two replies to a prompt advance in turns, so that both meet the same machine. Prints JSON.
"""

import argparse
import json
import sys
from statistics import median

import numadeck
from numadeck.protocol.results import ReplyStats

NOTICE = (
    "The library on Mill Street will close on Monday for repairs to its roof. While it is closed, "
    "books can be returned at the town hall, which is open from nine until five on weekdays. No "
    "fines will be charged for loans that end during the repairs. The reading group will meet in "
    "the school gym instead, and the story hour for children will move to the park."
)
FUNCTION = '''def summarize(orders):
    """Return the count and the total price of the paid orders."""
    count = 0
    total = 0.0
    for order in orders:
        if order.status == "paid":
            count += 1
            total += order.price * order.quantity
    return {"count": count, "total": round(total, 2)}'''
RECORD = json.dumps(
    {
        "name": "weather-station",
        "version": "1.4.2",
        "port": 8080,
        "sensors": ["temperature", "humidity", "pressure"],
        "storage": {"path": "/var/lib/weather", "keep_days": 30},
    },
    indent=2,
)
PROMPTS = {
    "editing": [
        f"Repeat this notice word for word, but change Monday to Friday.\n\n{NOTICE}",
        f"Quote the last three sentences of this notice exactly.\n\n{NOTICE}",
        f"Rename the variable total to revenue. Reply with the code only.\n\n{FUNCTION}",
        f"Change the port to 9090. Reply with the whole JSON only.\n\n{RECORD}",
    ],
    "open_ended": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "Explain to a child why the sky is blue.",
        "What should I think about before adopting a dog?",
        "Describe a walk through a market in a city that you invent.",
    ],
}


def race(models: list[numadeck.Model], prompt: str, max_tokens: int) -> list[ReplyStats]:
    messages = [{"role": "user", "content": prompt}]
    replies = [model.chat(messages, max_tokens=max_tokens, temperature=0) for model in models]
    tokens: list[list[int]] = [[] for _ in models]
    stats: dict[int, ReplyStats] = {}
    while running := [index for index in range(len(models)) if index not in stats]:
        behind = min(running, key=lambda index: len(tokens[index]))
        piece = next(replies[behind])
        tokens[behind] += piece.tokens
        if piece.stats:
            stats[behind] = piece.stats
    if tokens[0] != tokens[1]:
        sys.exit(f"Drafting changed the reply to: {prompt}")
    return [stats[index] for index in range(len(models))]


def measure(models: list[numadeck.Model], prompts: list[str], max_tokens: int) -> dict[str, object]:
    runs = [race(models, prompt, max_tokens) for prompt in prompts]
    runs = [run for run in runs if run[0].decode_tps]  # A one-token reply has no decode speed.
    ratios = [drafted.decode_tps / plain.decode_tps for plain, drafted in runs]
    proposed = sum(drafted.drafted_tokens for _, drafted in runs)
    accepted = sum(drafted.accepted_tokens for _, drafted in runs)
    return {
        "ratio": round(median(ratios), 3),
        "ratios": [round(ratio, 3) for ratio in ratios],
        "plain_tps": round(median(plain.decode_tps for plain, _ in runs), 1),
        "drafted_tps": round(median(drafted.decode_tps for _, drafted in runs), 1),
        "generated_tokens": sum(plain.generated_tokens for plain, _ in runs),
        "drafted_tokens": proposed,
        "acceptance": round(accepted / proposed, 3) if proposed else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="lookup")
    parser.add_argument("--quant", default="q4_0")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    settings = {
        "device": "cpu",
        "quant": options.quant,
        "threads": options.threads,
        "context": 1024,
    }
    with (
        numadeck.load(options.model, **settings) as plain,
        numadeck.load(options.model, draft=options.draft, **settings) as drafted,
    ):
        results = {
            kind: measure([plain, drafted], prompts * options.rounds, options.max_tokens)
            for kind, prompts in PROMPTS.items()
        }
    print(json.dumps(vars(options) | results, indent=2))


if __name__ == "__main__":
    main()
