"""Commands against a real engine process."""

import random

import psutil
import pytest
from msgspec.structs import replace

import numadeck
from numadeck.planning.ceiling import decode_ceiling
from numadeck.protocol import commands, events
from numadeck.protocol.bench_report import Workload
from numadeck.settings import Settings
from numadeck.settings.sampling import Sampling
from tests.service.waiting import only, until, until_a, until_result
from tests.support.tiny_models import tiny_model

ENDLESS = commands.Bench(Workload(8, 8, repeats=100_000))
GREEDY = Sampling(max_tokens=12, temperature=0)


def test_a_real_model_loads_replies_and_gives_its_memory_back(client):
    settings, seen = Settings(device="cpu", quant="q8_0"), []
    planned = client.call(commands.Plan(settings), seen.append).preview.review.plan
    loaded = client.call(commands.Load(settings), seen.append)
    assert only(seen, events.LoadStarted)[0].preview.review.plan == planned
    names = [name for event in only(seen, events.WeightsLoaded) for name in event.names]
    assert sorted(names) == sorted(weight.name for weight in planned.weights)
    assert only(seen, events.Progress)[-1].done == only(seen, events.Progress)[-1].total

    question = ({"role": "user", "content": "What is the capital of France?"},)
    reply = client.call(commands.Chat(question, GREEDY), seen.append)
    texts = only(seen, events.Text)
    assert "Paris" in reply.text == "".join(text.text for text in texts)
    assert sum(text.tokens for text in texts) == reply.stats.generated_tokens

    process = psutil.Process(client.pid)
    client.call(commands.Unload())
    unloaded = process.memory_info().rss
    client.call(commands.Load(settings))
    assert process.memory_info().rss - unloaded > 0.95 * loaded.preview.review.fit.weight_bytes
    client.call(commands.Unload())
    assert process.memory_info().rss < min(unloaded + (5 << 20), 100 << 20)
    assert not process.children()


def test_queries_samples_and_cancels_get_through_during_a_run(client, tiny):
    client.call(commands.Load(tiny))
    running = client.send(ENDLESS)
    queued = client.send(commands.Unload())
    sample = until(client, lambda event: getattr(event, "decode_tps", None))[-1]
    assert sample.prefill_tps > 0
    assert sample.decode_tps * sample.work_s >= 1
    assert sum(sample.node_bytes.values()) == sample.resident_bytes < sample.limit_bytes
    resident = psutil.Process(client.pid).memory_info().rss
    assert sample.resident_bytes == pytest.approx(resident, rel=0.2)

    assert client.call(commands.Plan(replace(tiny, quant="q4_0"))).preview.review.fit.fits
    assert client.call(commands.DescribeMachine(tiny)).machine.resolved.name == "cpu"
    entries = client.call(commands.ListLibrary((tiny.model,))).entries
    assert tiny.model in [entry.model for entry in entries]
    for command_id in (queued, running):
        client.cancel(command_id)
        assert until_result(client, command_id)[-1].kind == "CancelledError"
    assert client.call(commands.Generate("Still loaded", GREEDY)).stats.generated_tokens == 12


@pytest.mark.slow
def test_a_long_prompt_is_charted_while_it_is_read_and_resumes_after_a_cancel(client):
    client.call(commands.Load(Settings(device="cpu", quant="fp32", threads=1, batch=32)))
    reading = client.send(commands.Generate("word " * 3000, GREEDY))
    seen = until(client, lambda event: getattr(event, "prefill_tps", None))
    client.cancel()
    assert until_result(client, reading)[-1].kind == "CancelledError"
    read = only(seen, events.Progress)[-1].done
    assert client.call(commands.Generate("word " * read, GREEDY)).stats.cached_tokens == read


@pytest.mark.slow
def test_the_torch_backend_replies_and_gives_its_weights_back(client):
    settings = Settings(device="cpu", backend="torch", quant="fp32", threads=1, context=64)
    weight_bytes = client.call(commands.Load(settings)).preview.review.fit.weight_bytes
    assert client.call(commands.Generate("one, two, three,", GREEDY)).text.startswith(" four")
    with pytest.raises(numadeck.DeviceError, match="native"):
        client.call(commands.ProvePlacement())
    loaded = psutil.Process(client.pid).memory_info().rss
    client.call(commands.Unload())
    assert loaded - psutil.Process(client.pid).memory_info().rss > 0.95 * weight_bytes


def test_the_latest_of_many_previews_is_answered(client, tiny):
    ids = [client.send(commands.Plan(replace(tiny, context=size))) for size in range(1, 41)]
    results = {}
    while len(results) < len(ids):
        result = until_a(client, events.Result)[-1]
        results[result.id] = result
    assert results[ids[-1]].preview.review.plan.cache.context == 40
    assert {failed.kind for failed in only(results.values(), events.Failed)} == {"CancelledError"}


