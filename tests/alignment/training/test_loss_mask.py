"""Tool results are read by the policy, and are not in the DPO loss."""

from itertools import compress

import pytest
import torch
from datasets import Dataset
from trl import DPOConfig

from alignment.training.dpo import PretokenizedDPOTrainer, tokenize_pairs
from alignment.training.prefix_sharing import enable_prefix_sharing
from reward.chat import parse_chat
from reward.counters import Counters
from reward.models.template import ChatTemplate
from tests.model_families import MODEL_FAMILIES, create_tokenizer

EOS_TOKEN_BY_TEMPLATE = {family.template_name: family.eos_token for family in MODEL_FAMILIES.values()}


def create_call(*cities):
    calls = [{"function": {"name": "get_weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls}


PAIR = {
    "prompt": parse_chat("Weather?"),
    "chosen": [
        create_call("Oslo", "Rome"),
        {"role": "tool", "content": '{"sleet": 1}'},
        {"role": "tool", "content": "sleet"},
        create_call("Lima"),
        {"role": "tool", "content": "sleet"},
        {"role": "assistant", "content": "Cold."},
    ],
    "chosen_finished": True,
    "rejected": [{"role": "assistant", "content": "Warm."}],
    "rejected_finished": True,
}


@pytest.mark.parametrize("template_name", EOS_TOKEN_BY_TEMPLATE)
def test_the_mask_keeps_calls_and_answers_and_removes_results_with_their_role_headers(template_name):
    tokenizer = create_tokenizer(template_name, EOS_TOKEN_BY_TEMPLATE[template_name])

    [row] = tokenize_pairs([PAIR], ChatTemplate(tokenizer, template_name), None, Counters())

    trained_text = tokenizer.decode(list(compress(row["chosen_ids"], row["chosen_mask"])))
    assert tokenizer.decode(row["chosen_ids"]).count("sleet") == 3
    for text in ("Oslo", "Rome", "Lima", "Cold."):
        assert text in trained_text
    for text in ("sleet", "user", "assistant", "ipython", "environment"):
        assert text not in trained_text
    assert row["chosen_mask"][-1] == 1
    assert all(row["rejected_mask"])


def test_a_tool_result_that_the_policy_sampled_is_trained_on(tiny_model):
    [row] = tokenize_pairs([{**PAIR, "chosen_token_ids": [7, 8]}], tiny_model.template, None, Counters())

    assert row["chosen_mask"] == [1, 1]


@pytest.mark.parametrize("precompute", [False, True])
def test_the_trainer_sums_log_probabilities_over_the_mask(create_tiny_model, tmp_path, precompute):
    mask = [1, 0, 0, 1]
    row = {"prompt_ids": [5, 6], "chosen_ids": [7, 8, 9, 10], "rejected_ids": [11]}
    dataset = Dataset.from_list([{**row, "chosen_mask": mask, "rejected_mask": [1]}])
    dataset.save_to_disk(tmp_path / "rows")
    options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "max_steps": 1, "logging_steps": 1}
    args = DPOConfig(str(tmp_path), precompute_ref_log_probs=precompute, **options)
    trainer = PretokenizedDPOTrainer(
        create_tiny_model(), args=args, train_dataset=Dataset.load_from_disk(tmp_path / "rows")
    )
    with torch.no_grad():
        logprobs = trainer.model(torch.tensor([[5, 6, 7, 8, 9, 10]])).logits[0].log_softmax(-1)
    enable_prefix_sharing(trainer.model)

    trainer.train()

    metrics = trainer.state.log_history[0]
    assert metrics["logps/chosen"] == pytest.approx((logprobs[1, 7] + logprobs[4, 10]).item(), abs=1e-3)
    assert metrics["rewards/chosen"] == pytest.approx(0, abs=1e-3)  # The reference has the same mask.
