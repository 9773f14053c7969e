"""Any value in any place of a request gives an answer or a refusal, never a server error."""

import copy

import pytest

from tests.serving.clients import fetch, serving
from tests.support.scripted import scripted_model
from tests.support.tiny_models import CHAT_TEMPLATE

ODD = None, True, -1, 1e30, "", "x", [], [None], [[]], {}, {"type": {}}
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^a", "maxLength": 2},
        "b": {"anyOf": [{"type": "string"}]},
    },
    "required": ["a"],
}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
USER = {"role": "user", "content": "Hi"}
CALLED = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            USER,
            CALLED,
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "4"}]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"function": {"name": "f"}},
        "logit_bias": {"1": 1},
        "chat_template_kwargs": {"a": 1},
        "max_tokens": 2,
    },
    "/v1/completions": {
        "prompt": "a",
        "echo": True,
        "logprobs": 1,
        "response_format": {"type": "regex", "regex": "a"},
    },
    "/v1/responses": {
        "input": [
            USER,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "4"},
        ],
        "tools": [{"type": "function", "name": "f"}],
        "text": {"format": {"type": "json_schema", "schema": {"type": "null"}}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "4"}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
        "output_config": {"effort": "low"},
        "stop_sequences": ["a"],
        "max_tokens": 2,
    },
    "/api/chat": {
        "messages": [USER],
        "think": True,
        "format": "json",
        "options": {"num_predict": 2, "stop": ["a"]},
        "stream": False,
    },
    "/api/generate": {
        "prompt": "a",
        "raw": True,
        "options": {"seed": 1, "num_predict": 2},
        "stream": False,
    },
    "/api/embed": {"input": ["a"], "dimensions": 2},
}


def altered(value):
    """With each odd value in each place, one at a time."""
    for key in value if isinstance(value, dict) else range(len(value) * isinstance(value, list)):
        inner = altered(value[key]) if isinstance(value[key], dict | list) else ()
        for other in (*ODD, *inner):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.slow
@pytest.mark.parametrize("clues", ["", "<tool_call><arg_key>"], ids=["json", "tags"])
def test_no_request_fails_the_server(clues):
    model = scripted_model("a", chat_template=f"{{# {clues} #}}{CHAT_TEMPLATE}", context=1024)
    with serving(model) as server:
        for path, body in BODIES.items():
            assert fetch(server.url, path, body)[0] == 200
            failed = [
                each for each in altered(body) if fetch(server.url, path, each)[0] not in (200, 400)
            ]
            assert failed == []
