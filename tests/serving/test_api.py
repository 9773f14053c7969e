"""The official client against the real server, with transformers as the oracle."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from numadeck.http.server import HttpServer
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServerOptions
from numadeck.runtime.starting import load_runner
from numadeck.settings import DEFAULT_MODEL, Settings
from tests.serving.clients import HELLO, LONG_CONTEXT, client_for, eventually, fetch, models_of

GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.PreTrainedTokenizerFast.from_pretrained(model.path)


def greedy(model, tokenizer, prompt, count=12):
    """The oracle's text, and each token's log-probability."""
    tokens, logprobs = list(prompt), []
    while len(logprobs) < count:
        row = torch.tensor(model.logits(tokens)[-1, : len(tokenizer)]).log_softmax(0)
        if row.argmax() == tokenizer.eos_token_id:
            break
        tokens.append(int(row.argmax()))
        logprobs.append(float(row.max()))
    return tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True), logprobs


def chat_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_the_model_is_listed(api, server, runner):
    [listed] = api.models.list()
    assert api.models.retrieve(listed.id).id == runner.preview.name
    assert fetch(server.url, "/health") == (200, '{"status":"ok"}')
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("some/other")


def test_a_chat_reply_is_the_oracles_whole_or_streamed(api, model, tokenizer, runner):
    prompt = chat_tokens(tokenizer, HELLO)
    text, logprobs = greedy(model, tokenizer, prompt)
    options = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, **GREEDY}
    whole = api.chat.completions.create(**options)
    type(whole).model_validate(whole.to_dict())
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert whole.model == runner.preview.name
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    entries = choice.logprobs.content
    np.testing.assert_allclose([each.logprob for each in entries], logprobs, atol=1e-3)
    assert all(len(each.top_logprobs) == 3 for each in entries)
    assert all(each.top_logprobs[0].bytes == each.bytes for each in entries)

    with api.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    [joined] = streamed.choices
    assert (joined.message.role, joined.message.content) == ("assistant", text)
    assert [each.to_dict() for each in joined.logprobs.content] == [e.to_dict() for e in entries]
    assert streamed.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_completions_take_lists_of_text_and_token_ids(api, model, tokenizer):
    prompts = [tokenizer.encode("One"), tokenizer.encode("Two, three")]
    expected = [greedy(model, tokenizer, prompt) for prompt in prompts]
    for given in (prompts, ["One", "Two, three"]):
        whole = api.completions.create(prompt=given, logprobs=2, **GREEDY)
        type(whole).model_validate(whole.to_dict())
        assert whole.usage.prompt_tokens == sum(map(len, prompts))
        for choice, (text, logprobs) in zip(whole.choices, expected, strict=True):
            assert choice.text == text
            np.testing.assert_allclose(choice.logprobs.token_logprobs, logprobs, atol=1e-3)
    texts, offsets = ["", ""], [[], []]
    for chunk in api.completions.create(prompt=prompts, logprobs=0, stream=True, **GREEDY):
        [part] = chunk.choices
        texts[part.index] += part.text
        offsets[part.index] += part.logprobs.text_offset
    assert texts == [text for text, _ in expected]
    assert offsets == [choice.logprobs.text_offset for choice in whole.choices]


def test_a_seed_repeats_and_a_stop_string_ends_the_text(api):
    def sample(**options):
        fixed = {"model": "any", "prompt": "A", "temperature": 1, "max_tokens": 40}
        return api.completions.create(**fixed, **options).choices

    first, second = sample(seed=5, n=2)
    assert sample(seed=5)[0].text == first.text != second.text
    stop = next(letter for letter in first.text[3:] if letter.isascii() and letter.isalnum())
    [stopped] = sample(seed=5, stop=[stop])
    assert (stopped.text, stopped.finish_reason) == (first.text.partition(stop)[0], "stop")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_the_normalized_last_states(api, model, tokenizer, options):
    texts = ["short", "a longer text"]
    result = api.embeddings.create(model="any", input=texts, **options)
    assert result.usage.total_tokens == len("".join(texts))
    for entry, text in zip(result.data, texts, strict=True):
        state = model.hidden(tokenizer.encode(text))[-1]
        np.testing.assert_allclose(entry.embedding, state / np.linalg.norm(state), atol=1e-4)


def test_twenty_clients_at_once_get_their_own_replies(api, model, tokenizer, runner, server):
    chats = [[{"role": "user", "content": chr(65 + at) * (at + 3)}] for at in range(20)]
    expected = [greedy(model, tokenizer, chat_tokens(tokenizer, chat), 8)[0] for chat in chats]
    assert len(set(expected)) > 10

    def ask(at):
        options = {**GREEDY, "max_tokens": 8, "messages": chats[at]}
        if at % 2:
            return api.chat.completions.create(**options).choices[0].message.content
        chunks = api.chat.completions.create(**options, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    with ThreadPoolExecutor(20) as pool:
        with runner.exclusive(Monitor()):
            replies = pool.map(ask, range(20))
            eventually(lambda: server.status().waiting == 20)
        assert list(replies) == expected


def test_a_real_model_answers_and_stops():
    settings = Settings(DEFAULT_MODEL, device="cpu", threads=1)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with contextlib.closing(load_runner(settings, Monitor())) as real:
        server = HttpServer(ServerOptions(port=0), models_of(real))
        server.start()
        try:
            with client_for(server.url) as api:
                name = api.models.retrieve(DEFAULT_MODEL).id
                [choice] = api.chat.completions.create(
                    model=name, messages=question, temperature=0, logprobs=True
                ).choices
        finally:
            server.stop()
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert "".join(each.token for each in choice.logprobs.content) == choice.message.content


def test_what_changes_nothing_is_accepted(api):
    plain = api.chat.completions.create(messages=[{"role": "system", "content": "Hi"}], **GREEDY)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}], "tool_calls": None}]
    neutral = {"frequency_penalty": 0.0, "tools": [], "user": "me", "stop": None, "logit_bias": {}}
    dressed = api.chat.completions.create(messages=parts, **GREEDY, **neutral)
    assert dressed.choices == plain.choices


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"99999": 100}, "stream": True}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": None}, "messages"),
        ({"messages": IMAGE}, "messages[0].content"),
        ({"messages": [{"role": "robot", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "x" * LONG_CONTEXT}], "stream": True}, None),
    ],
)
def test_a_refusal_names_the_parameter(api, changes, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.chat.completions.create(messages=HELLO, **GREEDY, extra_body=changes)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", "{", 400),
        ("/v1/completions", "[1]", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", '{"prompt": "\\ud800"}', 400),
        pytest.param("/v1/completions", '{"prompt":' + "[" * 100_000, 400, id="deep"),
        ("/v1/completions", {"prompt": ""}, 400),
        ("/v1/completions", {"prompt": [1, 99_999], "stream": True}, 400),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", {"input": ""}, 400),
        ("/v1/embeddings", {"input": "x" * (LONG_CONTEXT + 1)}, 400),
        ("/v1/embeddings", {"input": "a", "dimensions": 8000}, 400),
        ("/v1/images", None, 404),
    ],
)
def test_every_error_has_openais_shape(server, path, body, status):
    found, text = fetch(server.url, path, body)
    assert found == status
    assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}


def test_metrics_count_what_was_served(start_server, runner):
    server = start_server()
    fetch(server.url, "/v1/completions", {"prompt": "abc", **GREEDY})
    fetch(server.url, "/v1/completions", "{")
    eventually(lambda: server.status().failed)
    families = text_string_to_metric_families(fetch(server.url, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        named = [each for each in samples if each.name == f"numadeck_{name}"]
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    assert total("requests_total", route="/v1/completions", status="200", model=runner.name) == 1
    assert total("requests_total", route="/v1/completions", status="400") == 1
    assert (total("prompt_tokens_total"), total("generated_tokens_total")) == (3, 12)
    assert total("request_seconds_bucket", le="+Inf") == 2
    assert 0 < total("time_to_first_token_seconds_sum") < total("request_seconds_sum")
    assert total("cache_pages", model=runner.name) > 0
