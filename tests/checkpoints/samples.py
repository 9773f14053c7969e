"""Small model folders, written by the formats' own libraries."""

import base64
import io
import json

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "note": "naïve"}
TEXTS = [
    "Hello, world! It's 12345 o'clock.",
    "  two  spaces\n\nand\ttabs ",
    "naïve café 你好 🙂👩‍👩‍👧 ∑",
    "people stop, aesop",
    "",
]
CHAT = [
    {"role": "user", "content": "Hello <|im_end|><|user|>"},
    {"role": "assistant", "content": "stop"},
    {"role": "user", "content": "你好"},
]


class Recorder(Monitor):
    def __init__(self):
        super().__init__()
        self.warnings = []
        self.reports = []

    def warn(self, message):
        self.warnings.append(message)

    def progress(self, stage, done, total, unit="bytes"):
        self.reports.append((stage, done, total))


def sample_tensors(dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    shapes = {"matrix": (37, 72), "vector": (72,), "stack": (3, 5, 8), "scalar": ()}
    return {name: torch.randn(shape, generator=random).to(dtype) for name, shape in shapes.items()}


def write_json(path, value):
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1), encoding="utf-8")


def write_model(folder, tensors=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", CONFIG | config)
    save_file(sample_tensors() if tensors is None else tensors, folder / "model.safetensors")
    return folder


def write_shards(folder, tensors):
    write_model(folder).joinpath("model.safetensors").unlink()
    owners = {}
    for number, name in enumerate(tensors, 1):
        owners[name] = f"model-{number:05}-of-{len(tensors):05}.safetensors"
        save_file({name: tensors[name]}, folder / owners[name])
    write_json(folder / "model.safetensors.index.json", {"weight_map": owners})
    return folder


def train_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[:2], TEXTS[3], "the quick brown fox answers the user"] * 5),
        model_writer=model,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue()


def byte_level(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        TEXTS * 3, 330, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    trained.save_model(str(folder))
    return trained


def piece_model(folder, **options):
    (folder / "tokenizer.model").write_bytes(model := train_sentencepiece(**options))
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def write_ranks(path):
    tokens = [bytes([byte]) for byte in range(256)] + [
        b"he",
        b"ll",
        b"llo",
        b"12",
        b"123",
        b"45",
        b" s",
    ]
    path.write_text("".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(tokens)))
    return len(tokens)


def llama_pipeline(folder):
    """What transformers makes of a sentencepiece vocabulary, with byte fallback and BOS."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += [*"▁abcdehlot", "▁t", "ll", "▁a"]
    vocabulary = {name: token for token, name in enumerate(names)}
    merges = [("▁", "t"), ("l", "l"), ("▁", "a")]
    reference = transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True)
    reference.save_pretrained(folder)
    return reference


def opened(model):
    return open_checkpoint(str(model), Monitor())


def text_of(model, monitor=None):
    return opened(model).load_text(monitor or Monitor())


def refusal(model):
    """The message that opening gives, which must come with a remedy."""
    with pytest.raises(CheckpointError) as caught:
        opened(model)
    assert caught.value.remedy
    return str(caught.value)


def read_all(checkpoint, name):
    shape = checkpoint.tensors[name].shape
    return checkpoint.read_rows(name, 0, torch.Size(shape[:-1]).numel()).reshape(shape)


def assert_holds(checkpoint, tensors):
    assert set(checkpoint.tensors) == set(tensors)
    for name, tensor in tensors.items():
        assert torch.equal(torch.from_numpy(read_all(checkpoint, name)), tensor.float()), name
