"""Several models on one server, and the library."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch

import numadeck
from numadeck.http.switchboard import Library
from numadeck.loading.inspection import inspect_settings, preview_load
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit
from numadeck.records.profiles import save_profile
from numadeck.runtime.models import Models
from numadeck.runtime.starting import load_runner
from numadeck.settings import Settings
from tests.serving.clients import HELLO, client_for, eventually, fetch, sent, serving
from tests.support.scripted import scripted_model
from tests.support.tiny_models import tiny_model


@pytest.fixture
def folder(tmp_path):
    for name in "ABC":
        shutil.copytree(scripted_model(f"I am {name}.", context=1 << 15), tmp_path / name)
    return tmp_path


def ask(server, name):
    with client_for(server.url) as api:
        reply = api.chat.completions.create(model=name, messages=HELLO)
    return reply.model, reply.choices[0].message.content


def loaded(server):
    return [each.name for each in server.status().models]


def test_a_name_chooses_the_model_and_an_unknown_one_gets_the_first(folder, caplog):
    with serving(folder / "A", folder / "B") as server:
        assert [ask(server, name)[1] for name in ("B", "A", "gpt", "gpt")] == [
            "I am B.",
            *["I am A."] * 3,
        ]
        assert sum("no model called 'gpt'" in line for line in caplog.messages) == 1
        assert ask(server, "C")[0] == "A"
    with serving(folder / "A", strict_names=True) as server:
        with pytest.raises(openai.NotFoundError, match="no model called 'gpt'"):
            ask(server, "gpt")
        eventually(lambda: server.status().failed)
        assert len(server.take_finished()) == 1


def test_the_library_loads_models_and_profiles_but_no_path_and_no_download(
    folder, hub, tmp_path_factory
):
    hidden = shutil.copytree(folder / "C", tmp_path_factory.mktemp("hidden") / "D")
    save_profile("small", Settings(str(folder / "B"), quant="q4_0", context=256, threads=1))
    save_profile("absent", Settings("someone/absent"))
    library = Library(Settings(device="cpu", threads=1, context=512), (str(folder),))
    with serving(folder / "A", library=library, strict_names=True) as server:
        listed = {each["id"] for each in json.loads(fetch(server.url, "/v1/models")[1])["data"]}
        assert {"A", "B", "C", "small"} <= listed
        assert fetch(server.url, "/api/show", {"model": "C"})[0] == 200
        assert loaded(server) == ["A"]
        assert [ask(server, name) for name in ("C", "small")] == [
            ("C", "I am C."),
            ("small", "I am B."),
        ]
        assert [(each.quant, each.context) for each in server.status().models[1:]] == [
            ("q8_0", 512),
            ("q4_0", 256),
        ]
        for name in (str(hidden), str(folder / "B"), "someone/absent", "../B"):
            with pytest.raises(openai.NotFoundError):
                ask(server, name)
        with pytest.raises(openai.InternalServerError, match="never starts a download"):
            ask(server, "absent")
    assert not hub.asked


@pytest.fixture
def taking(folder, monkeypatch):
    """Settings whose cache, promised but never touched, takes a share of a small machine."""
    small = {"device": "cpu", "threads": 1, "nodes": (0,), "context": 1 << 15, "kv": "fp32"}
    settings = Settings(str(folder / "A"), **small)
    fit = preview_load(inspect_settings(settings, Monitor()), settings).review.fit
    memory, credit = min(fit.headroom_bytes, 4 << 30), Models.credit

    def lessened(*arguments, **named):
        found = credit(*arguments, **named)
        own = found.node_bytes.get(0, 0) if found else 0
        return Credit({0: own + memory - fit.headroom_bytes}, {})

    monkeypatch.setattr(Models, "credit", lessened)
    return lambda share: small | {"cache_tokens": round(share * memory / fit.cache_bytes) << 15}


def test_the_least_recently_used_model_makes_room_and_requests_wait(folder, taking):
    settings = taking(0.4)
    library = Library(Settings(**settings), (str(folder),))
    with serving(folder / "A", folder / "B", library=library, settings=settings) as server:
        ask(server, "A")
        assert (ask(server, "C")[1], loaded(server)) == ("I am C.", ["A", "C"])
        with ThreadPoolExecutor(6) as pool:
            names = list("BCABAC")
            assert [reply for _, reply in pool.map(lambda name: ask(server, name), names)] == [
                f"I am {name}." for name in names
            ]
        save_profile("huge", Settings(str(folder / "A"), **taking(1.5)))
        before = loaded(server)
        eventually(lambda: "huge" in server.switchboard.offers())
        with pytest.raises(openai.InternalServerError) as refusal:
            ask(server, "huge")
        assert (refusal.value.code, loaded(server)) == ("out_of_memory", before)


def test_a_busy_model_is_not_unloaded_under_its_request(folder, taking):
    shutil.copytree(scripted_model("On ", "and ", loops=True, context=1 << 15), folder / "endless")
    settings = taking(0.6)
    library = Library(Settings(**settings), (str(folder),))
    with serving(folder / "endless", library=library, settings=settings) as server:
        runner = server.switchboard.models.find()
        with runner.exclusive(Monitor()):
            busy = sent(server.url, "/v1/completions", {"prompt": "a", "max_tokens": 50})
            eventually(lambda: server.switchboard._users)
            waiting = sent(server.url, "/v1/chat/completions", {"model": "B", "messages": HELLO})
            eventually(lambda: server.switchboard._leaving)
        assert json.load(busy.getresponse())["usage"]["completion_tokens"] == 50
        assert (json.load(waiting.getresponse())["model"], loaded(server)) == ("B", ["B"])
        busy.close()
        waiting.close()


def test_a_request_waits_while_the_window_swaps_its_model(folder):
    with serving() as server, ThreadPoolExecutor(1) as pool:
        assert fetch(server.url, "/v1/completions", {"prompt": "a"})[0] == 503
        with server.switchboard.models.changing(Monitor(), loads=True):
            waiting = pool.submit(ask, server, "any")
            eventually(lambda: server.status().waiting)
            runner = load_runner(Settings(str(folder / "B"), device="cpu", threads=1), Monitor())
            server.switchboard.models.add(runner)
        assert waiting.result() == ("B", "I am B.")
    runner.close()


def test_the_command_serves_several_models_and_a_library(folder):
    flags = "--library", "--folder", folder, "--strict-names", "--port", "0", "--json"
    command = [sys.executable, "-m", "numadeck", "serve", folder / "A", folder / "B", *flags]
    with subprocess.Popen([*command, "--context", "256"], stdout=subprocess.PIPE) as process:
        try:
            server = SimpleNamespace(**json.loads(process.stdout.readline()))
            assert (server.model, server.models) == ("A", ["A", "B"])
            assert [ask(server, name)[1] for name in "BC"] == ["I am B.", "I am C."]
            assert fetch(server.url, "/api/show", {"model": "D"})[0] == 404
        finally:
            process.kill()


def test_rerank_orders_documents_as_python_does():
    path, documents = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        ["Bread rises.", "Paris is in France.", "Tides."],
    )
    with numadeck.load(path, device="cpu", threads=1) as model:
        scores = model.rerank("Where is Paris?", documents)
    body = {
        "query": "Where is Paris?",
        "documents": [documents[0], {"text": documents[1]}, documents[2]],
    }
    with serving(path) as server:
        answer = json.loads(
            fetch(server.url, "/v1/rerank", body | {"top_n": 2, "return_documents": True})[1]
        )
    assert answer["results"][0] == {
        "index": 1,
        "relevance_score": pytest.approx(scores[1]),
        "document": {"text": documents[1]},
    }
    assert len(answer["results"]) == 2


def test_echo_scores_the_prompt_as_transformers_does():
    model, tokens = tiny_model(tokenizer=True), list(range(40, 100))
    expected = torch.tensor(model.logits(tokens))[:-1, :259].log_softmax(-1)[range(59), tokens[1:]]
    settings = {"quant": "fp32", "kv": "fp32", "batch": 16}
    with serving(model.path, settings=settings) as server, client_for(server.url) as api:
        for extra in (0, 3):
            request = {"model": "", "prompt": tokens, "echo": True, "logprobs": 1, "temperature": 0}
            [choice] = api.completions.create(**request, max_tokens=extra).choices
            scores = choice.logprobs.token_logprobs
            assert (scores[0], len(scores), len(choice.logprobs.text_offset)) == (
                None,
                60 + extra,
                60 + extra,
            )
            assert scores[1:60] == pytest.approx(expected.tolist(), abs=1e-3)
