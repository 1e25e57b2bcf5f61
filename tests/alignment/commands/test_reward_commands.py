"""`train-generator`, `eval-reward` and `checklists`, which share one trained generator."""

import json
import re
import shutil
from pathlib import Path

import pytest

from alignment.cli import main
from alignment.training.generator_sft import PretokenizedSFTTrainer, tokenize_examples
from reward import ChecklistReward
from reward.checklist.checklist import Checklist, Criterion
from reward.checklist.generator.examples import GeneratorExample, TeacherInput
from reward.checklist.judges import EntailmentJudge
from reward.checklist.writers import PromptedWriter, UserContext
from reward.checklist.writers.structured_output import parse_generated_criteria
from reward.checklist.writers.trained import build_generator_config, create_structured_generator
from reward.counters import Counters
from reward.data import load_preferences
from reward.errors import InputError
from reward.models.protocol import Generation
from reward.models.transformers_model import TransformersModel
from reward.storage.atomic_io import read_json, read_jsonl

TRAIN_GENERATOR_RECIPE = Path(__file__).parents[3] / "recipes/train_generator.py"
IGNORE_INDEX = -100
BREVITY_REWARD_SOURCE = """
def score_brevity(completions, **_):
    return [-len(completion[0]["content"]) for completion in completions]
"""


@pytest.fixture(scope="module")
def common_flags(small_judge, sample_cache):
    return ["--preset=cpu", f"--judge={small_judge}", f"--cache={sample_cache}", "--max_criteria=2"]


@pytest.fixture(scope="module")
def training_flags(common_flags, create_tiny_model, small_catalog):
    return [
        *common_flags,
        "--quality_floor=false",
        f"--teacher={small_catalog}",
        f"--model_name_or_path={create_tiny_model()}",
        "--negative_tokens=6",
        "--max_steps=2",
        "--test_users=1",
    ]


@pytest.fixture(scope="module")
def generator_run(training_flags, launch_module, tmp_path_factory):
    """The output directory of a finished `train-generator` run."""
    output_directory = tmp_path_factory.mktemp("generator")
    launch_module(TRAIN_GENERATOR_RECIPE, *training_flags, f"--output_dir={output_directory}")
    return output_directory


def copy_generator(generator_run, directory, **config_changes):
    """Copy the generator into `directory`, with changes to its `generator.json`."""
    model_directory = shutil.copytree(generator_run / "model", directory / "model")
    config_path = model_directory / "generator.json"
    config_path.write_text(json.dumps(read_json(config_path) | config_changes))
    return model_directory


def test_every_pair_becomes_an_example_or_is_counted_as_dropped(generator_run):
    counts = read_json(generator_run / "results.json")["counts"]
    examples = read_jsonl(generator_run / "examples.jsonl")
    dropped_count = sum(count for label, count in counts.items() if label.startswith("pairs dropped"))

    assert counts["pairs"] == 24
    assert counts["test users' pairs, left out"] == 12
    assert counts["clusters"] == 2
    assert len(examples) + dropped_count == 24
    assert len(examples) >= 20


def test_each_example_has_a_teacher_row_a_negative_and_saliencies(generator_run):
    examples = read_jsonl(generator_run / "examples.jsonl")
    assert len(read_jsonl(generator_run / "teacher.jsonl")) == len(examples)
    for example in examples:
        assert len(example["negatives"]) == 1
        assert len(example["saliency"]) == len(example["checklist"])


def test_the_saved_generator_contains_no_user_id_or_prompt(generator_run):
    for path in (generator_run / "model").iterdir():
        assert not re.search(rb"likes-|boil an egg", path.read_bytes())


