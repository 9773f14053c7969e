import gguf
import numpy as np
import pytest
import transformers

from numadeck.errors import UnsupportedModelError
from numadeck.export import tensors as exported_tensors
from numadeck.export.writing import export_model
from numadeck.formats import FORMATS
from tests.checkpoints.quantized_files import as_tensors, awq, gptq
from tests.checkpoints.samples import (
    CHAT,
    TEXTS,
    Recorder,
    llama_pipeline,
    piece_model,
    text_of,
    write_json,
)
from tests.export.exporting import TOKENS, WHOLE_BLOCKS, export, loaded, logits_of
from tests.support.blocks import WIDE
from tests.support.tiny_cases import sampled
from tests.support.tiny_models import tiny_model

CASES = {
    "llama": {},
    "llama-tied": {},
    "llama-biased": {"hidden_act": "silu"},
    "llama-linear": {},
    "llama-llama3": {},
    "llama-yarn": {},
    "mistral": {},
    "mixtral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": {"tie_word_embeddings": True},
    "qwen3_moe": {},
    "granitemoe": {},
}


@pytest.fixture
def target(tmp_path):
    return tmp_path / "a model é.gguf"


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", sampled(CASES))
def test_an_export_gives_the_logits_of_transformers(name, target):
    model = tiny_model(name, **CASES[name])
    export(model.path, target, quant="fp32")
    np.testing.assert_allclose(logits_of(target, kv="fp32"), model.logits(TOKENS), atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen2_moe", "granitemoe"])
def test_tensors_are_named_as_the_gguf_package_names_them(name, target):
    export(tiny_model(name).path, target)
    reader = gguf.GGUFReader(target)
    architectures = {text: kind for kind, text in gguf.MODEL_ARCH_NAMES.items()}
    kinds = gguf.MODEL_TENSORS[architectures[reader.fields["general.architecture"].contents()]]
    known = {gguf.TENSOR_NAMES[kind].format(bid=layer) for kind in kinds for layer in range(2)}
    assert {tensor.name.rpartition(".")[0] for tensor in reader.tensors} <= known


def test_the_gguf_package_decodes_queries_in_llama_cpps_order(target, monkeypatch):
    monkeypatch.setattr(exported_tensors, "_CHUNK_VALUES", 1)
    model = tiny_model(**WHOLE_BLOCKS)
    export(model.path, target, quant="q8_0")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(target).tensors}
    query = stored["blk.1.attn_q.weight"]
    source = model.tensors["model.layers.1.self_attn.q_proj.weight"].numpy()
    paired = source.reshape(6, 2, 8, 96).swapaxes(1, 2).reshape(96, 96)
    assert relative_error(gguf.dequantize(query.data, query.tensor_type), paired) < 0.01


@pytest.mark.parametrize("quant", ["q4_0", "q8_0", "bf16", "fp16"])
def test_loaded_values_are_written_unchanged_from_shards_and_from_gguf(quant, target):
    model, again = tiny_model("mixtral", tokenizer=True, **WHOLE_BLOCKS), target.with_name("b.gguf")
    report, expected = export(model.path, target, quant=quant, nodes="0,0", threads=2)
    assert report.types[quant] >= 14
    assert not report.notices
    np.testing.assert_array_equal(export(target, again)[1], expected)
    np.testing.assert_array_equal(logits_of(again), expected)
    assert text_of(again).encode_chat(CHAT) == text_of(model.path).encode_chat(CHAT)


@pytest.mark.parametrize("quant", [name for name, row in FORMATS.items() if row.error])
def test_each_rounded_format_is_exported_as_it_was_loaded(quant, target):
    model = tiny_model(tokenizer=True, **WIDE)
    report, expected = export(model.path, target, quant=quant, nodes="0,0", threads=2)
    assert (report.types[quant] >= 14, report.notices) == (True, ())
    np.testing.assert_array_equal(logits_of(target), expected)
    reader = gguf.GGUFReader(target)
    label = gguf.LlamaFileType(reader.fields["general.file_type"].contents())
    assert label.name.startswith(f"MOSTLY_{quant.upper()}")
    [down] = (each for each in reader.tensors if "0.ffn_down" in each.name)
    source = model.tensors["model.layers.0.mlp.down_proj.weight"].numpy()
    error = relative_error(gguf.dequantize(down.data, down.tensor_type), source)
    assert error**2 < 1.2 * FORMATS[quant].error


