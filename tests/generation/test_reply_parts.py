"""Reasoning and tool calls are found in a reply, wherever its stream is cut."""

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

import numadeck
from numadeck.protocol.results import joined
from numadeck.text.replies import call_formats
from numadeck.text.replies.declaration import read_declaration
from numadeck.text.replies.parser import ReplyParser
from numadeck.text.replies.style import ReplyStyle
from tests.support.scripted import scripted_model

HELLO = [{"role": "user", "content": "Hi"}]
TYPES = {"text": "string", "from": "string", "count": "integer", "deep": "object", "on": "boolean"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "get-it", "parameters": SCHEMA}}]
ARGUMENTS = {
    "text": 'a "b"}\n  <c> é, d:',
    "from": "12",
    "count": 3,
    "deep": {"a": [True, None]},
    "on": False,
}
# As each family's template writes the call get-it(text="x", count=3).
CALL = '{"text": "x", "count": 3}'
WRITTEN = {
    "<tool_call>": "<think>\nHm.\n</think>\n\n"
    f'<tool_call>\n{{"name": "get-it", "arguments": {CALL}}}\n</tool_call>',
    "<tool_call><function=<parameter=": "<think>Hm.</think><tool_call>\n<function=get-it>\n"
    "<parameter=text>\nx\n</parameter>\n<parameter=count>\n3\n</parameter>\n"
    "</function>\n</tool_call>",
    '<|start_header_id|>"parameters"': "<think>Hm.</think>"
    f'<|python_tag|>{{"name": "get-it", "parameters": {CALL}}}',
    "[TOOL_CALLS][ARGS][THINK]": "[THINK]Hm.[/THINK]"
    f"[TOOL_CALLS]get-it[CALL_ID]abcdefgh1[ARGS]{CALL}",
    "<|tool_call>call:<channel|>": "<|channel>thought\nHm.\n<channel|>"
    '<|tool_call>call:get-it{count:3,text:<|"|>x<|"|>}<tool_call|>',
    "<tool_call><arg_key>": "\n<think>Hm.</think>\n<tool_call>get-it\n"
    "<arg_key>text</arg_key>\n<arg_value>x</arg_value>\n"
    "<arg_key>count</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "<|tool_call|><response>": "<think>Hm.</think><response>"
    f'<|tool_call|>[{{"name": "get-it", "arguments": {CALL}}}]',
    "<|channel|>to=functions.": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    f" to=functions.get-it<|channel|>commentary json<|message|>{CALL}",
}


def read(declaration, pieces, lead=""):
    parser = ReplyParser(declaration, lead, {"get-it": SCHEMA})
    parts = [*map(parser.feed, pieces), parser.feed("", is_last=True)]
    calls = [(call.name, call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def read_in_every_way(declaration, text, lead=""):
    whole = read(declaration, [text], lead)
    assert read(declaration, text, lead) == whole
    for cut in range(len(text)):
        assert read(declaration, [text[:cut], text[cut:]], lead) == whole, text[:cut]
    return whole


def declaration_for(source):
    return ReplyStyle.of(source, lambda _: False, None).declaration(None, strips=True)


@pytest.mark.parametrize("source", WRITTEN)
def test_a_call_as_its_family_writes_it(source):
    found = read_in_every_way(declaration_for(source), WRITTEN[source])
    assert found == ("Hm.", "", [("get-it", {"text": "x", "count": 3})])


@pytest.mark.parametrize("form", call_formats.KNOWN, ids=lambda form: form.name)
def test_what_a_format_writes_reads_back(form):
    style = ReplyStyle.of("".join(form.clues), lambda _: False, None)
    assert style.calls is form
    calls = [("get-it", ARGUMENTS), ("other", {})][: 1 if form.between is None else 2]
    text = "A < b {c}.\n" + form.write(calls)
    assert read_in_every_way(style.declaration(None, strips=True), text) == (
        "",
        "A < b {c}.",
        calls,
    )


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("<tool_call>", 'See <tool_call>{"name": "get-it", "arguments": {"te'),
        ("<tool_call>", "See <tool_call>[1]</tool_call> and <think>this</think>"),
        ("<tool_call><arg_key>", "<tool_call>get-it<arg_key>text</arg_key><arg_value>x"),
    ],
)
def test_a_broken_call_and_a_late_mark_stay_text(source, text):
    assert read_in_every_way(declaration_for(source), text) == ("", text, [])


