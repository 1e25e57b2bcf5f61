from dataclasses import replace

import numpy as np
import pytest

from alignment.config.arguments import AutoArguments
from alignment.config.presets import load_command_defaults
from alignment.run.resources import RunResources
from alignment.scoring import auto
from reward import ChecklistReward, FusionReward
from reward.chat import parse_chat
from reward.data import Preference, Rating
from reward.evaluation.checklist_methods import ChecklistBaselines
from reward.fusion import personal
from reward.fusion.rating_pairs import build_pairs
from reward.saving import loading
from reward.storage.atomic_io import read_json
from reward.storage.cache import ResultCache

ARGS = AutoArguments(auto_max_pairs=60)


@pytest.fixture(autouse=True)
def shrink_fusion(monkeypatch):
    monkeypatch.setattr(auto, "MIN_FUSION_PAIRS", 48)
    monkeypatch.setattr(auto, "SEARCH_SPACE", replace(auto.SEARCH_SPACE, seeds=[0]))
    monkeypatch.setattr(personal, "MAX_EVALUATIONS", 2)


@pytest.fixture
def load_reward(tiny_judge, small_catalog, tmp_path):
    """A function that runs `--reward auto` as a new process would, on one cache directory."""

    def load(feedback):
        resources = RunResources(ResultCache(tmp_path))
        checklist_reward = ChecklistReward(
            tiny_judge, small_catalog, feedback, cache=resources.cache, cache_scores=True, quality_floor=False
        )
        return auto.load_auto_reward(ARGS, checklist_reward, resources), resources

    return load


def create_thumbs(count):
    """A response is liked if its prompt asks about tea, which the response does not show."""
    ratings = []
    for index in range(count):
        topic = ("coffee", "tea")[index % 2]
        prompt = parse_chat(f"{index}: " + f"{topic} " * 30)
        ratings.append(Rating(f"user-{index // 2 % 2}", prompt, "Yes.", index % 2))
    return ratings


def test_a_fusion_on_the_judge_is_selected_where_it_is_better_and_a_rerun_fits_nothing(
    load_reward, tiny_model, tmp_path, monkeypatch, capsys
):
    ratings = create_thumbs(128)

    reward, resources = load_reward(ratings)
    monkeypatch.delattr(auto, "FusionExperiment")
    monkeypatch.delattr(auto, "ChecklistBaselines")
    resumed_reward, _ = load_reward(ratings)

    assert isinstance(reward, FusionReward)
    assert reward.experts[0].model is tiny_model.model
    assert resumed_reward.fingerprint == reward.fingerprint
    assert resources.results["auto"]["accuracy"]["auto"]["value"] > 0.9
    assert resources.counters.get_total(auto.AutoCounter.PAIRS_OVER_LIMIT) == 4
    assert "Verdict: useful but not personal." in capsys.readouterr().out
    liked, disliked = reward(["tea " * 30, "coffee " * 30], ["Yes."] * 2, user_id=["user-0"] * 2)
    assert liked > disliked
    reward.save_pretrained(tmp_path / "saved")
    saved_reward = loading.load_reward(tmp_path / "saved", objects={"judge": reward.checklist.judge})
    assert saved_reward.fingerprint == reward.fingerprint
    assert saved_reward.experts[0].model is tiny_model.model
    for path in tmp_path.glob("auto*/**/*.*"):
        assert b"user-0" not in path.read_bytes()


@pytest.mark.parametrize(
    "feedback",
    [
        None,
        [Preference("a", parse_chat("Tea?"), "Yes.", "No.")],
        [Rating("a", parse_chat("Tea?"), "Yes.", 1)],
    ],
)
def test_with_little_feedback_the_checklist_is_used_and_nothing_is_claimed(load_reward, feedback):
    reward, resources = load_reward(feedback)

    assert isinstance(reward, ChecklistReward)
    assert resources.results["auto"]["verdict"] == "not shown to be useful"
    assert "not shown to be useful" in resources.tables[0].note


def test_a_rating_is_judged_on_a_checklist_written_without_it(tiny_judge, small_catalog):
    ratings = create_thumbs(8)
    baselines = ChecklistBaselines(ChecklistReward(tiny_judge, small_catalog, ratings), build_pairs(ratings))

    assert np.sort(baselines.side_indices, axis=None).tolist() == list(range(8))
    for pair, user_context in zip(baselines.pairs, baselines.user_contexts, strict=True):
        seen_ratings = [*user_context.votes.ratings, *user_context.population.ratings]
        assert seen_ratings
        assert pair.prompt not in [rating.prompt for rating in seen_ratings]


@pytest.mark.parametrize(
    ("command", "preset", "expected"),
    [
        ("dpo", "cpu", None),
        ("grpo", "gpu", None),
        ("dpo", "paper", ["checklist"]),
        ("serve", "cpu", ["checklist"]),
    ],
)
def test_only_the_paper_preset_and_the_scoring_commands_replace_the_default(command, preset, expected):
    assert load_command_defaults(command, preset).get("reward") == expected


def test_dpo_states_the_verdict_before_it_samples_and_in_its_reports(completed_dpo_run):
    run_directory, console_output = completed_dpo_run

    summary = read_json(run_directory / "results.json")["auto"]

    verdict = f"Verdict: {summary['verdict']}."
    assert summary["accuracy"].keys() == {"auto", "length", "population", "checklist"}
    assert verdict in (run_directory / "report.html").read_text()
    assert console_output.index(verdict) < console_output.index("responses sampled")
