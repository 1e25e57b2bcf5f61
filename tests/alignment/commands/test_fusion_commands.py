import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from alignment.cli import main
from reward import ChecklistReward, FusionReward, MixedReward
from reward.chat import parse_chat
from reward.checklist.prompts import with_profile
from reward.errors import InputError
from reward.evaluation.fusion_methods import FUSION_ABLATIONS, FusionMethods
from reward.fusion.expert import Expert
from reward.storage.atomic_io import read_json, read_jsonl

RECIPE_PATH = Path(__file__).parents[3] / "recipes/train_fusion.py"
PROMPTS = ["Tea?", "Tea?"]
COMPLETIONS = ["1. Boil.\n2. Steep.", "Which tea do you have?"]


@pytest.fixture(scope="module")
def expert_paths(create_tiny_expert, tmp_path_factory):
    llama_directory = shutil.copytree(create_tiny_expert(), tmp_path_factory.mktemp("experts") / "llama")
    return [str(llama_directory), create_tiny_expert("bert")]


@pytest.fixture(scope="module")
def checklist_flags(small_judge, small_catalog, sample_cache):
    return [
        "--preset=cpu",
        f"--judge={small_judge}",
        "--quality_floor=false",
        f"--cache={sample_cache}",
        f"--writer={small_catalog}",
    ]


@pytest.fixture(scope="module")
def fusion_flags(checklist_flags, expert_paths):
    search_flags = ["--seeds", "1", "2", "--readouts=0.75/both", "--dropouts=0.2", "--choose_pool=false"]
    return [*checklist_flags, "--experts", *expert_paths, *search_flags]


@pytest.fixture(scope="module")
def fusion_directory(fusion_flags, launch_module, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fusion")
    launch_module(
        RECIPE_PATH, *fusion_flags, "--test_users=0", "--personal=checklist", f"--output_dir={directory}"
    )
    return directory


@pytest.fixture
def fusion_reward(fusion_directory, sample_cache, votes):
    return FusionReward.from_pretrained(
        fusion_directory, votes, dtype="float32", cache=str(sample_cache), quality_floor=False
    )


@pytest.fixture
def rewards_by_step(monkeypatch):
    """Record the result of `FusionMethods.evaluate` for each method and ablation."""
    results = {}
    evaluate = FusionMethods.evaluate

    def record_result(methods, name):
        results[name] = evaluate(methods, name)
        return results[name]

    monkeypatch.setattr(FusionMethods, "evaluate", record_result)
    return results


def score_for_user(reward, user_id):
    return reward(PROMPTS, COMPLETIONS, user_id=[user_id, user_id])


def test_the_saved_fusion_is_two_files_without_personal_data(fusion_directory):
    model_files = sorted((fusion_directory / "model").iterdir())

    assert [path.name for path in model_files] == ["fusion.json", "fusion.safetensors"]
    for path in (*model_files, fusion_directory / "report.html", fusion_directory / "results.json"):
        assert not re.search(rb"likes-|boil an egg", path.read_bytes())
    assert "shares" in (fusion_directory / "report.html").read_text()


def test_shares_sum_to_the_reward_minus_the_baseline(fusion_reward, expert_paths):
    rows = {"prompts": PROMPTS, "completions": COMPLETIONS, "user_id": ["likes-lists", None]}

    personal, general = fusion_reward.explain(**rows)

    for explanation in (personal, general):
        assert list(explanation["shares"]) == [*expert_paths, "user"]
        assert explanation["baseline"] == pytest.approx(0.5)
        assert sum(explanation["shares"].values()) == pytest.approx(explanation["reward"] - 0.5)
    assert abs(personal["shares"]["user"]) > 1e-3
    assert general["shares"]["user"] == pytest.approx(0, abs=1e-12)
    assert fusion_reward(**rows) == [personal["reward"], general["reward"]]
    assert json.loads(json.dumps(personal)) == personal


def test_rewards_follow_the_user_history_and_are_general_without_one(fusion_directory, fusion_reward, votes):
    general_rewards = FusionReward.from_pretrained(fusion_directory, dtype="float32", quality_floor=False)(
        PROMPTS, COMPLETIONS
    )
    assert score_for_user(fusion_reward, "new") == pytest.approx(general_rewards)

    list_rewards = score_for_user(fusion_reward, "likes-lists")
    question_rewards = score_for_user(fusion_reward, "likes-questions")
    assert list_rewards[0] - list_rewards[1] > question_rewards[0] - question_rewards[1]

    list_votes = votes[:12]
    assert fusion_reward(PROMPTS, COMPLETIONS, history=[list_votes] * 2) == pytest.approx(list_rewards)

    fusion_reward.add_votes([{**vote, "user_id": "new"} for vote in list_votes])
    assert score_for_user(fusion_reward, "new") == pytest.approx(list_rewards)


def test_a_pickled_reward_handles_profiles_reasoning_and_empty_or_long_completions(fusion_reward):
    [expected_reward] = fusion_reward(PROMPTS[:1], COMPLETIONS[:1])
    prompts = [with_profile(parse_chat("Tea?"), "Likes tea."), "Rice?", "Rice?"]
    completions = [f"<think>Hm.</think>{COMPLETIONS[0]}", " ", "word " * 3000]
    unpickled_reward = pickle.loads(pickle.dumps(fusion_reward))

    rewards = unpickled_reward(prompts, completions)

    assert rewards[:2] == pytest.approx([expected_reward, 0], abs=1e-5)
    assert unpickled_reward.counts["cut: response"] == 1


def test_an_expert_overflow_gives_no_reward(fusion_reward, monkeypatch):
    extract_features = Expert.extract_features

    def extract_infinite_scores(*args):
        output = extract_features(*args)
        output.scores.fill(np.inf)
        return output

    monkeypatch.setattr(Expert, "extract_features", extract_infinite_scores)

    assert fusion_reward(PROMPTS[:1], COMPLETIONS[:1]) == [None]


def test_a_moved_expert_loads_but_another_revision_is_rejected(
    fusion_directory, expert_paths, create_tiny_expert, tmp_path
):
    new_directory = shutil.copytree(expert_paths[0], tmp_path / "moved", copy_function=shutil.copyfile)
    locations = {expert_paths[0]: str(new_directory)}

    reward = FusionReward.from_pretrained(fusion_directory, locations=locations, devices=["cpu", "meta"])
    assert [expert.checkpoint.device.type for expert in reward.experts] == ["cpu", "meta"]

    other_weights = Path(create_tiny_expert("qwen3"), "model.safetensors")
    shutil.copyfile(other_weights, new_directory / "model.safetensors")
    with pytest.raises(InputError, match="not the revision"):
        FusionReward.from_pretrained(fusion_directory, locations=locations)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [("fusion.safetensors", "half", "is damaged"), ("fusion.json", '{"format": 2}', "format 2")],
)
def test_a_damaged_file_or_a_later_format_is_reported(
    fusion_directory, tmp_path, file_name, content, expected_message
):
    model_directory = shutil.copytree(fusion_directory / "model", tmp_path / "model")
    (model_directory / file_name).write_text(content)

    with pytest.raises(InputError, match=expected_message):
        FusionReward.from_pretrained(model_directory)


