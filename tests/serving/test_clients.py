"""The official clients of each protocol, and LangChain, against the real server."""

import enum
import json

import anthropic
import numpy as np
import ollama
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

import numadeck
from tests.serving.clients import (
    HELLO,
    LONG_CONTEXT,
    TIMEOUT_S,
    client_for,
    fetch,
    serving,
)
from tests.support.scripted import THINKING_TEMPLATE, scripted_model

PLACES = "Paris", "Zürich"
CHAIN = (
    *("<think>", "Two places.", "</think>", "Looking."),
    *('<tool_call>\n{"name": "Weather", ', '"arguments": {"city": "Paris"}}\n</tool_', "call>"),
    '\n<tool_call>{"name": "Weather", "arguments": {"city": "Zürich"}}</tool_call>',
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "Weather", "parameters": SCHEMA}}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Choice(pydantic.BaseModel):
    colour: Colour
    is_sure: bool


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def caller():
    with serving(scripted_model(*CHAIN, chat_template=THINKING_TEMPLATE)) as started:
        yield started


def anthropic_for(server, key="unused"):
    base = server.url.removesuffix("/v1")
    return anthropic.Anthropic(base_url=base, api_key=key, max_retries=0, timeout=TIMEOUT_S)


def ollama_for(server):
    return ollama.Client(server.url.removesuffix("/v1"), timeout=TIMEOUT_S)


@pytest.fixture
def prompts(caller, monkeypatch):
    """The texts that the model is given."""
    seen, opener = [], caller.switchboard.models.find().opener
    open_chat = opener.chat

    def noting(*arguments):
        opening = open_chat(*arguments)
        seen.append(opening.chat.text)
        return opening

    monkeypatch.setattr(opener, "chat", noting)
    return seen


def assert_results_were_read(prompts):
    assert '"arguments": {"city": "Zürich"}' in prompts[-1]
    assert 0 < prompts[-1].index("Rain in Paris") < prompts[-1].index("Rain in Zürich")


@both_ways
def test_openai_chat_calls_tools(caller, prompts, stream):
    with client_for(caller.url) as api:
        request = {"model": "", "messages": HELLO, "tools": TOOLS}
        if stream:
            state = ChatCompletionStreamState()
            for chunk in api.chat.completions.create(**request, stream=True):
                state.handle_chunk(chunk)
            [choice] = state.get_final_completion().choices
        else:
            [choice] = api.chat.completions.create(**request).choices
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two places.", "Looking.")
        assert choice.finish_reason == "tool_calls"
        cities = [json.loads(call.function.arguments)["city"] for call in message.tool_calls]
        assert tuple(cities) == PLACES
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"}
            for call, city in zip(message.tool_calls, cities, strict=True)
        ]
        api.chat.completions.create(
            **request | {"messages": [*HELLO, message.model_dump(), *results]}
        )
    assert_results_were_read(prompts)


def test_reasoning_stays_inline_unless_something_new_is_asked(caller):
    request = {"model": "", "messages": HELLO, "max_tokens": 4}
    with client_for(caller.url) as api:
        plain, asked, off = (
            api.chat.completions.create(**request, **more).choices[0].message
            for more in ({}, {"reasoning_effort": "high"}, {"reasoning_effort": "none"})
        )
    assert plain.model_dump(exclude_none=True) == {
        "role": "assistant",
        "content": "".join(CHAIN[:4]),
    }
    assert (asked.reasoning, asked.content) == ("Two places.", "Looking.")
    assert off.content.startswith("Looking.")
    with (
        serving(scripted_model(*CHAIN[:4]), separate_reasoning=True) as flagged,
        client_for(flagged.url) as api,
    ):
        assert api.chat.completions.create(**request).choices[0].message.content == "Looking."


