import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from numadeck.architectures.mapping import map_checkpoint
from numadeck.checkpoints.choices import ChoiceNeededError
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from tests.architectures.helpers import Warnings
from tests.checkpoints.gguf_files import add_byte_level, renamed_tensors, small_gguf, write_gguf
from tests.checkpoints.samples import TEXTS, opened, piece_model, read_all, refusal, text_of
from tests.support.running import run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENS = tiny_tokens(24)
WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 64}


def assert_same_logits(path, model):
    np.testing.assert_allclose(run_logits(path, TOKENS), model.logits(TOKENS), atol=1e-3)


@pytest.mark.parametrize(
    "case",
    [
        *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"),
        *("llama-tied", "llama-linear", "llama-yarn"),
    ],
)
def test_a_gguf_gives_its_sources_logits(tmp_path, case):
    model = tiny_model(case)
    assert_same_logits(write_gguf(tmp_path / "a.gguf", model.config, model.tensors), model)


def test_permuted_biases_are_put_back(tmp_path):
    model = tiny_model(attention_bias=True, mlp_bias=True)
    assert_same_logits(write_gguf(tmp_path / "a.gguf", model.config, model.tensors), model)


@pytest.mark.parametrize(
    ("case", "changes"),
    [("llama", {"attention_bias": True}), ("qwen2", {}), ("mixtral", {}), ("granitemoe", {})],
)
def test_fused_tensors_are_divided(tmp_path, case, changes):
    model = tiny_model(case, **changes)
    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, fused=True)
    assert not [each for each in gguf.GGUFReader(path).tensors if ".attn_q." in each.name]
    assert_same_logits(path, model)


@pytest.mark.parametrize(
    ("case", "changes"),
    [("mixtral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 0})],
)
def test_a_stated_window_applies_in_every_family(tmp_path, case, changes):
    model = tiny_model(case, sliding_window=5, **changes)
    assert_same_logits(write_gguf(tmp_path / "a.gguf", model.config, model.tensors), model)


def test_the_rope_magnitude_that_llama_cpp_reads_applies(tmp_path):
    rope = tiny_model("llama-yarn").config["rope_parameters"] | {"attention_factor": 1.7}
    model = tiny_model("llama-yarn", rope_parameters=rope)

    def add(writer):
        writer.add_rope_scaling_attn_factors(1.7 / (1 + 0.1 * np.log(rope["factor"])))

    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, extra=add)
    assert_same_logits(path, model)


def test_harmless_keys_pass_and_unknown_ones_are_named(tmp_path):
    def add(writer):
        writer.add_causal_attention(True)
        writer.add_parallel_residual(True)
        writer.add_float32("llama.novelty", 2.0)

    model, warnings = tiny_model(), Warnings()
    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, extra=add)
    map_checkpoint(opened(path), "auto", warnings)
    [warning] = warnings.messages
    assert warning.endswith("does not know: llama.novelty.")


def test_stored_rope_factors_apply(tmp_path):
    model = tiny_model("llama-llama3")
    factors = 500.0 ** -(np.arange(6) / 6) / model.reference.model.rotary_emb.inv_freq.numpy()
    assert factors.max() > 2

    def add(writer):
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))

    assert_same_logits(
        write_gguf(tmp_path / "a.gguf", model.config, model.tensors, extra=add), model
    )