def test_a_barely_trained_generator_writes_valid_checklists(generator_run, small_judge, votes):
    reward = ChecklistReward(small_judge, generator_run, votes[:2])
    rows = [{"prompt": "Tea?", "user_id": "likes-lists"}, {"prompt": "Rice?", "profile": "Likes poems."}]
    for checklist in reward.prepare(rows):
        distinct_keys = {criterion.key for criterion in checklist.criteria}
        assert 1 <= len(checklist.criteria) <= 2
        assert len(distinct_keys) == len(checklist.criteria)
    assert 0 <= reward(["Tea?"], ["Boil water."], user_id=["likes-lists"])[0] <= 1


def test_a_generator_uses_the_prompt_template_in_its_config(
    generator_run, small_judge, tmp_path, monkeypatch
):
    model_directory = copy_generator(generator_run, tmp_path, prompt="{{ profile }} asks {{ query }}")
    original_generate = TransformersModel.generate
    recorded_requests = []

    def record_requests(model, requests, sampling_params):
        recorded_requests.extend(requests)
        return original_generate(model, requests, sampling_params)

    monkeypatch.setattr(TransformersModel, "generate", record_requests)
    reward = ChecklistReward(small_judge, model_directory, open_criteria=False)
    reward.prepare([{"prompt": "Tea?", "profile": "Someone"}])
    assert recorded_requests[0].chat[0]["content"] == "Someone asks Tea?"


def test_a_generator_with_an_unknown_format_is_rejected(generator_run, small_judge, tmp_path):
    model_directory = copy_generator(generator_run, tmp_path, format=2)
    with pytest.raises(InputError, match="format 2"):
        ChecklistReward(small_judge, model_directory)


def test_the_unmasked_labels_parse_back_to_the_checklist(tiny_model, votes):
    generator = create_structured_generator(tiny_model, build_generator_config(PromptedWriter(tiny_model), 2))
    criterion = Criterion(criterion='It says "é".', evidence="Why.", label="Optional")
    checklist = Checklist((criterion,), "Profile.")
    example = GeneratorExample(TeacherInput(load_preferences(votes)[0], UserContext()), checklist, 1)

    [row] = tokenize_examples([example], generator, tiny_model.template, None, Counters())

    target_ids = [token_id for token_id in row["labels"] if token_id != IGNORE_INDEX]
    target = tiny_model.template.tokenizer.decode(target_ids[:-1])  # without the end-of-sequence token
    assert parse_generated_criteria(Generation(target, True), generator.fields) == checklist.criteria


def test_rerunning_a_finished_run_calls_no_model(generator_run, training_flags, monkeypatch):
    expected_results = read_json(generator_run / "results.json")
    monkeypatch.setattr(TransformersModel, "generate", None)
    monkeypatch.setattr(EntailmentJudge, "judge", None)
    monkeypatch.setattr(PretokenizedSFTTrainer, "train", None)

    main(["train-generator", *training_flags, f"--output_dir={generator_run}"])

    assert read_json(generator_run / "results.json") == expected_results


def test_full_fine_tuning_with_a_language_model_teacher_and_no_negatives(
    training_flags, create_tiny_model, votes, write_jsonl_file, small_judge, tmp_path
):
    output_directory = tmp_path / "run"
    flags = [
        f"--teacher={create_tiny_model()}",
        "--use_peft=false",
        "--negative_users=0",
        "--test_users=0",
        "--max_criteria=1",
        f"--data={write_jsonl_file(votes[:3])}",
        f"--output_dir={output_directory}",
    ]

    main(["train-generator", *training_flags, *flags])

    for example in read_jsonl(output_directory / "examples.jsonl"):
        assert not example["negatives"]
    [checklist] = ChecklistReward(small_judge, output_directory, votes[:1]).prepare([{"prompt": "Tea?"}])
    assert checklist.profile
    assert len(checklist.criteria) == 1


