"""ALiBi's slope for each head."""


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series; heads beyond a power of two take the steps in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2.0 ** (-4 * step / whole) for step in steps)
