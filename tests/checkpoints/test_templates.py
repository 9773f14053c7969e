import gc
import json
import threading

import psutil
import pytest
import transformers

from numadeck.errors import CancelledError, PromptError
from numadeck.monitor import Monitor
from tests.checkpoints.samples import (
    CHAT,
    Recorder,
    llama_pipeline,
    text_of,
    write_json,
    write_model,
)

TEMPLATE = """{{ bos_token }}{{ strftime_now("%Y") }}
{% for message in messages %}
  {% if message.role == "tool" %}{{ raise_exception("No tools here") }}{% endif %}
  {% if loop.index > 2 %}{% break %}{% endif %}
  {% if message.role == "assistant" %}
    {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
  {% else %}
    {{ message | tojson(indent=1) }} {{ {"é": "<b>"} | tojson }}
  {% endif %}
{% endfor %}
{% if tools is not none or undefined_name %}tools{% endif %}
{% if add_generation_prompt %}reply:{% endif %}
"""
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    llama_pipeline(write_model(tmp_path))
    return tmp_path


def with_template(folder, template):
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"chat_template": template})
    return folder


@pytest.mark.parametrize("place", ["text", "list", "file"])
def test_templates_render_as_in_transformers(folder, place):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    with_template(folder, {"text": TEMPLATE, "list": named, "file": "overridden"}[place])
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE, newline="\r\n")
    reference, text = transformers.AutoTokenizer.from_pretrained(folder), text_of(folder)
    for reply in (True, False):
        expected = reference.apply_chat_template(CHAT, add_generation_prompt=reply)
        assert text.encode_chat(CHAT, reply) == expected["input_ids"]
    with pytest.raises(PromptError, match="refuses this conversation: No tools here"):
        text.encode_chat([{"role": "tool", "content": ""}])


def test_without_a_template_chat_is_a_transcript(folder):
    text, monitor = text_of(folder), Recorder()
    ids = text.encode_chat(CHAT[1:], monitor=monitor)
    assert text.tokenizer.decode(ids) == "Assistant: stop\nUser: 你好\nAssistant:"
    assert text.chat_format.stop_strings == ("\nUser:",)
    assert "no chat template" in monitor.warnings[0]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% if %}", "Expected an expression"),
        (17, "neither text"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes more than the limit"),
        ("{{ ('x' * messages | length * 10**9) | length }}", "more memory than the limit"),
        (ENDLESS, "longer than the limit of 2 s"),
    ],
)
def test_a_bad_template_spoils_only_chat(folder, template, cause):
    text = text_of(with_template(folder, template))
    with pytest.raises(PromptError, match=cause):
        text.encode_chat(CHAT)
    assert text.tokenizer.decode(text.tokenizer.encode("hello")) == "hello"


def test_a_slow_template_can_be_cancelled_and_used_again(folder):
    text = text_of(with_template(folder, f"{{% if messages[1] %}}{ENDLESS}{{% endif %}}done"))
    monitor = Monitor()
    threading.Timer(0.05, monitor.cancel).start()
    with pytest.raises(CancelledError):
        text.encode_chat(CHAT, monitor=monitor)
    assert text.tokenizer.decode(text.encode_chat(CHAT[:1])) == "done"


def test_the_renderer_ends_with_its_model(folder):
    before = set(psutil.Process().children())
    text = text_of(with_template(folder, "hello"))
    [renderer] = set(psutil.Process().children()) - before
    del text
    gc.collect()
    assert not renderer.is_running()


@pytest.mark.parametrize("messages", [[], ["hi"], [{"role": "user"}], [{"role": 1, "content": ""}]])
def test_malformed_messages_are_refused(folder, messages):
    with pytest.raises(PromptError, match=r"empty|malformed"):
        text_of(folder).encode_chat(messages)