@pytest.mark.parametrize(("flag", "subdirectory"), [("--writer", ""), ("--compare_writers", "model")])
def test_eval_reward_rejects_a_generator_trained_on_a_test_user(
    flag, subdirectory, generator_run, common_flags, tmp_path
):
    flags = [f"{flag}={generator_run / subdirectory}", "--test_users=2", f"--output_dir={tmp_path}"]
    with pytest.raises(SystemExit, match=f"{flag} .* trained on 1 of the test users"):
        main(["eval-reward", *common_flags, *flags])


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--methods=score_pcheck"], "--methods: no such choice as score_pcheck"),
        (["--ablations=pcheck"], "--ablations: no such choice as pcheck"),
        (["--folds=2", "--train_data=votes.jsonl"], "--folds or --train_data, not both"),
    ],
)
def test_eval_reward_rejects_invalid_flags(flags, expected_message, common_flags, tmp_path):
    with pytest.raises(SystemExit, match=expected_message):
        main(["eval-reward", *common_flags, *flags, f"--output_dir={tmp_path}"])


def test_eval_reward_ranks_personal_checklists_above_impersonal_ones(
    common_flags, small_catalog, tmp_path, capsys
):
    (tmp_path / "custom.py").write_text(BREVITY_REWARD_SOURCE)
    brevity_reward = f"{tmp_path}/custom.py:score_brevity"
    flags = [
        f"--writer={small_catalog}",
        "--test_users=2",
        "--gaming_responses=2",
        f"--rewards={brevity_reward}",
        f"--output_dir={tmp_path / 'run'}",
    ]
    ablations = ["static_checklist", "equal_weights", "shuffled_labels", "query_variation"]

    main(["eval-reward", *common_flags, *flags, "--ablations", *ablations])

    results = read_json(tmp_path / "run/results.json")
    accuracies = {name: summary["accuracy"] for name, summary in results["methods"].items()}
    assert accuracies["pcheck"] > 0.85
    assert accuracies["population"] < 0.6
    assert accuracies["wrong_user"] < 0.6
    assert accuracies[brevity_reward] == pytest.approx(1 - accuracies["length"])
    gain = results["differences"]["pcheck"]["population"]
    assert gain["value"] == pytest.approx(accuracies["pcheck"] - accuracies["population"])
    assert gain["low"] > 0
    assert results["query_variation"]["other_user"]["share_changed"] == 1
    for effect in results["gaming"].values():
        assert effect["share_that_gain"]["value"] == 0
    assert "Personalization, pcheck less population" in capsys.readouterr().out


def test_eval_reward_compares_writers_judges_and_label_weights(
    generator_run, common_flags, small_catalog, smollm, votes, write_jsonl_file, tmp_path
):
    two_votes_per_user = votes[:2] + votes[12:14] + votes[24:26]
    flags = [
        f"--writer={small_catalog}",
        f"--data={write_jsonl_file(two_votes_per_user)}",
        "--test_users=1",
        f"--compare_writers={generator_run}",
        f"--compare_judges={smollm.name}",
        "--methods=pcheck",
        "--quality_floor=false",
        "--gaming_responses=0",
        f"--output_dir={tmp_path / 'run'}",
    ]

    main(["eval-reward", *common_flags, *flags, "--ablations", "one_call", "weight_grid"])

    results = read_json(tmp_path / "run/results.json")
    failure_rates = {name: summary["failure_rate"] for name, summary in results["methods"].items()}
    assert failure_rates == {
        "pcheck": 0,
        f"writer {generator_run}": 0,
        f"judge {smollm.name}": 0,
        f"one call of {smollm.name}": 0,
        "weight_grid": 0,
    }
    best_point = max(results["weight_grid"]["grid"], key=lambda point: point["validation"])
    assert results["weight_grid"]["chosen"] == best_point["weights"]


def test_checklists_prints_and_saves_only_the_requested_user(common_flags, small_catalog, tmp_path, capsys):
    flags = [f"--writer={small_catalog}", "--user=likes-lists", f"--output_dir={tmp_path}"]

    main(["checklists", *common_flags, *flags])

    assert "Essential  The response lists several numbered points." in capsys.readouterr().out
    assert {row["user_id"] for row in read_jsonl(tmp_path / "checklists.jsonl")} == {"likes-lists"}