@pytest.mark.parametrize(
    ("trainer_class", "config_class"), [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)]
)
def test_trl_trainers_take_a_step_on_a_mixed_reward_that_abstains(
    trainer_class, config_class, fusion_reward, create_tiny_model, tiny_judge, tmp_path
):
    def abstain_on_first_row(completion_ids, **_):
        return [None, *map(len, completion_ids[1:])]

    reward = MixedReward(
        [ChecklistReward(tiny_judge, quality_floor=False), fusion_reward, abstain_on_first_row],
        weights=[0.6, 0.3, 0.1],
    )
    rows = Dataset.from_list([{"prompt": parse_chat("Tea?"), "user_id": None, "checklist": ["It is kind."]}])
    args = config_class(
        str(tmp_path),
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=6,
        max_steps=1,
        learning_rate=1e-2,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
    )
    trainer = trainer_class(create_tiny_model(), reward_funcs=reward, args=args, train_dataset=rows)
    initial_weight = trainer.model.lm_head.weight.detach().clone()

    trainer.train()

    metrics = trainer.state.log_history[0]
    assert metrics["rewards/mixed/failure_rate"] == 0.25
    assert 0 < metrics["rewards/mixed/fusion"] < 1
    assert trainer._logs["advantages"][0] == 0
    assert not trainer.model.lm_head.weight.equal(initial_weight)


def test_score_accepts_the_fusion_alone_or_mixed(
    fusion_directory, checklist_flags, write_jsonl_file, tmp_path, fusion_reward
):
    responses_path = write_jsonl_file(
        [{"user_id": "likes-lists", "prompt": "Tea?", "response": text} for text in COMPLETIONS]
    )
    flags = ["score", *checklist_flags, f"--responses={responses_path}", f"--output_dir={tmp_path / 'run'}"]

    main([*flags, "--reward", str(fusion_directory)])
    rewards = [row["reward"] for row in read_jsonl(tmp_path / "run/scores.jsonl")]
    assert rewards == pytest.approx(score_for_user(fusion_reward, "likes-lists"), abs=0.03)

    main([*flags, "--reward", "checklist", str(fusion_directory), "--mix_weights", "0.7", "0.3"])
    mixed_rows = read_jsonl(tmp_path / "run/scores.jsonl")
    assert [row["parts"]["fusion"]["reward"] for row in mixed_rows] == rewards


