"""A real model, built to answer any prompt with given pieces of text."""

from itertools import pairwise

import tokenizers
import torch

from tests.checkpoints.samples import write_json
from tests.support.tiny_models import CHAT_TEMPLATE, tiny_model

THINKING_TEMPLATE = CHAT_TEMPLATE + (
    "{% if add_generation_prompt and enable_thinking is defined and not enable_thinking %}"
    "<think></think>{% endif %}"
)


def scripted_model(
    *chain, special=(), generation=None, context=4096, loops=False, **tokenizer_options
):
    """Its folder. Each piece is one token, which leads to the next, so they must all differ."""
    model = tiny_model(
        tokenizer=True, hidden_size=288, num_hidden_layers=1, max_position_embeddings=context
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(model.path / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([piece for piece in chain if tokenizer.token_to_id(piece) is None])
    ids = [*map(tokenizer.token_to_id, chain if loops else [*chain, "<|im_end|>"])]
    tensors = {name: torch.full_like(each, "norm" in name) for name, each in model.tensors.items()}
    tensors["model.embed_tokens.weight"].fill_diagonal_(1)
    tensors["lm_head.weight"][ids[0]] = 1
    for token, successor in pairwise(ids):
        tensors["lm_head.weight"][successor, token] = 2
    path = model.variant(tensors=tensors).path
    tokenizer.save(str(path / "tokenizer.json"))
    write_json(path / "generation_config.json", generation or {})
    options = {"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE} | tokenizer_options
    write_json(path / "tokenizer_config.json", options)
    return path
