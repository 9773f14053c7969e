"""Compares the ids that numadeck and llama.cpp give for the tokenizers in GGUF files.

    python benchmarks/gguf_vocabularies.py --llama-bin DIR [FILE.gguf ...]

Without files, it compares every byte-level pre-tokenizer on a vocabulary whose merges cross all
boundaries, so that any cut in another place shows.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import regex
import tokenizers

from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.gguf.header import read_header
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.text import load_text
from numadeck.checkpoints.gguf.tokenizer_kinds import (
    PRE_TOKENIZERS,
    check_tokenizer_kind,
    pre_tokenizer_name,
)
from numadeck.errors import UnsupportedModelError
from numadeck.monitor import Monitor

PARTS = (
    *("the", "The", "NASA", "camelCase", "it's", "I'LL", "naïve", "e\u0301", "Ärger", "Мир", "𝐀"),
    *("你好", "かな", "हिन्दी", "ไทย", "مرحبا", "🙂", "∑", "€", "、", "。", "！", "“", "²"),
    *("1", "22", "333", "1234567", "3.14", "x86_64", "/", "(", "!?", "+=", "`", "$", "~", "|"),
    *(" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n"),
)


def mixed_text(parts: Sequence[str]) -> str:
    return "x" + "".join(random.Random(0).choices(parts, k=4000)) + "x"


def generated_files(folder: Path) -> Iterator[Path]:
    source = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    source.pre_tokenizer = byte_level
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, show_progress=False, initial_alphabet=byte_level.alphabet()
    )
    source.train_from_iterator([mixed_text(PARTS)], trainer)
    merges = [" ".join(pair) for pair in json.loads(source.to_str())["model"]["merges"]]
    for name in (name for name, kind in PRE_TOKENIZERS.items() if kind.byte_level):
        writer = gguf.GGUFWriter(path := folder / f"{name}.gguf", "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_list([*map(source.id_to_token, range(source.get_vocab_size()))])
        writer.add_token_merges(merges)
        writer.add_bos_token_id(0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        yield path


def verdict(path: Path, program: Path) -> str:
    header = read_header(ModelFiles(path.parent, path.name), path.name)
    metadata = Metadata(header.metadata, path.name)
    try:
        check_tokenizer_kind(metadata)
    except UnsupportedModelError as error:
        return f"refused: {error.cause}"
    model_text = load_text(metadata, Monitor())
    tokenizer = model_text.require_tokenizer()
    stops = [*map(tokenizer.spelling, sorted(model_text.stop_ids))]
    texts = {"same": mixed_text([*PARTS, *stops])}
    if pre_tokenizer_name(metadata) == "kimi-k2":  # A known difference: see docs/checkpoints.md.
        plain = [regex.sub(r"[\p{Lu}\p{M}]", "", part) for part in PARTS]
        texts["differs only at capitals and combining marks"] = mixed_text([*plain, *stops])
    command = [program, "--model", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    for agreement, text in texts.items():
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if done.returncode:
            return "not compared: this llama.cpp cannot open it"
        if json.loads(done.stdout) == tokenizer.encode(text):
            return agreement
    return "DIFFERENT"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="Holds llama-tokenize.")
    parser.add_argument("files", nargs="*", type=Path)
    options, differs = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        for path in options.files or generated_files(Path(folder)):
            found = verdict(path, options.llama_bin / "llama-tokenize")
            differs |= found == "DIFFERENT"
            print(f"{path.stem}: {found}")
    sys.exit(differs)


if __name__ == "__main__":
    main()
