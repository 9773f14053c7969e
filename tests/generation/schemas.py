"""Seeded JSON schemas whose instances are short."""

import random


def random_schema(seed):
    draw = random.Random(seed)

    def leaf():
        low = draw.randint(-50, 50)
        return draw.choice(
            [
                {"type": "boolean"},
                {
                    "type": ["integer", "null"],
                    "minimum": low,
                    "maximum": low + draw.randint(0, 500),
                },
                {
                    "type": "number",
                    "exclusiveMinimum": low,
                    "maximum": low + 1.5,
                    "multipleOf": 0.5,
                },
                {
                    "type": "string",
                    "minLength": draw.randint(0, 2),
                    "maxLength": draw.randint(2, 9),
                },
                {"type": "string", "pattern": r"^[A-Z]{2}-[0-9]{1,3}$"},
                {"type": "string", "enum": ["red", 'a "b"', "grün", "7"]},
                {"const": low},
                {"$ref": "#/$defs/size"},
                {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "boolean"}]},
            ]
        )

    def value(depth):
        kind = draw.choice(["leaf"] * 3 + ["array", "object"]) if depth else "leaf"
        if kind == "array":
            return {
                "type": "array",
                "items": value(depth - 1),
                "minItems": draw.randint(0, 1),
                "maxItems": 2,
            }
        return record(depth - 1) if kind == "object" else leaf()

    def record(depth):
        names = draw.sample(["name", "size", "tags", "is_on", "where"], draw.randint(1, 3))
        return {
            "type": "object",
            "properties": {name: value(depth) for name in names},
            "required": draw.sample(names, draw.randint(1, len(names))),
            "additionalProperties": False,
        }

    return record(2) | {"$defs": {"size": {"type": "string", "enum": ["S", "M", "L"]}}}
