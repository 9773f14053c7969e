import hashlib
import json

import pytest

from numadeck.checkpoints.library import scan_library
from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.settings.chat import ChatOptions
from numadeck.text.prompting import Prompter
from tests.checkpoints.gguf_files import add_byte_level, small_gguf
from tests.checkpoints.samples import Recorder, opened, refusal, text_of, write_json

CHAT = [
    {"role": role, "content": content}
    for role, content in [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")]
]
# Each with what Go's text/template makes of CHAT.
TEMPLATES = {
    "{{ range .Messages }}<{{ .Role }}>{{ .Content }}\n{{ end }}": (
        "<system>S\n<user>a\n<assistant>b\n<user>c\n"
    ),
    """{{- $last := -1 }}
{{- range $i, $_ := .Messages }}{{ if eq .Role "user" "tool" }}{{ $last = $i }}{{ end }}{{ end }}
{{- range $i, $m := .Messages }}
  {{- if and (ne $m.Role "system") (lt $i $last) }}({{ $m.Content }})
  {{- else if eq (len (slice $.Messages $i)) 1 }}[{{ $.System }}:{{ .Content }}]
  {{- else }}{{ continue }}{{ end }};
{{- end }}""": "(a);(b);[S:c];",
    """{{/* a } comment */}}{{ with .Tools }}T{{ else with .System }}{{ . | json }}{{ end -}}
 {{ (index .Messages 1).Content }}{{ range .Tools }}x{{ else }}{% no %}{{ end }}""": '"S"a{% no %}',
    """{{ $s := "" }}{{ range .Messages }}{{ if .ToolCalls }}{{ break }}{{ end }}
{{- $s = printf "%s\\t%v" $s .Content }}{{ end }}{{ or .Suffix $s }}{{ `}}` }}""": "\tS\ta\tb\tc}}",
}


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Writes a model as `ollama create` does, and gives the path of its manifest."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def blob(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (tmp_path / f"blobs/sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def create(name="tuned", chat=True, config=None, **layers):
        weights = small_gguf(tmp_path / "w", extra=lambda writer: add_byte_level(writer, chat=chat))
        listed = [
            {
                "mediaType": f"application/vnd.ollama.image.{kind}",
                "digest": blob(content.encode() if isinstance(content, str) else content),
            }
            for kind, content in {"model": weights.read_bytes(), **layers}.items()
        ]
        path = tmp_path / f"manifests/registry/library/{name}/latest"
        path.parent.mkdir(parents=True)
        write_json(path, {"config": {"digest": blob(config or {})}, "layers": listed})
        return path

    return create


def prompt_of(path, messages=CHAT, monitor=None):
    text = text_of(path, monitor)
    return text.tokenizer.decode(text.encode_chat(messages), skip_special=False)


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_the_template_renders_as_in_go(create, template):
    assert prompt_of(create(template=template)) == "<s>" + TEMPLATES[template]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }} A:{{ .Response }}|",
            "[S]Q:a A:b|Q:c A:",
        ),
        ("{{ if .Prompt }}{{ .Prompt }}>{{ .Response }}.{{ else }}-{{ end }}!", "a>b.!c>"),
        ("{{ .Prompt }}=", "a=bc="),
    ],
)
def test_a_template_for_one_exchange_is_repeated(create, template, expected):
    assert prompt_of(create(template=template)) == "<s>" + expected


def test_the_system_prompt_and_examples_go_first(create):
    examples = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    path = create(template=next(iter(TEMPLATES)), system="Own", messages=examples)
    assert prompt_of(path, CHAT[1:2]) == "<s><system>Own\n<user>x\n<assistant>y\n<user>a\n"
    assert "Own" not in prompt_of(path)
    assert prompt_of(path, [CHAT[1], CHAT[3]]).endswith("<user>a\n\nc\n")


def test_a_system_prompt_leaves_the_templates_reasoning_in_view(create):
    template = "{{ range .Messages }}<{{ .Role }}>{{ .Content }}{{ end }}<think>"
    prompter = Prompter(text_of(create(template=template, system="Own"), None))
    prompt = prompter.prompt(CHAT[1:2], ChatOptions(), Monitor(), None)
    assert (prompt.text, prompt.thinking) == ("<s><system>Own<user>a<think>", "begun")


def test_parameters_become_defaults_or_are_named(create):
    parameters = {"top_k": 7, "repeat_penalty": 1.2, "num_predict": -1, "seed": 5, "num_ctx": 99}
    parameters |= {"stop": ["Q:"], "mirostat": 2, "typical_p": 1}
    text = text_of(create(params=parameters), monitor := Recorder())
    expected = {"temperature": 0.7, "top_k": 7, "repetition_penalty": 1.2, "seed": 5}
    assert (text.sampling_defaults, text.stop_strings) == (expected, ("Q:",))
    assert monitor.warnings == [
        "Ollama's tuned:latest asks for mirostat, which numadeck does not apply."
    ]


def test_a_fine_tune_is_not_its_base(create):
    base, tuned = create("base"), create(adapter=b"GGUF", system="Own")
    entries = [entry for entry in scan_library() if entry.source == "Ollama"]
    assert [entry.model for entry in entries] == [str(base), str(tuned)]
    assert opened(base).name == "base:latest"
    assert "LoRA adapter" in refusal(tuned)
    assert "kind tensor" in refusal(create("other", tensor=b""))
    weights = max(base.parents[4].glob("blobs/*"), key=lambda blob: blob.stat().st_size)
    [warning] = opened(weights).warnings
    assert "tuned:latest, without its adapter, system" in warning


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ({"template": "{{ shout .Prompt }}"}, "'shout'"),
        ({"template": "{{ if .Prompt }}{{ .Messages }}"}, "if without an end"),
        ({"template": "{{ .Messages"}, "not closed"),
        ({"template": "{{ " + "(" * 999 + " }}"}, "64 levels"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "own"}}, "renderer 'own'"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused_by_name(create, layers, named):
    assert prompt_of(create(**layers), monitor=(monitor := Recorder())) == "<s>S<|im_end|>"
    assert named in monitor.warnings[0]
    with pytest.raises(PromptError, match=named):
        prompt_of(create("bare", chat=False, **layers))
