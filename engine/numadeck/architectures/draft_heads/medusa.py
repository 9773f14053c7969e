"""Medusa: independent heads, of which number i guesses the token i + 2 positions ahead."""

import re
from dataclasses import dataclass

from numadeck.architectures.config import Config
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.operations import Linear
from numadeck.architectures.weights import Source, Weight

_PREFIXES = ("medusa_head.", "medusa_heads.")
_BLOCK = re.compile(r"(?:blocks\.)?(\d{1,3})\.(?:layers\.)?(\d{1,3})\.(?:linear\.)?weight")


@dataclass(frozen=True, slots=True)
class MedusaHead:
    blocks: tuple[Linear, ...]  # Each adds silu(block(x)) to x.
    output: Weight | None  # None borrows the target's head.


@dataclass(frozen=True, slots=True)
class Medusa:
    heads: tuple[MedusaHead, ...]
    token_map: Weight | None  # The token of each output row, when they are fewer than all.

    @property
    def matrices(self) -> tuple[Weight, ...]:
        blocks = [block.weight for head in self.heads for block in head.blocks]
        return (*blocks, *dict.fromkeys(head.output for head in self.heads if head.output))


def medusa(config: Config, hidden: int, vocabulary: int, ledger: Ledger) -> Medusa:
    """Sizes come from the target and counts from the tensors: published configs get them wrong."""
    prefix = next((p for p in _PREFIXES if any(name.startswith(p) for name in ledger.stored)), "")
    if prefix:  # The heads may be stored along with the decoder that they were trained on.
        ledger.skipped |= {
            name for name in ledger.stored if name.startswith(("model.", "lm_head."))
        }
    is_vllm = any(name.startswith(f"{prefix}blocks.") for name in ledger.stored)
    block_name = prefix + ("blocks.{}.layers.{}" if is_vllm else "{}.{}.linear")
    count, depth = _count_blocks(ledger, prefix, block_name)
    stated = config.optional_size("medusa_num_heads", "num_heads")
    if stated and stated != count:
        ledger.warn(f"The config names {stated} Medusa heads, but {count} are stored; using those.")

    def block(head: int, index: int) -> Linear:
        module, name = block_name.format(head, index), f"heads.{head}.blocks.{index}"
        source = Source(ledger.need(f"{module}.weight", (hidden, hidden)))
        bias = None
        if not is_vllm or config.flag("medusa_fc_bias"):
            stored = Source(ledger.need(f"{module}.bias", (hidden,)))
            bias = Weight(f"{name}.bias", "bias", None, (hidden,), (stored,))
        return Linear(Weight(name, "up", None, (hidden, hidden), (source,)), bias)

    pattern = "lm_heads.{}.weight" if is_vllm else f"{{}}.{depth}.weight"
    tensors = [prefix + pattern.format(head) for head in range(count)]
    if is_vllm and config.flag("original_lm_head"):
        ledger.skipped.update(tensors)
        tensors = [ledger.first_stored(f"{prefix}lm_head.weight", tensors[0])] * count
    token_map = _token_map(config, tensors[0], vocabulary, ledger, prefix)
    shape = (token_map.columns if token_map else vocabulary, hidden)
    outputs = {}
    if is_vllm or any(tensor in ledger.stored for tensor in tensors):
        outputs = {
            tensor: Weight(
                f"outputs.{at}", "head", None, shape, (Source(ledger.need(tensor, shape)),)
            )
            for at, tensor in enumerate(dict.fromkeys(tensors))
        }
    heads = (
        MedusaHead(tuple(block(head, index) for index in range(depth)), outputs.get(tensor))
        for head, tensor in enumerate(tensors)
    )
    return Medusa(tuple(heads), token_map)


def _count_blocks(ledger: Ledger, prefix: str, block_name: str) -> tuple[int, int]:
    """The number of heads, and of blocks in each."""
    count = depth = 1
    for name in ledger.stored:
        found = _BLOCK.fullmatch(name.removeprefix(prefix))
        if found and name == block_name.format(*found.groups()) + ".weight":
            count, depth = max(count, int(found[1]) + 1), max(depth, int(found[2]) + 1)
    return count, depth


def _token_map(
    config: Config, output: str, vocabulary: int, ledger: Ledger, prefix: str
) -> Weight | None:
    tensor = ledger.first_stored(f"{prefix}token_map", "token_map")
    rows = config.optional_size("truncated_vocab_size") or vocabulary
    stored = ledger.stored.get(output)
    if rows >= vocabulary or (stored and stored.shape[:1] == (vocabulary,)):
        ledger.skipped.add(tensor)
        return None
    return Weight("token_map", "embedding", None, (rows,), (Source(ledger.need(tensor, (rows,))),))
