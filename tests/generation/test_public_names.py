"""Whatever is public is promised for ever. Add to this table and the manual; never take away."""

import re
from pathlib import Path

import pytest

import numadeck
from numadeck.protocol.results import LabelScore, Piece, ReplyStats, Reward, TokenLogprob
from numadeck.settings.chat import ChatKeywords, ToolCall
from numadeck.settings.sampling import SamplingKeywords

PROMISED = {
    "package": """load Model Piece accelerator NumadeckError CancelledError CheckpointError
        DeviceError EngineError FitError NumericError PromptError SettingsError StorageError
        UnsupportedModelError""",
    "accelerator": """autocast can_access_peer capability current_device current_stream device_count
        device_name empty_cache get_rng_state get_rng_state_all lacks manual_seed manual_seed_all
        max_memory_allocated max_memory_reserved memory_allocated memory_reserved memory_snapshot
        memory_stats memory_summary new_event new_stream properties reset_peak_memory seed seed_all
        select_device set_memory_fraction set_rng_state set_rng_state_all synchronize to_device
        use_stream utilization""",
    "Model": "task context chat generate tokenize logits embed classify rerank reward close",
    "sampling": """max_tokens temperature top_k top_p min_p repetition_penalty seed stop
        logprobs presence_penalty frequency_penalty logit_bias""",
    "chat": """tools tool_choice parallel_tool_calls response_format reasoning_effort
        chat_template_kwargs continue_final_message separate_reasoning""",
    "ToolCall": "id name arguments",
    "Piece": "text tokens logprobs stats reasoning tool_calls",
    "ReplyStats": """finish_reason prompt_tokens cached_tokens generated_tokens first_token_s
        prefill_tps decode_tps drafted_tokens accepted_tokens""",
    "TokenLogprob": "token text logprob alternatives",
    "LabelScore": "label logit probability",
    "Reward": "tokens scores score outputs",
}
RECORDS = (Piece, ReplyStats, TokenLogprob, LabelScore, Reward, ToolCall)
NAMES = {
    "package": numadeck.__all__,
    "accelerator": numadeck.accelerator.__all__,
    "Model": [name for name in vars(numadeck.Model) if not name.startswith("_")],
    "sampling": SamplingKeywords.__annotations__,
    "chat": ChatKeywords.__annotations__,
    **{record.__name__: record.__struct_fields__ for record in RECORDS},
}


@pytest.mark.parametrize("owner", NAMES)
def test_the_public_names_are_those_promised_and_documented(owner):
    file = "devices.md" if owner == "accelerator" else "python.md"
    page = (Path(__file__).parents[2] / "docs" / file).read_text(encoding="utf-8")
    assert set(NAMES[owner]) == set(PROMISED[owner].split())
    assert set(NAMES[owner]) <= set(re.findall(r"`(?:numadeck\.)?(\w+)[`(]", page))