@pytest.mark.parametrize(
    ("sizes", "quant", "written"),
    [(WHOLE_BLOCKS, "q8align", "q8_0"), ({}, "q8align", "fp16"), ({}, "q4_0", "fp16")],
)
def test_what_gguf_cannot_hold_is_converted_with_a_notice(sizes, quant, written, target):
    report, expected = export(tiny_model(tokenizer=True, **sizes).path, target, quant=quant)
    assert report.types.keys() == {written, "fp32"}
    assert any(f"are {quant}, and written as {written}" in notice for notice in report.notices)
    assert relative_error(logits_of(target), expected) < 0.04  # Activations round differently.


@pytest.mark.parametrize(
    ("quantize", "written"), [(awq, "q4_1"), (lambda shape: gptq(shape, desc_act=True), "q8_0")]
)
def test_awq_stays_4_bit_and_an_act_order_is_undone(quantize, written, target):
    model = tiny_model(**WHOLE_BLOCKS)
    tensors, name = model.tensors, "model.layers.0.mlp.down_proj"
    options, parts, values = quantize(tuple(tensors.pop(f"{name}.weight").shape))
    config = model.config | {"quantization_config": options}
    report, _ = export(model.variant(config, tensors | as_tensors(name, parts)).path, target)
    [down] = (each for each in gguf.GGUFReader(target).tensors if "0.ffn_down" in each.name)
    assert down.tensor_type.name.lower() == written
    assert relative_error(gguf.dequantize(down.data, down.tensor_type), values) < 0.01
    assert any("act-order" in notice for notice in report.notices) == (written == "q8_0")


@pytest.mark.parametrize("write_tokenizer", [piece_model, llama_pipeline])
def test_a_sentencepiece_vocabulary_keeps_its_ids(write_tokenizer, target):
    model = tiny_model(vocab_size=360, eos_token_id=2)
    folder = model.variant().path
    reference = write_tokenizer(folder)
    write_json(folder / "generation_config.json", {"temperature": 0.6, "top_k": 20})
    assert not export(folder, target, quant="fp16")[0].notices
    text = text_of(target)
    assert (text.stop_ids, text.sampling_defaults) == ({2}, {"temperature": 0.6, "top_k": 20})
    for sample in (TEXTS[0], TEXTS[2], "all the tall hotel"):
        expected = reference.encode(sample)
        assert text.tokenizer.encode(sample) == [1, *expected[expected[0] == 1 :]]


def test_a_real_model_keeps_its_tokenizer_template_and_logits(target):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoTokenizer.from_pretrained(name)
    report, expected = export(name, target, quant="q4_0")
    assert not report.notices
    np.testing.assert_array_equal(logits_of(target), expected)
    text = text_of(target)
    assert [*map(text.tokenizer.encode, TEXTS)] == [*map(reference.encode, TEXTS)]
    chat = reference.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert text.encode_chat(CHAT) == chat


@pytest.mark.parametrize("legacy", [True, False])
def test_the_space_after_special_tokens_is_kept_or_noted(legacy, target):
    folder = tiny_model(vocab_size=360, eos_token_id=2).variant().path
    piece_model(folder)
    template = "<s>{{ messages[0].content }}</s>reply"
    write_json(folder / "tokenizer_config.json", {"legacy": legacy, "chat_template": template})
    notices = export(folder, target, quant="fp16")[0].notices
    is_same = text_of(target).encode_chat(CHAT) == text_of(folder).encode_chat(CHAT)
    assert (is_same, "spaces around" in "".join(notices)) == (legacy, not legacy)


def test_an_embedding_model_stays_one(target):
    with loaded(tiny_model("qwen3").path, task="embed") as runner:
        export_model(runner, str(target), False, Recorder())
    with loaded(target) as runner:
        assert runner.preview.summary.task == "embed"


@pytest.mark.parametrize(
    ("name", "expected"), [("mistral", "beyond 7 tokens"), ("llama-dynamic", "context is 16")]
)
def test_what_llama_cpp_runs_otherwise_on_long_prompts_is_noted(name, expected, target):
    with loaded(tiny_model(name).path) as runner:
        assert expected in export_model(runner, str(target), False, Recorder()).notices[0]


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("gpt2", {}, "these can: Llama"),
        ("llama-biased", {}, "activation relu"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "no experts"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(name, changes, expected, target):
    with pytest.raises(UnsupportedModelError, match=expected):
        export(tiny_model(name, **changes).path, target)
    assert not list(target.parent.iterdir())
