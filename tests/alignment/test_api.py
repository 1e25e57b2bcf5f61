from datetime import UTC, datetime

import pytest
from trl import RLOOConfig
from trl.rewards import get_soft_overlong_punishment

from alignment import best_of_n, evaluate_policies, grpo_trainer, refine
from reward import ChecklistReward
from reward.errors import InputError
from reward.functions import get_reward_name

CHECKLIST = [
    {"criterion": "It is brief.", "label": "Optional"},
    {"criterion": "It is kind.", "label": "Important"},
    {"criterion": "It is rude.", "label": "Essential", "avoid": True},
]
ROWS = [
    {"prompt": prompt, "checklist": CHECKLIST, "profile": "Likes tea.", "reference": "a cup of tea"}
    for prompt in ("Tea?", "Rice?", "Jam?")
]


def compute_length(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]


def test_precomputed_completions_are_compared_with_a_model(create_tiny_model):
    padded_references = [row["reference"].ljust(111) for row in ROWS]
    policies = {"base": create_tiny_model(), "precomputed": padded_references}

    summary = evaluate_policies(policies, compute_length, ROWS, max_new_tokens=5)["precomputed"]

    assert summary["measures"]["compute_length"]["against_base"]["win_rate"]["value"] == 1
    assert summary["rouge_l"] == 1


def test_precomputed_completions_stay_with_their_row_when_prompts_are_equal():
    def match_profile(completions, profile, **_):
        return [
            completion[0]["content"] == text for completion, text in zip(completions, profile, strict=True)
        ]

    rows = [{"prompt": "Tea?", "profile": profile} for profile in ("Green.", "Black.")]

    summaries = evaluate_policies({"personal": ["Green.", "Black."]}, match_profile, rows)

    assert summaries["personal"]["measures"]["match_profile"]["mean"] == 1


def test_a_reward_receives_completion_ids_from_every_type_of_policy(create_tiny_model):
    reward = get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=4)
    rows = [{"prompt": "Name a fruit.", "reward": datetime(2024, 3, 4, tzinfo=UTC)}]
    policies = {"base": create_tiny_model(), "precomputed": ["one two three four"]}

    [result] = best_of_n(create_tiny_model(), reward, rows, n=1, max_new_tokens=6)
    summaries = evaluate_policies(policies, reward, rows, max_new_tokens=6)

    # The penalty is a quarter for each token over 4. The precomputed completion has 4 and the stop token.
    assert result["reward"] == -0.5
    assert summaries["base"]["measures"][get_reward_name(reward)]["mean"] == -0.5
    assert summaries["precomputed"]["measures"][get_reward_name(reward)]["mean"] == -0.25


def test_grpo_trainer_trains_on_prompts_with_profiles(create_tiny_model, tiny_judge, tmp_path):
    args = RLOOConfig(
        str(tmp_path),
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=5,
        max_steps=1,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
    )

    trainer = grpo_trainer(create_tiny_model(), ChecklistReward(tiny_judge, quality_floor=False), ROWS, args)
    assert "Likes tea." in trainer.train_dataset[0]["prompt"][0]["content"]

    trainer.train()
    assert trainer.state.log_history[0]["group_spread"] > 0


MISSING_MODEL = "/missing/model"  # Loading it would raise another error than the one that a test expects.
COMMON_INVALID_ARGUMENTS = [
    ({"reward": "checklist"}, "`reward` must be a function"),
    ({"checklists": ["It is brief."]}, "`checklists` must be a `ChecklistReward`"),
    ({"rows": "prompts.jsonl"}, "`rows` must be an iterable of mappings"),
    ({"rows": ROWS[0]}, "`rows` must be an iterable of mappings"),
    ({"rows": ["Tea?"]}, "Row 1 of `rows` must be a mapping"),
    ({"max_tokens": 5}, "`max_tokens` is not"),
]
INVALID_SAMPLING_OPTIONS = [
    ({"seed": None}, "`seed` must be an integer"),
    ({"temperature": -1}, "`temperature`: .* got -1"),
    ({"prompts": "prompts.jsonl"}, "`prompts` is not a sampling option"),
]


def assert_rejected(function, valid_arguments, invalid_cases):
    arguments = {"reward": compute_length, "rows": ROWS, **valid_arguments}
    for invalid_arguments, message in [*COMMON_INVALID_ARGUMENTS, *invalid_cases]:
        with pytest.raises(InputError, match=message):
            function(**arguments | invalid_arguments)


def test_best_of_n_validates_every_argument_before_loading_a_model():
    invalid_cases = [
        ({"policy": None}, "`policy` must be a model name"),
        ({"n": 0}, "`n` must be at least 1"),
        ({"n": 2.5}, "`n` must be an integer"),
        *INVALID_SAMPLING_OPTIONS,
    ]
    assert_rejected(best_of_n, {"policy": MISSING_MODEL}, invalid_cases)


def test_refine_validates_every_argument_before_loading_a_model():
    invalid_cases = [
        ({"policy": None}, "`policy` must be a model name"),
        ({"feedback": "typo"}, "`feedback` must be one of .*, got 'typo'"),
        ({"rounds": -1}, "`rounds` must be at least 1"),
        ({}, "contains no `ChecklistReward`"),
        *INVALID_SAMPLING_OPTIONS,
    ]
    assert_rejected(refine, {"policy": MISSING_MODEL}, invalid_cases)


def test_evaluate_policies_validates_every_argument_before_loading_a_model():
    invalid_cases = [
        ({"policies": [MISSING_MODEL]}, "`policies` must be a mapping"),
        ({"policies": {}}, "`policies` is empty"),
        ({"policies": {"base": 5}}, r"`policies\['base'\]` must be a model name"),
        ({"policies": {"base": ["A."]}}, "has 1 responses for 3 rows"),
        ({"policies": {"base": ["A.", None, "C."]}}, r"\[1\]` must be a string"),
        ({"samples": 0}, "`samples` must be at least 1"),
        ({"rows": [{"prompt": "Tea?", "reference": {"text": "Tea."}}]}, "Row 1: `reference`"),
        *INVALID_SAMPLING_OPTIONS,
    ]
    assert_rejected(evaluate_policies, {"policies": {"base": MISSING_MODEL}}, invalid_cases)


def test_grpo_trainer_validates_every_argument_before_loading_a_model(tmp_path):
    invalid_cases = [
        ({"model": None}, "`model` must be a model name"),
        ({"args": {"max_steps": 1}}, "`args` must be a `trl.GRPOConfig`"),
        ({"rows": []}, "`rows` is empty"),
        ({"train_dataset": ROWS}, "`train_dataset` is not an option of the trainer"),
    ]
    args = RLOOConfig(str(tmp_path), use_cpu=True, bf16=False)
    assert_rejected(grpo_trainer, {"model": MISSING_MODEL, "args": args}, invalid_cases)