@pytest.mark.parametrize("case", ["llama", "mixtral", "granitemoe"])
def test_each_tensor_is_decoded_by_its_own_type(tmp_path, case):
    model = tiny_model(case, **WHOLE_BLOCKS)
    types = {"attn_q": Type.Q4_0, "attn_k": Type.Q5_1, "attn_v": Type.BF16, "attn_output": Type.F16}
    types |= {"token_embd": Type.Q4_1}

    def kind(name):
        return types.get(name.split(".")[-2], Type.Q8_0)

    checkpoint = opened(write_gguf(tmp_path / "a.gguf", model.config, model.tensors, kind=kind))
    tensors = renamed_tensors(model.config, model.tensors)
    assert set(checkpoint.tensors) == set(tensors)
    encodings = {info.encoding for info in checkpoint.tensors.values()}
    assert encodings == {"q4_0", "q5_1", "bf16", "fp16", "q4_1", "q8_0", "fp32"}
    for name, source in tensors.items():
        chosen = Type[checkpoint.tensors[name].encoding.upper().replace("FP", "F")]
        rows = source.reshape(-1, source.shape[-1])
        stored = gguf.quantize(rows, chosen)
        start, stop = (0, 1) if len(rows) == 1 else (3, len(rows) - 1)
        values = checkpoint.read_rows(name, start, stop)
        np.testing.assert_array_equal(values, gguf.dequantize(stored, chosen)[start:stop])
        assert checkpoint.read_blocks(name, start, stop).tobytes() == stored[start:stop].tobytes()
        if span := checkpoint.file_span(name):
            assert span.path.read_bytes()[span.offset :].startswith(stored.tobytes())


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K, Type.Q2_K, Type.IQ4_XS])
def test_super_blocks_match_the_gguf_package(tmp_path, kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(0).integers(0, 60, (5, 2 * size), np.uint8)

    def add(writer):
        writer.add_custom_alignment(256)
        writer.add_tensor("output.weight", blocks, raw_dtype=kind)

    checkpoint = opened(small_gguf(tmp_path / "a.gguf", extra=add))
    assert checkpoint.tensors["output.weight"].encoding == kind.name.lower()
    assert np.array_equal(checkpoint.read_blocks("output.weight", 1, 4), blocks[1:4])
    assert np.array_equal(read_all(checkpoint, "output.weight"), gguf.dequantize(blocks, kind))


def test_a_split_model_opens_from_any_part(tmp_path):
    model = tiny_model()
    write_gguf(
        tmp_path / "a.gguf",
        model.config,
        model.tensors,
        split_max_tensors=8,
        small_first_shard=True,
    )
    parts = sorted(tmp_path.iterdir())
    assert_same_logits(parts[2], model)
    assert opened(tmp_path).tensors == opened(parts[2]).tensors
    parts[0].rename(tmp_path / "renamed.gguf")
    assert f"lacks {parts[0].name}" in refusal(parts[1])
    assert "one of 4 parts" in refusal(tmp_path / "renamed.gguf")


def test_a_byte_level_tokenizer_gives_its_sources_ids(tmp_path):
    sources = []
    text = text_of(
        small_gguf(tmp_path / "a.gguf", extra=lambda w: sources.append(add_byte_level(w)))
    )
    [source] = sources
    bos, end = source.token_to_id("<s>"), source.token_to_id("<|im_end|>")
    for sample in [*TEXTS, "a<thé ink>b"]:
        ids = source.encode(sample).ids
        assert text.tokenizer.encode(sample) == [bos, *ids]
        assert text.encode_chat([{"role": "user", "content": sample}]) == [bos, *ids, end]
        assert text.tokenizer.decode([bos, *ids, end, source.get_vocab_size()]) == sample
    padding = source.get_vocab_size()  # llama.cpp ends a reply at "[PAD]" too.
    assert (text.stop_ids, text.sampling_defaults) == ({end, padding}, {"temperature": 0.7})


def test_a_sentencepiece_tokenizer_gives_its_sources_ids(tmp_path):
    source = piece_model(tmp_path, user_defined_symbols=["<tool>"])
    ids = range(source.get_piece_size())

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*map(source.id_to_piece, ids), "[PAD]", "[PAD]"])
        writer.add_token_scores([*map(source.get_score, ids), 0.0, 0.0])
        writer.add_token_types(
            [2, 3, 3, 4, *(6 if source.is_byte(n) else 1 for n in ids[4:]), 2, 2]
        )
        writer.add_bos_token_id(1)

    tokenizer = text_of(small_gguf(tmp_path / "a.gguf", extra=add)).tokenizer
    for sample in TEXTS:
        assert tokenizer.encode(sample) == [1, *source.encode(sample)]
        assert tokenizer.decode(tokenizer.encode(sample)) == sample
    # As in llama.cpp, the text after any token that is set apart starts with a space.
    the, fox = source.encode("the"), source.encode("fox")
    assert tokenizer.encode("<s>the<tool>fox</s>the") == [1, *the, 3, *fox, 2, *the]


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (lambda writer: add_byte_level(writer, "novel"), "unknown pre-tokenizer 'novel'"),
        (lambda writer: writer.add_string("general.architecture", "mamba"), "mamba architecture"),
        (lambda writer: writer.add_tensor("ids", np.ones(4, np.int64)), "type I64"),
        (lambda writer: writer.add_rope_dimension_count(8), "only part of each head"),
        (lambda writer: writer.add_head_count_kv([1]), "head_count_kv"),
        (lambda writer: writer.add_causal_attention(False), "bidirectional"),
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.RANK), "needs a score head"),
        (lambda writer: writer.add_final_logit_softcapping(30.0), "final_logit_softcapping"),
        (lambda writer: writer.add_attention_scale(0.5), "llama.attention.scale"),
        (lambda writer: writer.add_expert_weights_scale(2.5), "expert_weights_scale"),
        (lambda writer: writer.add_rope_scaling_attn_factors(1.2), "attn_factor"),
        (lambda writer: writer.add_type("adapter"), "LoRA adapter"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, extra, expected):
    model = tiny_model("mixtral")
    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, extra=extra)
    with pytest.raises(CheckpointError, match=expected) as caught:
        map_checkpoint(opened(path))
    assert caught.value.remedy


@pytest.mark.parametrize("size", [10, 200, -1])
def test_a_cut_off_gguf_is_named(tmp_path, size):
    path = small_gguf(tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes()[:size])
    assert f"{path} is cut off" in refusal(path)


def test_a_repository_of_several_offers_the_choice(hub):
    repo = hub.root / "acme/tiny-GGUF"
    small_gguf(repo / "q8.gguf", kind=lambda name: Type.Q8_0)
    small_gguf(repo / "f32/big.gguf", split_max_tensors=1)
    small_gguf(repo / "mmproj-f16.gguf")
    with pytest.raises(ChoiceNeededError, match="Name one") as caught:
        opened("acme/tiny-GGUF")
    split, single = caught.value.choices
    assert split.size_bytes == sum(path.stat().st_size for path in repo.glob("f32/*"))
    assert (single.model, single.downloaded) == ("acme/tiny-GGUF/q8.gguf", False)
    checkpoint = opened(split.model)
    assert checkpoint.download_bytes == split.size_bytes
    checkpoint.fetch(Monitor())
    assert np.array_equal(read_all(checkpoint, "token_embd.weight"), np.eye(32))
    assert len(list(hub.cache.glob("*/blobs/*"))) == 2
