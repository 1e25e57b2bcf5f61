"""Guided completions in GRPO and RLOO."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from datasets import Dataset
from trl import GRPOConfig, RLOOConfig

from alignment.cli import main
from alignment.training.grpo import generate_guided_completions, select_trainer_class
from alignment.training.trainer_factory import build_dataset
from alignment.training.trl_compat import GUIDED_IDS_COLUMN
from reward.chat import parse_chat
from reward.models.protocol import Generation
from tests.model_families import MODEL_FAMILIES, save_family_model


@pytest.mark.parametrize("config_class", [GRPOConfig, RLOOConfig])
def test_guided_completions_start_their_groups_and_their_column_is_hidden_from_the_reward(
    create_tiny_model, tmp_path, config_class
):
    guided_ids_by_prompt = {"Tea?": [[7, 8], [9]], "Coffee?": [[10], [11, 12]]}
    scored_ids_by_prompt = {"Tea?": [], "Coffee?": []}

    def compute_length_reward(prompts, completion_ids, **columns):
        assert GUIDED_IDS_COLUMN not in columns
        for prompt, token_ids in zip(prompts, completion_ids, strict=True):
            scored_ids_by_prompt[prompt].append(token_ids)
        return [float(len(token_ids)) for token_ids in completion_ids]

    args = config_class(
        str(tmp_path),
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        max_steps=1,
        num_generations=3,
        per_device_train_batch_size=6,
        max_completion_length=4,
    )
    rows = [{"prompt": prompt, GUIDED_IDS_COLUMN: ids} for prompt, ids in guided_ids_by_prompt.items()]
    trainer_class = select_trainer_class(args)
    trainer = trainer_class(
        create_tiny_model("llama"), compute_length_reward, args=args, train_dataset=Dataset.from_list(rows)
    )

    trainer.model.generate = Mock(wraps=trainer.model.generate)

    trainer.train()

    assert len(trainer.model.generate.call_args.kwargs["input_ids"]) == 2  # one slot of each group
    for prompt, guided_ids in guided_ids_by_prompt.items():
        *leading_ids, sampled_ids = scored_ids_by_prompt[prompt]
        assert leading_ids == guided_ids
        assert sampled_ids not in guided_ids
    assert "group_spread" in trainer.state.log_history[-1]


def test_guided_completions_alternate_between_users_starting_with_the_task_user():
    def generate_candidates(tasks, history, num_samples, guided_share):
        candidates = []
        for task in tasks:
            candidates.append([Generation(f"{task}{index}", True) for index in range(num_samples)])
        return candidates

    sampler = Mock(generate_candidates=generate_candidates)
    template = Mock(encode_completion=lambda completion: completion.text)

    completions = generate_guided_completions([["a", "b"], ["c"]], Mock(), sampler, template, 3)

    assert completions == [["a0", "b0", "a1"], ["b0", "a0", "b1"], ["c0", "c1", "c2"]]


def test_guided_completions_are_rejected_with_vllm(tmp_path):
    with pytest.raises(SystemExit, match=r"Pass --guided_share 0\."):
        main(["grpo", "--preset=cpu", "--use_vllm", f"--output_dir={tmp_path}"])


@pytest.mark.parametrize("config_class", [GRPOConfig, RLOOConfig])
def test_a_trainer_renders_each_rows_tools_and_scores_only_final_answers(tmp_path, config_class):
    family = replace(MODEL_FAMILIES["Qwen3"], template_name="qwen3_thinking_2507")
    model_path = save_family_model(family, tmp_path / "model")
    rows = []
    for name, arguments in (("get_weather", {"city": "Oslo"}), ("get_time", {"offset": 1.5, "city": 7})):
        messages = [
            {"role": "user", "content": "Hi", "tools": [{"name": name, "description": f"About {name}."}]},
            {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]},
            {"role": "tool", "content": "42"},
        ]
        rows.append({"prompt": parse_chat(messages)})
    reward = Mock(return_value=[0.0] * 4, __name__="reward")
    options = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 2}
    args = config_class(str(tmp_path), use_cpu=True, bf16=False, save_strategy="no", max_steps=1, **options)
    trainer = select_trainer_class(args)(model_path, reward, args=args, train_dataset=build_dataset(rows))
    trainer.model.generate = Mock(wraps=trainer.model.generate)

    trainer.train()

    prompt_text = "".join(
        trainer.processing_class.decode(trainer.model.generate.call_args.kwargs["input_ids"])
    )
    assert prompt_text.count("About get_weather.") == 2
    assert prompt_text.count('{"name": "get_weather", "arguments": {"city": "Oslo"}}') == 2
    assert prompt_text.count('{"name": "get_time", "arguments": {"offset": 1.5, "city": 7}}') == 2
    assert reward.call_args.kwargs["completions"] == [[{"role": "assistant", "content": ""}]] * 4
