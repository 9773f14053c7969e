"""benchmarks/gguf_vocabularies.py compares all of these with llama.cpp itself."""

import base64
import json
import re

import numpy as np
import pytest
import tokenizers
import transformers

from numadeck.checkpoints.gguf.vocabulary import named_pipeline
from tests.checkpoints.gguf_files import small_gguf
from tests.checkpoints.samples import TEXTS, Recorder, piece_model, text_of

SAMPLE = "It'S camelCase 12345 नमस्ते x+=1\n\n你好"


def with_vocabulary(path, model, tokens, kinds, extra=lambda writer: None):
    def add(writer):
        writer.add_tokenizer_model(model)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        extra(writer)

    return small_gguf(path / "a.gguf", extra=add)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mpt", "It|'|S| camelCase| 12345| नमस|्|त|े| x|+=|1|\n|\n|你好"),
        ("command-r", "It|'|S| camelCase| |1|2|3|4|5| नमस|्|त|े| x|+=|1|\n|\n|你好"),
        ("dbrx", "It|'S| camelCase| |123|45| नमस|्त|े| x|+=|1|\n\n|你好"),
        ("qwen35", "It|'S| camelCase| |1|2|3|4|5| नमस्ते| x|+=|1|\n\n|你好"),
        ("gpt-4o", "It'S| camel|Case| |123|45| नमस्ते| x|+=|1|\n\n|你好"),
        ("kimi-k2", "It'S| camel|Case| |123|45| नमस्ते| x|+=|1|\n\n|你好"),
        ("falcon", "It|'|S| camelCase| |123|45| नमस|्|त|े| x|+=|1|\n|\n|你好"),
        ("deepseek-llm", "It|'|S| camelCase| |12345| |नमस्ते| x|+=|1|\n|\n|你好"),
        ("deepseek-coder", "It|'|S| camelCase| |1|2|3|4|5| |नमस|्|त|े| x|+=|1|\n|\n|你好"),
        ("deepseek-v3", "It|'S| camelCase| |123|45| नमस्ते| x|+=|1|\n\n|你好"),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_places(name, expected):
    pieces = named_pipeline({}, [], name).pre_tokenizer.pre_tokenize_str(SAMPLE)
    assert "|".join(SAMPLE[start:stop] for _, (start, stop) in pieces) == expected


def test_gemma_4_merges_plain_text_with_byte_fallback(tmp_path):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    tokens += [*"▁aehlot\n", "▁t", "ll", "\n\n", "e▁t"]
    merges = [("▁", "t"), ("l", "l"), ("\n", "\n"), ("e", "▁t")]
    source = transformers.GemmaTokenizer({token: at for at, token in enumerate(tokens)}, merges)

    def add(writer):
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_bos_token_id(2)

    kinds = [3] * 5 + [6] * 256 + [1] * (len(tokens) - 261)
    tokenizer = text_of(with_vocabulary(tmp_path, "gemma4", tokens, kinds, add)).tokenizer
    for sample in [*TEXTS, "the tall\n\nhotel"]:
        assert tokenizer.encode(sample) == [2, *source.encode(sample, add_special_tokens=False)]
        assert tokenizer.decode(tokenizer.encode(sample)) == sample


def test_word_pieces_give_their_sources_ids(tmp_path):
    source = tokenizers.BertWordPieceTokenizer()
    source.train_from_iterator(TEXTS[:3] * 3, 80, show_progress=False)
    pieces = [*map(source.id_to_token, range(source.get_vocab_size()))]
    tokens = [*pieces[:5], *(p[2:] if p.startswith("##") else f"▁{p}" for p in pieces[5:])]

    def add(writer):
        writer.add_unk_token_id(1), writer.add_bos_token_id(2), writer.add_sep_token_id(3)

    kinds = [3] * 5 + [1] * (len(tokens) - 5)
    tokenizer = text_of(with_vocabulary(tmp_path, "bert", tokens, kinds, add)).tokenizer
    for sample in [*TEXTS, "QUIZ"]:
        assert tokenizer.encode(sample) == [2, *source.encode(sample).ids, 3]


@pytest.mark.parametrize("kind", [1, 3, 4])
@pytest.mark.parametrize(("name", "after"), [("any", "\nfox"), ("Phi-3-mini", "fox")])
def test_an_end_mark_of_any_type_is_one_token_and_stops(tmp_path, kind, name, after):
    source = piece_model(tmp_path)
    ids = range(source.get_piece_size())
    tokens = [*map(source.id_to_piece, ids), "<|im_end|>", "<|file_sep|>"]
    kinds = [2, 3, 3, *(6 if source.is_byte(n) else 1 for n in ids[3:]), kind, kind]

    def add(writer):
        writer.add_token_scores([*map(source.get_score, ids), -1000.0, -1000.0])
        writer.add_name(name)

    text = text_of(with_vocabulary(tmp_path, "llama", tokens, kinds, add))
    assert text.stop_ids == {2, 350, 351}
    assert text.tokenizer.encode("<|im_end|>\nfox") == [1, 350, *source.encode(after)]


def test_sampling_keys_are_used_or_named(tmp_path):
    def add(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", np.array([4, 9]).tolist())
        writer.add_sampling_mirostat(2), writer.add_sampling_xtc_probability(0.0)

    text = text_of(small_gguf(tmp_path / "a.gguf", extra=add), monitor := Recorder())
    assert text.suppressed_ids == {4, 9}
    assert "asks for mirostat, which" in monitor.warnings[0]


@pytest.mark.slow
def test_unigrams_give_the_ids_of_xlm_robertas_tokenizer(tmp_path):
    source = transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    described = json.loads(source.backend_tokenizer.to_str())
    tokens, scores = zip(*described["model"]["vocab"], strict=True)
    table = re.search(r'"precompiled_charsmap": "(.*?)"', json.dumps(described["normalizer"]))[1]

    def add(writer):
        writer.add_token_scores(scores)
        writer.add_precompiled_charsmap(base64.b64decode(table))
        writer.add_remove_extra_whitespaces(True)

    kinds = [3, 3, 3, 2] + [1] * (len(tokens) - 4)
    tokenizer = text_of(with_vocabulary(tmp_path, "t5", tokens, kinds, add)).tokenizer
    for sample in [*TEXTS, SAMPLE, "ﬁve  ①"]:
        assert tokenizer.encode(sample) == source.encode(sample)
    assert tokenizer.encode_pair("Why?", SAMPLE) == (source.encode("Why?", SAMPLE), None)
