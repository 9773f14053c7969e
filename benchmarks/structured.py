"""What a JSON schema's mask costs of the decode speed. Prints JSON."""

import argparse
import json
import statistics

import numadeck

MESSAGES = [{"role": "user", "content": "List ten rivers as JSON: name, length_km and a note."}]
RIVER = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "length_km": {"type": "integer"},
        "note": {"type": "string"},
    },
    "required": ["name", "length_km", "note"],
    "additionalProperties": False,
}
SHAPE = {"type": "json_schema", "schema": {"type": "array", "items": RIVER, "minItems": 10}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with numadeck.load(options.model, quant="q4_0", context=1024) as model:

        def rate(shape: dict[str, object] | None, seed: int) -> float:
            *_, last = model.chat(
                MESSAGES, response_format=shape, max_tokens=options.tokens, seed=seed
            )
            assert last.stats is not None
            return last.stats.decode_tps

        pairs = [(rate(None, seed), rate(SHAPE, seed)) for seed in range(options.rounds)]
    cost = 1 - statistics.median(masked / free for free, masked in pairs)
    free, masked = map(statistics.median, zip(*pairs, strict=True))
    figures = {"decode_tps": free, "masked_decode_tps": masked, "cost": cost}
    print(json.dumps(figures | {"cost_under_5_percent": cost < 0.05}, indent=2))


if __name__ == "__main__":
    main()