@both_ways
def test_openai_responses_call_tools(caller, prompts, stream):
    with client_for(caller.url) as api:
        request = {
            "model": "",
            "instructions": "Be brief.",
            "tools": [{"type": "function", **TOOLS[0]["function"]}],
        }
        if stream:
            with api.responses.stream(**request, input="Hello") as events:
                texts = [each.delta for each in events if each.type == "response.output_text.delta"]
                response = events.get_final_response()
            assert "".join(texts) == "Looking."
        else:
            response = api.responses.create(**request, input="Hello")
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Two places.", "Looking.")
        assert response.usage.output_tokens == len(CHAIN) + 1
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": f"Rain in {city}"}
            for call in calls
            for city in json.loads(call.arguments).values()
        ]
        earlier = [each.model_dump(warnings=False) for each in response.output]
        cut = api.responses.create(
            **request, input=[*HELLO, *earlier, *results], max_output_tokens=2
        )
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            api.responses.create(model="", input="More", previous_response_id=response.id)
    assert_results_were_read(prompts)


@both_ways
def test_anthropic_calls_tools(caller, prompts, stream):
    with anthropic_for(caller) as api:
        request = {
            "model": "",
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": HELLO,
        }
        request["tools"] = [{"name": "Weather", "input_schema": SCHEMA}]
        if stream:
            with api.messages.stream(**request, max_tokens=64) as events:
                message = events.get_final_message()
        else:
            message = api.messages.create(**request, max_tokens=64)
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Two places.",
            "Looking.",
            "tool_use",
        )
        read = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert api.messages.count_tokens(**request).input_tokens == read
        results = [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": f"Rain in {call.input['city']}",
            }
            for call in calls
        ]
        turns = [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
        request["messages"] = [*HELLO, *turns]
        stopped = api.messages.create(**request, max_tokens=64, stop_sequences=["king"])
        assert (stopped.content[-1].text, stopped.stop_sequence) == ("Loo", "king")
    assert_results_were_read(prompts)


@both_ways
def test_ollama_calls_tools(caller, prompts, stream):
    api = ollama_for(caller)
    answer = api.chat(
        "any:latest", HELLO, tools=TOOLS, stream=stream, options={"num_ctx": 9, "num_predict": -1}
    )
    parts = list(answer) if stream else [answer]
    said = [
        "".join(getattr(part.message, key) or "" for part in parts)
        for key in ("thinking", "content")
    ]
    assert (said, parts[-1].done_reason, parts[-1].eval_count) == (
        ["Two places.", "Looking."],
        "stop",
        9,
    )
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    results = [
        {"role": "tool", "content": f"Rain in {call.function.arguments['city']}"} for call in calls
    ]
    api.chat("any", [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS)
    assert_results_were_read(prompts)


@both_ways
def test_langchain_binds_tools(caller, stream):
    model = ChatOpenAI(base_url=caller.url, api_key="unused", model="any").bind_tools([Weather])
    first, *rest = model.stream("Hello") if stream else [model.invoke("Hello")]
    message = sum(rest, first) if rest else first
    assert [call["args"] for call in message.tool_calls] == [{"city": city} for city in PLACES]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output_from_a_model_of_noise(server, method):
    model = ChatOpenAI(base_url=server.url, api_key="unused", model="any", temperature=1.5)
    structured = model.with_structured_output(Choice, method=method)
    assert isinstance(structured.invoke("Choose"), Choice)
    assert isinstance(list(structured.stream("Choose"))[-1], Choice)


def test_each_client_gets_structured_output_from_a_model_of_noise(server, api):
    parsed = api.chat.completions.parse(model="", messages=HELLO, response_format=Choice)
    assert isinstance(parsed.choices[0].message.parsed, Choice)
    assert isinstance(
        api.responses.parse(model="", input="Hi", text_format=Choice).output_parsed, Choice
    )
    with anthropic_for(server) as client:
        request = {"model": "", "max_tokens": 300, "messages": HELLO}
        assert isinstance(
            client.messages.parse(**request, output_format=Choice).parsed_output, Choice
        )
        tools = [{"name": "choose", "input_schema": Choice.model_json_schema()}]
        choice = {"type": "tool", "name": "choose", "disable_parallel_tool_use": True}
        [call] = client.messages.create(**request, tools=tools, tool_choice=choice).content
        Choice.model_validate(call.input)
    reply = ollama_for(server).generate("any", "Hi", format=Choice.model_json_schema())
    Choice.model_validate_json(reply.response)


def test_ollama_generates_embeds_and_describes(server, runner, api):
    client, greedy = ollama_for(server), {"temperature": 0, "num_predict": 9}
    expected = api.completions.create(model="", prompt="Once", temperature=0, max_tokens=9)
    parts = client.generate(runner.name, "Once", raw=True, options=greedy, stream=True)
    assert "".join(part.response for part in parts) == expected.choices[0].text
    assert client.generate(runner.name).done_reason == "load"
    [whole] = (
        np.array(each.embedding) for each in api.embeddings.create(model="", input="Hi").data
    )
    [short] = client.embed(runner.name, "Hi", dimensions=8).embeddings
    assert short == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-6)
    assert [each.model for each in client.list().models] == [runner.name]
    assert client.ps().models[0].size > runner.preview.review.fit.weight_bytes
    shown = client.show(runner.name)
    assert (shown.modelinfo["llama.context_length"], "tools" in shown.capabilities) == (
        LONG_CONTEXT,
        True,
    )
    assert json.loads(fetch(server.url, "/api/version")[1])["numadeck"] == numadeck.__version__
    with pytest.raises(ollama.ResponseError, match="mirostat"):
        client.generate(runner.name, "Hi", options={"mirostat": 2})


def test_each_protocol_fails_in_its_own_shape_also_within_a_stream():
    endless = scripted_model("On ", "and ", loops=True, context=LONG_CONTEXT)
    with (
        serving(endless, settings={"context": LONG_CONTEXT}, strict_names=True) as server,
        client_for(server.url) as api,
        anthropic_for(server) as client,
    ):
        name, picture = endless.name, {"type": "image", "source": {"type": "url", "url": "x"}}
        with pytest.raises(anthropic.NotFoundError) as refusal:
            client.messages.create(model="other", max_tokens=1, messages=HELLO)
        assert refusal.value.body["error"]["type"] == "not_found_error"
        with pytest.raises(anthropic.BadRequestError, match="only text"):
            client.messages.create(
                model=name, max_tokens=1, messages=[{"role": "user", "content": [picture]}]
            )
        assert [each.id for each in client.models.list()] == [name]
        lines = ollama_for(server).chat(name, HELLO, stream=True)
        next(lines)
        streams = {
            ollama.ResponseError: lines,
            openai.APIError: api.responses.create(model=name, input="Hi", stream=True),
            anthropic.APIStatusError: client.messages.create(
                model=name, max_tokens=30_000, messages=HELLO, stream=True
            ),
        }
        server.switchboard.close()
        for kind, stream in streams.items():
            with pytest.raises(kind, match="interrupted"):
                list(stream)


@pytest.mark.slow
def test_smollm3_completes_a_tool_loop():
    settings = {"quant": "q4_0", "context": 2048, "threads": None}
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    messages = [{"role": "user", "content": "What is the weather in Oslo right now? Use the tool."}]
    with (
        serving("HuggingFaceTB/SmolLM3-3B", settings=settings) as server,
        client_for(server.url) as api,
    ):
        request = {
            "model": "",
            "tools": tools,
            "temperature": 0,
            "reasoning_effort": "none",
            "max_tokens": 80,
        }
        message = api.chat.completions.create(**request, messages=messages).choices[0].message
        [call] = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Oslo"},
        )
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": '{"celsius": 17, "sky": "fog"}',
        }
        [choice] = api.chat.completions.create(
            **request, messages=[*messages, message, result]
        ).choices
    assert ("17" in choice.message.content, choice.message.tool_calls) == (True, None)
