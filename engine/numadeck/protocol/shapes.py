"""Addresses of models with random weights. Cheap, and safe to import in the window."""

import msgspec

from numadeck.bundled import resource

PREFIX = "random:"


class Shape(msgspec.Struct, frozen=True):
    model: str  # Opens it.
    description: str


def bundled_shapes() -> list[Shape]:
    """The smallest first."""
    configs = {
        path.stem: msgspec.json.decode(path.read_bytes())
        for path in resource("shapes").glob("*.json")
    }
    # A name starts with its billions of parameters, if it has any.
    names = sorted(configs, key=lambda name: int(name.partition("b-")[0]) if "b-" in name else 0)
    return [Shape(PREFIX + name, configs[name]["description"]) for name in names]


def random_source(model: str) -> str | None:
    """What follows "random:", or None for a model with real weights."""
    text = model.strip()
    return text[len(PREFIX) :].strip() if text.lower().startswith(PREFIX) else None