def test_a_closing_mark_within_a_string_does_not_end_the_call():
    calls = [("get-it", {"text": "</tool_call>"})]
    assert (
        read_in_every_way(declaration_for("<tool_call>"), call_formats.HERMES.write(calls))[2]
        == calls
    )


def stated(content, opening="<c>", transform=None, **more):
    field = {"open_pattern": opening, "close": "</c>", "repeats": True, "content": content, **more}
    field["transform"] = {
        "type": "function",
        "function": transform or {"name": "{name}", "arguments": "{content}"},
    }
    fields = {
        "thinking": {"open": ["<t>", "<tt>"], "close": "</t>"},
        "tool_calls": field,
        "content": {"close": "<end>"},
    }
    return {"start_anchor": "AI:", "fields": fields}


QWEN, QWEN_XML, GEMMA = _RESPONSE_TEMPLATE_FALLBACKS.values()
NAMED = r"<c (?P<name>[\w-]+)>"


@pytest.mark.parametrize(
    ("template", "lead", "text"),
    [
        (QWEN, "", WRITTEN["<tool_call>"].replace("\n\n", "\nSo.\n")),
        (
            QWEN_XML,
            "<think>\n",
            WRITTEN["<tool_call><function=<parameter="].removeprefix("<think>"),
        ),
        (GEMMA, "", WRITTEN["<|tool_call>call:<channel|>"].replace("get-it", "other")),
        (
            stated("kv-lines", NAMED),
            "",
            "<tt>Hm.</t>So.<c get-it>text: 7\ncount: 7\non: true</c><end>",
        ),
        (
            stated(
                "python-call-list",
                transform={"name": "{name}", "arguments": "{arguments}"},
                transform_each=True,
            ),
            "<t>",
            "Hm.</t><c>[get-it(from='a(b=1)', deep={'a': [true, None, -1.5]}), other()]</c>",
        ),
        (
            stated("json", transform={"name": "{content.tool}", "arguments": "{content.args}"}),
            "",
            '<c>{"tool": "get-it", "args": {"count": "4", "text": "4"}}</c>',
        ),
    ],
)
def test_a_response_template_is_followed_as_transformers_follows_it(template, lead, text):
    anchor = template["start_anchor"]
    prefix = (anchor if isinstance(anchor, str) else anchor[0]) + lead
    expected = parse_response(text, template, prefix=prefix, tools=TOOLS)
    listed = (each if isinstance(each, list) else [each] for each in expected["tool_calls"])
    calls = [call["function"] for each in listed for call in each]
    assert read_in_every_way(read_declaration(template), text, lead) == (
        expected.get("reasoning_content", expected.get("thinking", "")),
        expected.get("content", ""),
        [(call["name"], call["arguments"]) for call in calls],
    )


def test_a_checkpoints_own_template_is_used_or_refused(caplog):
    chain = "<t>", "Hm.", "</t>", "So.", "<c get-it>", "count: 7", "</c>"
    listing = "{{ tools | tojson }}{% for each in messages %}{{ each | tojson }}{% endfor %}AI:"
    options = {"special": ["<t>", "</t>"], "chat_template": listing}
    with numadeck.load(
        scripted_model(*chain, **options, response_template=stated("kv-lines", NAMED))
    ) as model:
        reply = joined(list(model.chat(HELLO, tools=TOOLS)))
    assert (reply.reasoning, reply.text, reply.tool_calls[0].arguments) == (
        "Hm.",
        "So.",
        {"count": 7},
    )
    assert not caplog.messages
    with numadeck.load(
        scripted_model(*chain, response_template={"version": 2, "fields": {}})
    ) as model:
        list(model.chat(HELLO, tools=TOOLS))
    assert ["response_template" in caplog.messages[0], "generic" in caplog.messages[1]] == [
        True,
        True,
    ]


def test_a_reply_is_continued_and_a_gap_is_filled():
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with numadeck.load(scripted_model("One", " two", " three", special=marks)) as model:
        begun = [*HELLO, {"role": "assistant", "content": "One"}]
        assert joined(list(model.chat(begun, continue_final_message=True))).text == " two three"
        with pytest.raises(numadeck.PromptError, match="no reply to continue"):
            model.chat(HELLO, continue_final_message=True)
        opening = model._runner.open_text("ab", suffix="c")
        assert opening.tokens == model.tokenize("<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>")
