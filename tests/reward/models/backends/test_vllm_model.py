"""To run the engine tests, set PERSONAL_ALIGN_VLLM_PYTHON to an interpreter that has vLLM."""

import json
import os

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from reward.chat import parse_chat
from reward.checklist.judges import JudgeInput, LabelJudge
from reward.checklist.prompts import with_profile
from reward.errors import InputError
from reward.models.backends.vllm_model import VLLM_PYTHON_ENV_VAR
from reward.models.loading import load_model, replace_model_path
from reward.models.protocol import GenerationRequest, SamplingParams

ENGINE_OPTIONS = "?max_model_len=512&enforce_eager=true"
CHAT = with_profile(parse_chat("Name a colour.<|im_end|>"), "Likes lists.")
require_vllm = pytest.mark.skipif(
    VLLM_PYTHON_ENV_VAR not in os.environ, reason=f"{VLLM_PYTHON_ENV_VAR} is not set"
)


@require_vllm
class TestFullModel:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm_model(smollm):
        model = load_model(f"vllm:{smollm.name}{ENGINE_OPTIONS}", "float32")
        yield model
        model.release()

    def test_judge_scores_match_transformers(self, vllm_model, smollm):
        criteria = ("It is a list.", "It is polite.")
        judge_inputs = [JudgeInput("", "Tea?", response, criteria) for response in ("1. Boil.", "No!")]
        expected_verdicts = LabelJudge(smollm).judge(judge_inputs)
        verdicts = LabelJudge(vllm_model).judge(judge_inputs)
        for verdict, expected in zip(verdicts, expected_verdicts, strict=True):
            assert verdict.scores == pytest.approx(expected.scores, abs=1e-3)

    def test_greedy_completions_match_transformers(self, vllm_model, smollm):
        requests = [GenerationRequest(CHAT, n=2)]
        expected = smollm.generate(requests, SamplingParams(30))
        assert vllm_model.generate(requests, SamplingParams(30)) == expected

    def test_sampling_is_reproducible_from_the_seed(self, vllm_model):
        requests = [GenerationRequest(CHAT, n=3, seed=2**59)]
        [samples] = vllm_model.generate(requests, SamplingParams(8, temperature=1.0))
        [repeated_samples] = vllm_model.generate(requests, SamplingParams(8, temperature=1.0))
        assert samples == repeated_samples
        assert len(set(samples)) > 1

    def test_a_completion_follows_its_schema(self, vllm_model):
        schema = {
            "type": "object",
            "properties": {"n": {"enum": [7]}},
            "required": ["n"],
            "additionalProperties": False,
        }
        [[generation]] = vllm_model.generate([GenerationRequest(CHAT, schema=schema)], SamplingParams(20))
        assert generation.text == json.dumps({"n": 7})


@require_vllm
def test_adapter_logprobs_match_transformers(smollm, tmp_path):
    torch.manual_seed(0)
    lora_config = LoraConfig(r=4, target_modules="all-linear")
    peft_model = get_peft_model(AutoModelForCausalLM.from_pretrained(smollm.name), lora_config)
    for name, weight in peft_model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    peft_model.save_pretrained(tmp_path)

    labels = ["Yes", "No", "A"]
    vllm_model = load_model(replace_model_path(f"vllm:{smollm.name}{ENGINE_OPTIONS}", tmp_path), "bfloat16")
    base_logprobs = smollm.label_logprobs([CHAT], labels).logprobs
    expected = load_model(tmp_path, "float32").label_logprobs([CHAT], labels).logprobs
    logprobs = vllm_model.label_logprobs([CHAT], labels).logprobs
    vllm_model.release()
    assert abs(logprobs - expected).max() < 0.3
    assert abs(base_logprobs - expected).max() > 0.3


def test_a_missing_vllm_raises_with_the_extra_to_install(monkeypatch):
    monkeypatch.delenv(VLLM_PYTHON_ENV_VAR, raising=False)
    monkeypatch.setattr("reward.models.backends.vllm_model.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"personal-align\[vllm\]"):
        load_model("vllm:any/model")


def test_tensor_parallelism_with_several_local_ranks_raises(monkeypatch):
    monkeypatch.setenv(VLLM_PYTHON_ENV_VAR, "python")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match="tensor parallelism needs a single process"):
        load_model("vllm:any/model?tensor_parallel_size=2")
