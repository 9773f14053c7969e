"""Task heads against those of transformers."""

import numpy as np
import pytest
import torch

from numadeck.backends.solo import SoloSequence
from numadeck.errors import CheckpointError, UnsupportedModelError
from tests.architectures.helpers import mapped, without
from tests.support.running import EXECUTORS, ONE_SHARD, load_backend, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENS = tiny_tokens(11)
LABELS = {"id2label": {"0": "bad", "1": "fine", "2": "good"}}
NAMES = ["llama", "qwen3", "bloom", "falcon", "gpt2", "mixtral", "deepseek_v3"]


@torch.no_grad()
def scores_of(model):
    return model.reference(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("name", [*NAMES, "gemma3"])
def test_a_bare_model_embeds(name, executor):
    model = tiny_model(name, task="embed")
    assert (mapped(model).task, mapped(model).program.head) == ("embed", None)
    with load_backend(model.path, **EXECUTORS[executor]) as backend:
        hidden = SoloSequence(backend).forward(TOKENS, hidden=True).hidden
    assert np.abs(hidden - model.hidden(TOKENS)).max() < 1e-3


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("name", [*NAMES, "gemma3"])
def test_classifying(name, executor):
    model = tiny_model(name, task="classify", **LABELS)
    summary = mapped(model).summary
    assert (summary.task, summary.labels) == ("classify", ("bad", "fine", "good"))
    scores = run_logits(model.path, TOKENS, **EXECUTORS[executor])[-1]
    assert np.abs(scores - scores_of(model)).max() < 1e-3


@pytest.mark.parametrize("executor", ["native-split", "torch"])
@pytest.mark.parametrize("name", NAMES)
def test_rewarding_every_token(name, executor):
    model = tiny_model(name, task="reward", num_labels=1)
    assert mapped(model).task == "reward"
    scores = run_logits(model.path, TOKENS, **EXECUTORS[executor])
    assert np.abs(scores - scores_of(model)).max() < 1e-3


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_reward_head_with_a_hidden_layer(executor):
    model = tiny_model("qwen2")
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Linear(72, 72), torch.nn.ReLU(), torch.nn.Linear(72, 1))
    config = model.config | {"architectures": ["Qwen2ForRewardModel"]}
    rewarding = model.variant(config, model.tensors | head.state_dict(prefix="score."))
    expected = head(torch.from_numpy(model.hidden(TOKENS))).detach().numpy()
    assert np.abs(run_logits(rewarding.path, TOKENS, **EXECUTORS[executor]) - expected).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen", "chatglm", "baichuan", "granitemoe"])
def test_a_score_head_fits_any_family(name):
    model, score = tiny_model(name), torch.linspace(-1, 1, 4 * 72).reshape(4, 72)
    scoring = model.variant(tensors=model.tensors | {"score.weight": score})
    assert mapped(scoring, "classify").summary.labels == tuple(f"LABEL_{at}" for at in range(4))
    scores = run_logits(scoring.path, TOKENS, task="classify", **ONE_SHARD)
    assert np.abs(scores - model.hidden(TOKENS) @ score.numpy().T).max() < 1e-3


def test_a_set_task_skips_the_head_that_it_does_not_need():
    embedding = mapped(tiny_model(), "embed")
    assert embedding.program.head is None
    assert [row.tensor for row in embedding.tensors if not row.weights] == ["lm_head.weight"]
    assert mapped(tiny_model(task="classify", **LABELS), "embed").summary.labels == ()


def test_a_task_without_its_head_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"score\.weight is missing"):
        mapped(tiny_model(), "classify")
    with pytest.raises(CheckpointError, match=r"Missing: lm_head\.weight"):
        mapped(tiny_model(task="embed"), "generate")


def test_labels_must_fit_the_head():
    model = tiny_model(task="classify", **LABELS)
    config = without(model.config, "label2id") | {"id2label": {"0": "only"}}
    with pytest.raises(CheckpointError, match=r"score\.weight is \[3, 72\], not \[1, 72\]"):
        mapped(model.variant(config))
