import base64
import json
import random
import shutil

import pytest
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from numadeck.errors import PromptError
from numadeck.settings import DEFAULT_MODEL
from tests.checkpoints.samples import (
    CHAT,
    TEXTS,
    Recorder,
    byte_level,
    llama_pipeline,
    piece_model,
    text_of,
    write_json,
    write_model,
    write_ranks,
)
from tests.support.tiny_models import tiny_model


def test_the_default_model_matches_transformers():
    text = text_of(DEFAULT_MODEL)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL)
    for sample in TEXTS:
        assert text.tokenizer.encode(sample) == reference.encode(sample)
        assert text.tokenizer.decode(reference.encode(sample)) == sample
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert text.encode_chat(CHAT) == expected
    assert text.stop_ids == {reference.eos_token_id}
    ids = random.Random(0).choices(range(len(reference)), k=3000)
    assert text.tokenizer.decode(ids, skip_special=False) == reference.decode(ids)


@pytest.mark.parametrize(
    ("model_type", "oracle"), [("gpt2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")]
)
def test_vocabulary_and_merges_match_transformers(tmp_path, model_type, oracle):
    byte_level(write_model(tmp_path, model_type=model_type))
    reference = getattr(transformers, oracle).from_pretrained(tmp_path)
    (tmp_path / "merges.txt").write_bytes(
        (tmp_path / "merges.txt").read_bytes().replace(b"\n", b"\r\n")
    )
    tokenizer = text_of(tmp_path).tokenizer
    for sample in [*TEXTS, "a<|endoftext|>e\u0301"]:
        assert tokenizer.encode(sample) == reference.encode(sample)


def test_byte_fallback_matches_transformers(tmp_path):
    reference = llama_pipeline(write_model(tmp_path))
    tokenizer = text_of(tmp_path).tokenizer
    for sample in TEXTS:
        ids = reference.encode(sample)
        assert tokenizer.encode(sample) == ids
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_sentencepiece_alone_matches_its_library(tmp_path):
    reference = piece_model(write_model(tmp_path))
    text = text_of(tmp_path)
    for sample in TEXTS:
        assert text.tokenizer.encode(sample) == [1, *reference.encode(sample)]
        assert text.tokenizer.decode([1, *reference.encode(sample), 2]) == sample
    assert text.stop_ids == {2}


@pytest.mark.parametrize("legacy", [True, False])
def test_only_legacy_sentencepiece_puts_a_space_after_specials(tmp_path, legacy):
    piece_model(write_model(tmp_path))
    added = {"350": {"content": "<tool>", "special": False}}
    write_json(
        tmp_path / "tokenizer_config.json", {"legacy": legacy, "added_tokens_decoder": added}
    )
    tokenizer = text_of(tmp_path).tokenizer
    ids = tokenizer.encode("the</s>fox<tool>")
    assert (ids.count(2), ids[-1]) == (1, 350)
    assert tokenizer.decode(ids) == ("the fox<tool>" if legacy else "thefox<tool>")


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        (
            {"added_tokens_decoder": {"350": {"content": "<t>", "rstrip": True}}},
            "<t> \nfox",
            "<t>fox",
        ),
        (
            {"added_tokens_decoder": {"350": {"content": "<t>", "lstrip": True}}},
            "fox <t>",
            " fox<t>",
        ),
        ({"add_prefix_space": False}, "fox", "fox"),
    ],
)
def test_sentencepiece_follows_the_options_about_spaces(tmp_path, options, text, expected):
    piece_model(write_model(tmp_path))
    write_json(tmp_path / "tokenizer_config.json", options)
    tokenizer = text_of(tmp_path).tokenizer
    assert "".join(map(tokenizer.spelling, tokenizer.encode(text, add_special=False))) == expected


