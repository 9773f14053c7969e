"""Tiny random checkpoints in each family's real layout, with transformers as their oracle."""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import foreign_layouts
from tests.support.tiny_cases import CASES, ENCODER_CASES, VOCABULARY

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # Ids 256 to 258.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "reward": "AutoModelForTokenClassification",
}
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class TinyModel:
    """Its folder is shared between tests: change a `variant`, never the original."""

    path: Path
    reference: torch.nn.Module  # The transformers model.
    oracle: Callable | None = None

    @property
    def config(self):
        return json.loads((self.path / "config.json").read_text())

    @property
    def tensors(self):
        return load_file(self.path / "model.safetensors")

    @torch.no_grad()
    def logits(self, tokens, prompt_length=None):
        """[tokens, outputs]. With `prompt_length`, the later tokens are decoded one by one."""
        tokens = [int(token) for token in tokens]
        prompt_length = prompt_length or len(tokens)
        if self.oracle:
            return self.oracle(tokens, prompt_length).numpy()
        # Dynamic rope remembers the longest sequence that it has seen.
        model = copy.deepcopy(self.reference)
        output = model(torch.tensor([tokens[:prompt_length]]), use_cache=True)
        rows = [output.logits[0]]
        for token in tokens[prompt_length:]:
            output = model(torch.tensor([[token]]), cache=output.past_key_values)
            rows.append(output.logits[0])
        return torch.cat(rows).numpy()

    @torch.no_grad()
    def hidden(self, tokens):
        """[tokens, hidden size], after the final norm."""
        ids = torch.tensor([[int(token) for token in tokens]])
        return self.reference.base_model(ids).last_hidden_state[0].numpy()

    def variant(self, config=None, tensors=None):
        """A copy with another whole config or set of tensors. The oracle stays the same."""
        path = new_folder()
        shutil.copytree(self.path, path, dirs_exist_ok=True)
        write_checkpoint(path, self.config if config is None else config, tensors)
        return replace(self, path=path)


def tiny_model(name="llama", *, tokenizer=False, task="generate", seed=0, **changes):
    """The case `name` of `tiny_cases.CASES`, with `changes` to its transformers config."""
    return _build(name, tokenizer, task, seed, json.dumps(changes, sort_keys=True))


def tiny_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


def new_folder():
    """An empty folder that lasts until the tests end."""
    return Path(tempfile.mkdtemp(dir=_root()))


def write_checkpoint(path, config, tensors):
    (path / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, path / "model.safetensors", {"format": "pt"})


def write_tokenizer(path):
    """One token for each byte, then `SPECIAL_TOKENS`, with a ChatML template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(path / "tokenizer.json"))
    settings = {"eos_token": SPECIAL_TOKENS[2], "chat_template": CHAT_TEMPLATE}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))


@functools.cache
def _root():
    root = tempfile.mkdtemp(prefix="tiny-models-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


@functools.cache
def _build(name, tokenizer, task, seed, changes):
    case, path = (CASES | ENCODER_CASES)[name], new_folder()
    values = copy.deepcopy(case.config) | json.loads(changes)
    config = transformers.AutoConfig.for_model(case.model_type, **values)
    auto_class = getattr(transformers, _AUTO_CLASSES[task])
    if case.wrapper:
        model_type, outer = copy.deepcopy(case.wrapper)
        text = copy.deepcopy(values) | {"model_type": case.model_type}
        config = transformers.AutoConfig.for_model(model_type, text_config=text, **outer)
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    _randomize(model, seed)
    oracle = None
    if case.layout:
        stored_config, tensors, oracle = getattr(foreign_layouts, case.layout)(
            model, **case.options
        )
        write_checkpoint(path, stored_config, tensors)
    else:
        model.save_pretrained(path)
    if tokenizer:
        write_tokenizer(path)
    return TinyModel(path, model, oracle)


@torch.no_grad()
def _randomize(model, seed):
    """Give every norm and bias real work, and keep activations near 1."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            experts = torch.rand(len(tensor), model.config.num_local_experts, generator=generator)
            tensor.copy_(experts.argsort(1)[:, : tensor.shape[1]])
        elif not tensor.is_floating_point():
            continue
        elif name.endswith("A_log"):  # Slow enough for old tokens to matter.
            tensor.copy_(noise - 2)
        elif name.endswith("bias"):
            tensor.copy_(0.2 * noise)
        elif tensor.ndim <= 1:
            tensor.copy_(1 + 0.2 * noise)
        else:
            tensor.copy_(noise * tensor.shape[-1] ** -0.5)