def test_every_baseline_is_compared_with_cspf_and_every_ablation_changes_the_rewards(
    fusion_flags, expert_paths, tmp_path, kernel_requests, rewards_by_step
):
    methods = ["length", "rubric_judge", "fusion", "personal_cspf", "lora_expert"]
    readouts = ["0.75/both", "0.5/last"]
    flags = [*fusion_flags, "--seeds=1", "--test_users=1", f"--output_dir={tmp_path}"]

    main(
        [
            "eval-reward",
            *flags,
            "--readouts",
            *readouts,
            "--methods",
            *methods,
            "--ablations",
            *FUSION_ABLATIONS,
        ]
    )

    results = read_json(tmp_path / "results.json")
    expected_labels = {"length", "rubric_judge", "mean_score", "score_mix", "linear_probe"}
    expected_labels |= {"personal_cspf", "lora_expert", "no_barlow", "no_contrastive", "no_calibration"}
    expected_labels |= {f"readout {readout}" for readout in readouts}
    for path in expert_paths:
        expected_labels |= {f"score of {path}", f"head on {path}", f"without {path}"}
    assert expected_labels <= results["differences"]["cspf"].keys()
    assert all(0 <= method["accuracy"] <= 1 for method in results["methods"].values())
    assert set(kernel_requests) == {False}

    # Accuracy on a few pairs is too coarse to detect a no-op, so compare the rewards. Training is
    # deterministic: only the selected readout and the full pool may reproduce those of CSPF.
    cspf_rewards = rewards_by_step["cspf"]["cspf"]
    unchanged_labels = {}
    for ablation in FUSION_ABLATIONS:
        unchanged_labels[ablation] = [
            label
            for label, rewards in rewards_by_step[ablation].items()
            if np.array_equal(rewards, cspf_rewards)
        ]
    assert len(unchanged_labels.pop("readouts")) == 1
    assert unchanged_labels == {
        "no_barlow": [],
        "no_contrastive": [],
        "no_calibration": [],
        "pool": ["all experts"],
    }


def test_folds_and_separate_training_data_test_every_pair(fusion_flags, votes, write_jsonl_file, tmp_path):
    flags = ["eval-reward", *fusion_flags, "--methods=cspf", f"--output_dir={tmp_path / 'run'}"]
    for split_flag in ("--folds=3", f"--train_data={write_jsonl_file(votes[::2])}"):
        main([*flags, split_flag])

        results = read_json(tmp_path / "run/results.json")
        assert results["test"]["pairs"] == 36
        assert len(results["methods"]["cspf"]["accuracy_by_seed"]) == 2


def test_a_fusion_trained_on_a_test_user_is_rejected(fusion_flags, fusion_directory, tmp_path):
    flags = ["eval-reward", *fusion_flags, "--methods=cspf", f"--output_dir={tmp_path / 'run'}"]

    with pytest.raises(SystemExit, match="trained on 1 of the test users"):
        main([*flags, "--rewards", str(fusion_directory)])


def test_a_fusion_trained_with_a_prompt_split_is_evaluated_by_following_the_remedy(fusion_flags, tmp_path):
    main(
        ["train-fusion", *fusion_flags, "--seeds=1", "--split=prompt", f"--output_dir={tmp_path / 'fusion'}"]
    )
    flags = ["eval-reward", *fusion_flags, "--methods=length", f"--output_dir={tmp_path / 'run'}"]
    flags.append(f"--rewards={tmp_path / 'fusion'}")

    with pytest.raises(SystemExit, match=r"pass --split prompt --test_users 0\.2,"):
        main(flags)
    with pytest.raises(SystemExit, match="trained on test prompts"):
        main([*flags, "--split=prompt", "--test_users=0.5"])
    main([*flags, "--split=prompt", "--test_users=0.2"])

    assert read_json(tmp_path / "run/results.json")["methods"][str(tmp_path / "fusion")]["failure_rate"] == 0


def test_with_folds_auto_and_the_diagnostics_cover_every_fold(tmp_path):
    flags = [
        "--preset=cpu",
        "--quality_floor=false",
        "--folds=3",
        "--gaming_responses=13",
        f"--output_dir={tmp_path}",
    ]

    main(["eval-reward", *flags, "--methods", "auto", "pcheck", "--ablations=query_variation"])

    results = read_json(tmp_path / "results.json")
    assert results["gaming"]["padded with filler"]["responses"] == 13  # A fold has 12 pairs, of one user.
    assert results["query_variation"]["other_user"]["compared"] > 0
    assert [selection["pairs"] for selection in results["auto_selections"]] == [24] * 3
    assert results["methods"]["auto"] == results["methods"]["pcheck"]