@pytest.mark.parametrize("write", [piece_model, llama_pipeline])
def test_both_vocabulary_files_frame_a_text_alike(tmp_path, write):
    write(write_model(tmp_path))
    options = {
        "add_bos_token": True,
        "add_eos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    write_json(tmp_path / "tokenizer_config.json", options)
    ids = text_of(tmp_path).tokenizer.encode("a")
    assert (ids[0], ids[-1]) == (1, 2)


def test_generation_options_are_used_or_named(tmp_path):
    options = {"suppress_tokens": [4], "bad_words_ids": [[5], [6, 7]], "no_repeat_ngram_size": 3}
    write_json(write_model(tmp_path) / "generation_config.json", options | {"num_beams": 1})
    assert text_of(tmp_path, monitor := Recorder()).suppressed_ids == {4, 5}
    assert "for no_repeat_ngram_size, bad_words_ids of several tokens, which" in monitor.warnings[0]


@pytest.mark.parametrize("write", [byte_level, piece_model, llama_pipeline])
def test_a_stream_gives_whole_characters_and_ignores_unknown_ids(tmp_path, write):
    write(write_model(tmp_path))
    tokenizer = text_of(tmp_path).tokenizer
    sample = "a 𝔘 ☃ 語"
    stream = tokenizer.stream()
    pieces = [stream.push(token) for token in [99_999, *tokenizer.encode(sample), tokenizer.size]]
    assert "".join(pieces) == sample
    assert {"𝔘", "☃", "語"} <= {piece.strip() for piece in pieces}
    assert stream.finish() == ""
    assert tokenizer.decode(tokenizer.encode(sample)[:-1]) == "a 𝔘 ☃ \ufffd"

    prompt = tokenizer.encode("the")
    continued = tokenizer.stream(after=prompt)
    assert "".join(map(continued.push, tokenizer.encode("the table")[len(prompt) :])) == " table"


def test_a_saved_truncation_never_clips_a_prompt(tmp_path):
    trained = byte_level(write_model(tmp_path))
    expected = trained.encode(TEXTS[0]).ids
    trained.enable_truncation(3)
    trained.enable_padding(length=100)
    (tmp_path / "tokenizer.json").write_text(trained.to_str(), encoding="utf-16")
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 3})
    assert text_of(tmp_path).tokenizer.encode(TEXTS[0]) == expected


def test_qwen_ranks_and_chat(tmp_path):
    first = write_ranks(write_model(tmp_path, model_type="qwen") / "qwen.tiktoken")
    reference = TikTokenConverter(str(tmp_path / "qwen.tiktoken"), PRETOKENIZE_REGEX).converted()
    text = text_of(tmp_path)
    for sample in TEXTS:
        assert text.tokenizer.encode(sample) == reference.encode(sample).ids
    assert text.tokenizer.encode("e\u0301") == list("é".encode())
    assert text.tokenizer.encode("<|extra_204|>") == [first + 207]
    assert text.stop_ids == {first, first + 1, first + 2}
    ids = text.encode_chat(CHAT[:1])
    assert ids.count(first + 2) == 2
    assert text.tokenizer.decode(ids, skip_special=False) == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nHello <|im_end|><|user|><|im_end|>\n<|im_start|>assistant\n"
    )


def test_glm4_ranks_and_chat(tmp_path):
    first = write_ranks(write_model(tmp_path, model_type="chatglm") / "tokenizer.model")
    reference = TikTokenConverter(str(tmp_path / "tokenizer.model")).converted()
    text = text_of(tmp_path)
    start, user, assistant = [first + 2, first + 4], first + 7, first + 8
    for sample in TEXTS:
        assert text.tokenizer.encode(sample) == start + reference.encode(sample).ids
    assert text.encode_chat(CHAT[2:]) == [*start, user, *"\n你好".encode(), assistant]
    assert text.stop_ids == {first, user, first + 9}


def test_chatglm3_encodes_each_part_separately(tmp_path):
    reference = piece_model(write_model(tmp_path, model_type="chatglm"))
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": "[gMASK]sop<|user|>"})
    text = text_of(tmp_path)
    # As in the real vocabulary, where 64789 + (1, 3, 6, 7) surround "\n" and "你好".
    content = reference.encode("\n") + reference.encode("你好")
    assert text.encode_chat(CHAT[2:]) == [351, 353, 356, *content, 357]
    assert text.encode_chat(CHAT).count(356) == 2
    assert text.tokenizer.encode(TEXTS[3]) == [351, 353, *reference.encode(TEXTS[3])]
    assert text.stop_ids == {2, 356, 358}
    with pytest.raises(PromptError, match="no role 'tool'"):
        text.encode_chat([{"role": "tool", "content": ""}])


def test_chatglm2_counts_rounds(tmp_path):
    reference = piece_model(write_model(tmp_path, model_type="chatglm"))
    (tmp_path / "tokenization_chatglm.py").write_text('raise SystemExit("[Round {}]")')
    rounds = (
        "[Round 1]\n\n问：Hello <|im_end|><|user|>\n\n答：stop\n\n[Round 2]\n\n问：你好\n\n答："
    )
    assert text_of(tmp_path).encode_chat(CHAT) == [351, 353, *reference.encode(rounds)]


