"""Replies that must have a shape, checked by jsonschema and `re`."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import numadeck
from numadeck.protocol.results import joined
from numadeck.settings import DEFAULT_MODEL
from numadeck.text.replies import call_formats
from tests.generation.schemas import random_schema
from tests.support.scripted import THINKING_TEMPLATE, scripted_model
from tests.support.tiny_models import CHAT_TEMPLATE, tiny_model

HELLO = [{"role": "user", "content": "Give an example, as JSON."}]
MARK = re.compile(r"<[^<>{}\n ]*>|\[[A-Z_]+\]")


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tool(schema, name="act", strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def ask(model, **options):
    return joined(list(model.chat(HELLO, **options)))


@pytest.fixture(scope="module")
def noise():
    with numadeck.load(
        tiny_model(tokenizer=True, max_position_embeddings=4096).path, threads=1
    ) as model:
        yield model


@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.slow)])
def test_every_finished_reply_of_the_real_model_fits_its_schema(count):
    def reply(seed):
        return ask(model, **shaped(random_schema(seed)), temperature=1.5, seed=seed, max_tokens=250)

    with numadeck.load(DEFAULT_MODEL, context=4096) as model, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(reply, range(count)))
    finished = [at for at, each in enumerate(replies) if each.stats.finish_reason == "stop"]
    assert len(finished) >= 0.9 * count
    for seed in finished:
        jsonschema.validate(json.loads(replies[seed].text), random_schema(seed))


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("regex", r" [a-c]{3}/\d\n", r" [a-c]{3}/\d\n"),
        ("grammar", 'start: "(" start ")" | "x"', r"\(*x\)*"),
        ("grammar", 'root ::= ("yes" | "no") [0-9]', "(yes|no)[0-9]"),
    ],
)
def test_patterns_and_grammars_hold_for_chats_and_raw_text(noise, kind, source, pattern):
    for seed in range(5):
        options = {"response_format": {"type": kind, kind: source}, "seed": seed}
        assert re.fullmatch(pattern, ask(noise, **options).text)
        assert re.fullmatch(pattern, joined(list(noise.generate("a", **options))).text)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (shaped({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (shaped({"not": {"type": "string"}, "x-guidance": {"lenient": True}}), "not"),
        (shaped({"$ref": "http://127.0.0.1:1/schema"}), "cannot be enforced"),
        (shaped({"enum": [f"value {at}" for at in range(50_000)]}), "the limit is"),
        ({"response_format": {"type": "regex", "regex": "(a"}}, "pattern cannot"),
        ({"response_format": {"type": "grammar", "grammar": "start: missing"}}, "missing"),
        ({"tools": [tool({"properties": {"a": {"uniqueItems": True}}})]}, "act.*uniqueItems"),
        ({"tools": [tool({})], "tool_choice": "other"}, "tool_choice"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(noise, options, named):
    with pytest.raises(numadeck.SettingsError, match=named):
        noise.chat(HELLO, **options)


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")], ids=["plain", "special"])
@pytest.mark.parametrize("ending", ["", "<think>"], ids=["free", "begun"])
def test_the_shape_begins_after_the_reasoning(special, ending):
    chain = "<think>", "Not JSON.", "</think>", "Nor this."
    path = scripted_model(*chain, special=special, chat_template=THINKING_TEMPLATE + ending)
    with numadeck.load(path, threads=1) as model:
        reply = ask(model, **shaped({"type": "boolean"}))
    assert (reply.reasoning, reply.text in ("true", "false")) == ("Not JSON.", True)


def test_the_degrees_of_reasoning_are_those_that_the_template_tells_apart():
    degrees = "Reasoning: {{ reasoning_effort | default('medium') }}" + CHAT_TEMPLATE
    for template, expected in (
        (degrees, (("low", "medium", "high"), "medium")),
        (THINKING_TEMPLATE, (("none", "high"), "high")),
        (CHAT_TEMPLATE, ((), None)),
    ):
        with numadeck.load(scripted_model(chat_template=template), threads=1) as model:
            facts = model._runner.facts
        assert (facts.reasoning_efforts, facts.reasoning_effort) == expected


def test_harmonys_channels_surround_the_shape():
    marks = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
    chain = marks[0], "analysis", marks[1], "Hm.", marks[2]
    path = scripted_model(*chain, special=marks, chat_template="{# <|channel|> #}" + CHAT_TEMPLATE)
    with numadeck.load(path, threads=1) as model:
        reply = ask(model, **shaped({"const": 7}))
    assert (reply.reasoning, reply.text) == ("Hm.", "7")


def test_drafting_changes_no_shaped_reply():
    pattern = {"response_format": {"type": "regex", "regex": "(abc[de] ){60}"}, "seed": 1}
    replies, path = [], tiny_model(tokenizer=True, max_position_embeddings=4096).path
    for draft in (None, "lookup"):
        with numadeck.load(path, threads=1, draft=draft) as model:
            replies.append(ask(model, **pattern))
    assert replies[0].tokens == replies[1].tokens
    assert replies[1].stats.accepted_tokens > 0


@pytest.mark.parametrize("are_special", [False, True], ids=["plain", "special"])
@pytest.mark.parametrize("form", call_formats.KNOWN, ids=lambda form: form.name)
def test_a_required_call_fits_its_schema_in_every_format(form, are_special):
    marks = set(MARK.findall(form.write([("act", {"key": "text"})] * 2) + '<|"|>')) - {
        "<function=act>",
        "<parameter=key>",
    }
    template = f"{{# {' '.join(form.clues)} #}}{CHAT_TEMPLATE}"
    path = scripted_model(special=sorted(marks) * are_special, chat_template=template, context=8192)
    with numadeck.load(path, threads=1) as model:
        for seed in range(4):
            tools = [tool(random_schema(seed)), tool(random_schema(seed + 9), "other")]
            options = {
                "temperature": 1e3,
                "seed": seed,
                "max_tokens": 3000,
                "parallel_tool_calls": seed < 2,
            }
            reply = ask(
                model,
                tools=tools,
                tool_choice=("required", "other")[seed % 2],
                reasoning_effort="none",
                **options,
            )
            assert (reply.stats.finish_reason, reply.text) == ("stop", "")
            assert len(reply.tool_calls) == 1 or seed < 2 <= len(reply.tool_calls)
            for call in reply.tool_calls:
                assert call.name == "other" or seed % 2 == 0
                jsonschema.validate(
                    call.arguments, tools[call.name == "other"]["function"]["parameters"]
                )


def test_a_strict_tool_leaves_the_text_free_and_binds_the_call():
    chain = "Any text. ", "<tool_call>", '\n{"name": "wrong"}'
    with numadeck.load(scripted_model(*chain), threads=1) as model:
        reply = ask(model, tools=[tool(random_schema(1))], parallel_tool_calls=False, seed=0)
        loose = tool({"properties": {"a": {"uniqueItems": True}}}, strict=False)
        assert list(model.chat(HELLO, tools=[loose], tool_choice="required", max_tokens=1))
    assert reply.text == "Any text."
    jsonschema.validate(reply.tool_calls[0].arguments, random_schema(1))


def test_penalties_and_biases_follow_openais_formula():
    model, bias = tiny_model(tokenizer=True), {70: 2.0, 258: -100.0}
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "logit_bias": bias}
    with numadeck.load(model.path, quant="fp32", kv="fp32", threads=1) as loaded:
        tokens = joined(
            list(loaded.generate([1, 2], temperature=0, max_tokens=80, **options))
        ).tokens
    for at, logits in enumerate(model.logits([1, 2, *tokens[:-1]])[1:, :259]):
        for token, count in Counter(tokens[:at]).items():
            logits[token] -= 0.7 + 0.3 * count
        logits[list(bias)] += list(bias.values())
        assert tokens[at] == np.argmax(logits)
    assert max(Counter(tokens).values()) > 1