def test_a_refused_load_keeps_the_loaded_model(client, tiny, tmp_path):
    with pytest.raises(numadeck.EngineError, match="No model is loaded"):
        client.call(commands.Generate("Hello"))
    client.call(commands.Load(tiny))
    expected = client.call(commands.Generate("Hello", GREEDY)).text
    with pytest.raises(numadeck.CheckpointError, match="absent"):
        client.call(commands.Load(replace(tiny, model=str(tmp_path / "absent"))))
    with pytest.raises(numadeck.FitError, match="would fit"):
        client.call(commands.Load(Settings(device="cpu", context=1 << 24, kv="fp32")))
    with pytest.raises(numadeck.SettingsError, match="quant"):
        client.call(commands.Load(replace(tiny, quant="q3")))
    with pytest.raises(numadeck.SettingsError, match="batch cannot be 0"):
        client.call(commands.Load(replace(tiny, batch=0)))
    with pytest.raises(numadeck.SettingsError, match="cannot be sent"):
        client.call(commands.Generate("\udc80"))
    assert client.call(commands.Generate("Hello", GREEDY)).text == expected


def test_task_results_equal_those_in_process(client, tiny):
    for task, command in [
        ("classify", commands.Classify("Hello")),
        ("reward", commands.ScoreReward("Hello")),
    ]:
        path = tiny_model(tokenizer=True, task=task).path
        client.call(commands.Load(replace(tiny, model=str(path))))
        result, embedded = client.call(command), client.call(commands.Embed(("Hello",)))
        with numadeck.load(path, device="cpu", threads=1) as model:
            answer = result.scores if task == "classify" else result.reward
            assert answer == getattr(model, task)("Hello")
            assert list(embedded.vectors[0]) == model.embed("Hello").tolist()


def test_proof_ceiling_and_device_actions(client, tiny):
    loaded = client.call(commands.Load(replace(tiny, nodes=(0, 0), threads=2)))
    proof = client.call(commands.ProvePlacement()).proof
    assert len(proof.workers) == 2
    bandwidth, review = client.call(commands.ProbeBandwidth()).bandwidth, loaded.preview.review
    ceiling = decode_ceiling(review.plan, review.traffic, bandwidth)
    assert ceiling.bytes_per_token >= review.traffic.weight_bytes
    planned = client.call(commands.Plan(loaded.preview.settings)).preview.review
    assert decode_ceiling(planned.plan, planned.traffic, bandwidth) == ceiling
    assert client.call(commands.ClearCompileCache()).message == "Freed 0 B."
    with pytest.raises(numadeck.DeviceError):
        client.call(commands.DeviceAction("memory_cap", "cpu", 0.5))
    machine = client.call(commands.DescribeMachine(replace(tiny, device="npu:99"))).machine
    assert machine.resolved is None
    assert "npu" in machine.problem


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_commands_each_get_one_result_and_leave_a_sound_engine(client, tiny, seed, tmp_path):
    client.call(commands.Load(tiny))
    expected, pid = client.call(commands.Generate("Hello", GREEDY)).text, client.pid
    choices = [
        *(commands.Load(replace(tiny, quant=quant)) for quant in ("q4_0", "fp16")),
        commands.Load(replace(tiny, nodes=(0, 0), threads=2, draft="lookup")),
        commands.Load(replace(tiny, model=str(tmp_path))),
        commands.Unload(),
        *(commands.Generate("ab" * size, Sampling(max_tokens=40)) for size in (0, 3, 200, 900)),
        commands.Chat(({"role": "user", "content": "Hi"},), GREEDY),
        commands.Embed(("one", "two")),
        commands.Classify("wrong task"),
        commands.Bench(Workload(8, 8)),
        commands.Plan(tiny),
        commands.DescribeMachine(tiny),
        commands.ProvePlacement(),
    ]
    chance, sent, seen = random.Random(seed), [], []
    for _ in range(120):
        sent.append(client.send(chance.choice(choices)))
        if chance.random() < 0.3:
            client.cancel(chance.choice([None, *sent[-3:]]))
        if chance.random() < 0.3:
            seen += until_result(client, sent[-1])
    while len(only(seen, events.Result)) < len(sent):
        seen += until_a(client, events.Result)

    client.call(commands.Load(tiny), seen.append)
    assert client.call(commands.Generate("Hello", GREEDY), seen.append).text == expected
    assert sorted(result.id for result in only(seen, events.Result)) == sent
    last_events = {event.id: event for event in seen}
    assert all(isinstance(last_events[command_id], events.Result) for command_id in sent)
    assert not [each for each in only(seen, events.Failed) if "unexpected" in each.cause]
    assert only(seen, events.Replied)
    assert client.pid == pid