def test_baichuan_marks_turns_with_its_own_ids(tmp_path):
    reference = piece_model(write_model(tmp_path, model_type="baichuan"), add_dummy_prefix=False)
    write_json(
        tmp_path / "generation_config.json", {"user_token_id": 195, "assistant_token_id": 196}
    )
    text, encode = text_of(tmp_path), reference.encode
    assert text.tokenizer.encode(" the") == encode(" the")
    assert text.tokenizer.decode(encode(" the")) == " the"
    chat = [{"role": "system", "content": "fox"}, *CHAT[1:]]
    assert text.encode_chat(chat) == [
        *encode("fox"),
        196,
        *encode("stop"),
        195,
        *encode("你好"),
        196,
    ]


def test_bos_comes_once(tmp_path):
    llama_pipeline(write_model(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    text = text_of(tmp_path)
    for ids in (text.encode_chat(CHAT), text.tokenizer.encode("a"), text.tokenizer.encode("<s>a")):
        assert (ids[0], ids.count(1)) == (1, 1)


def test_options_are_gathered_from_every_file(tmp_path):
    piece_model(write_model(tmp_path, eos_token_id=[5.0, "6"]))
    added = {"350": {"content": "<end>"}, "351": {"content": "<|eot_id|>"}}
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<end>"}})
    write_json(
        tmp_path / "tokenizer_config.json",
        {"added_tokens_decoder": added, "chat_template": "<|eot_id|>"},
    )
    options = {"eos_token_id": 7, "temperature": 0.6, "top_k": 20, "top_p": 7, "max_new_tokens": 9}
    generation = json.dumps(options | {"stop_strings": "END", "max_length": 20})
    (tmp_path / "generation_config.json").write_text(generation, encoding="utf-8-sig")
    text = text_of(tmp_path, monitor := Recorder())
    assert (text.stop_ids, text.stop_strings) == ({5, 6, 7, 350, 351}, ("END",))
    assert text.sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert ["top_p" in warning for warning in monitor.warnings] == [True]


@pytest.mark.parametrize("broken", ["", "tokenizer.json", "tokenizer.model", "qwen.tiktoken"])
def test_a_model_opens_without_a_working_tokenizer(tmp_path, broken):
    write_model(tmp_path, eos_token_id=3)
    if broken:
        shutil.copy(tmp_path / "config.json", tmp_path / broken)
    text = text_of(tmp_path, monitor := Recorder())
    assert (text.tokenizer, text.stop_ids, len(monitor.warnings)) == (None, {3}, bool(broken))
    for use in (text.require_tokenizer, lambda: text.encode_chat(CHAT)):
        with pytest.raises(PromptError, match=broken or "no tokenizer"):
            use()


@pytest.mark.parametrize(
    ("sample", "cause"), [("a\udcff", "not valid Unicode"), ("a", "the limit")]
)
def test_unusable_text_is_refused(tmp_path, sample, cause):
    piece_model(write_model(tmp_path))
    with pytest.raises(PromptError, match=cause):
        text_of(tmp_path).tokenizer.encode(sample * (8_000_001 if sample == "a" else 1))


def test_a_vocab_txt_gives_the_ids_and_pairs_of_transformers():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cafe", "##s", ",", "你"]
    folder = tiny_model("bert", task="embed").variant().path
    (folder / "vocab.txt").write_text("\r\n".join(words) + "\r\n")
    source = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    expected = source("The CAFÉS, 你好", "the [MASK]")
    tokens, second = text_of(folder).tokenizer.encode_pair("The CAFÉS, 你好", "the [MASK]")
    assert (tokens, second) == (expected.input_ids, expected.token_type_ids.index(1))


def test_kimis_ranks_take_their_special_tokens_from_the_config():
    folder = tiny_model().variant().path
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b"bC"]
    lines = (f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces))
    (folder / "tiktoken.model").write_text("\n".join(lines))
    added = {"261": {"content": "<|im_end|>", "special": True}, "263": {"content": "<think>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer = text_of(folder).tokenizer
    assert tokenizer.encode("ab bC<think><|im_end|>") == [256, *b" bC", 263, 261]
    assert tokenizer.decode([256, 259, 263, 261]) == "ab<think>"
