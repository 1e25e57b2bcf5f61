"""A saved reward of any kind loads with the same scores."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from reward import ChecklistReward, FusionReward, MixedReward, TeamCriteriaReward, load_reward
from reward.checklist.judges import EntailmentJudge, LabelJudge, Verdict
from reward.errors import InputError
from reward.evaluation.checklist_methods import compute_length_rewards
from reward.fusion.expert import SharedExpert
from reward.models.transformers_model import TransformersModel
from reward.saving.loading import load_checklist_reward
from reward.saving.references import import_reward

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text("utf-8"))
ROWS = EXPECTED["rows"]
OPTIONS = {"dtype": "float32", "history": "votes.jsonl", "quality_floor": False}
TEAM_CRITERIA = [{"criterion": "The response is rude.", "avoid": True}]
NEW_FEEDBACK = [
    {"user_id": "new-user", "prompt": "Tea?", "chosen": "1. Boil. 2. Pour.", "rejected": "Which tea?"},
    {"user_id": "new-user", "prompt": "Rice?", "response": "Boil it.", "rating": 0},
]


class ConstantJudge:
    fingerprint = "constant"

    def judge(self, inputs):
        return [Verdict((0.25,) * len(item.criteria)) for item in inputs]

    def release(self):
        pass


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Changes to a copy of the fixtures, so that every model and file has a relative path."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "workspace"))


@pytest.fixture
def reload(tmp_path, monkeypatch):
    """A function that saves a reward, moves the directory, and loads it in another working directory."""

    def save_and_load(reward, **kwargs):
        reward.save_pretrained("saved")
        Path("votes.jsonl").unlink()
        Path("catalog.yaml").unlink()
        Path("saved").rename(tmp_path / "moved")
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            return load_reward(tmp_path / "moved", **kwargs)

    return save_and_load


def create_checklist(**kwargs):
    return ChecklistReward("models/judge", "catalog.yaml", **(OPTIONS | kwargs))


def test_a_checklist_reward_keeps_its_options_feedback_and_overrides(reload):
    overrides = {"likes-lists": {"pin": ["The response is short."]}}
    reward = create_checklist(
        team_criteria=TEAM_CRITERIA, overrides=overrides, weights=(3, 2, 1), max_criteria=2, name="custom"
    )

    loaded = reload(reward)

    assert loaded.explain(**ROWS) == reward.explain(**ROWS)
    assert loaded.__name__ == "custom"
    assert loaded.history.key == reward.history.key


def test_added_feedback_is_saved_and_stays_out_of_the_population(reload):
    reward = create_checklist()
    reward.add_votes(NEW_FEEDBACK)

    loaded = reload(reward)

    assert loaded.history.feedback_by_user["new-user"] == reward.history.feedback_by_user["new-user"]
    assert loaded.history.get_population_history().key == reward.history.get_population_history().key


def test_a_replaced_history_keeps_the_population(reload):
    reward = create_checklist(population_size=3)

    loaded = reload(reward, history=())

    assert loaded.history.feedback == []
    assert loaded.history.get_population_history().key == reward.history.get_population_history().key


def test_a_fusion_gives_the_same_shares(reload):
    reward = FusionReward.from_pretrained("fusion", **OPTIONS)
    expected = reward.explain(**ROWS)

    assert reload(reward).explain(**ROWS) == expected


def test_a_mix_under_team_criteria_keeps_its_scales_and_shared_components(reload):
    checklist = create_checklist(team_criteria=TEAM_CRITERIA)
    components = [checklist, FusionReward.from_pretrained("fusion", **OPTIONS), compute_length_rewards]
    reward = TeamCriteriaReward(MixedReward(components, [0.5, 0.3, 0.2], [1, 2, 100]), checklist)
    expected = reward.explain(**ROWS)

    loaded = reload(reward)

    assert loaded.explain(**ROWS) == expected
    assert loaded.checklist is loaded.reward.rewards[0]


def test_a_fusion_shares_the_judges_model_again(reload):
    checklist = ChecklistReward("models/policy", "catalog.yaml", **OPTIONS)
    trained = FusionReward.from_pretrained("fusion", **OPTIONS).fusion
    trained.metadata.experts = trained.metadata.experts[1:]
    fusion = type(trained)._from_metadata(trained.metadata)
    reward = FusionReward(fusion, [SharedExpert(checklist.judge.model)], None, checklist, quality_floor=False)

    loaded = reload(reward)

    assert loaded.experts[0].model is loaded.checklist.judge.model.model


@pytest.mark.parametrize(
    "create_judge",
    [lambda: EntailmentJudge("models/judge", "float16"), lambda: TransformersModel("models/policy")],
    ids=["judge", "model"],
)
def test_a_built_in_judge_object_is_saved_by_name(reload, create_judge):
    reward = ChecklistReward(create_judge(), "catalog.yaml", quality_floor=False)

    assert reload(reward).fingerprint == reward.fingerprint


@pytest.mark.parametrize(
    "create_judge",
    [ConstantJudge, lambda: LabelJudge(TransformersModel("models/policy"), min_label_mass=0)],
    ids=["custom class", "custom argument"],
)
def test_a_judge_that_no_name_loads_must_be_passed_again(create_judge, caplog):
    judge = create_judge()
    ChecklistReward(judge, "catalog.yaml", quality_floor=False).save_pretrained("saved")

    assert "objects={'judge': ...}" in caplog.text
    with pytest.raises(InputError, match=r"objects=\{'judge': ...\}"):
        load_reward("saved")
    assert load_reward("saved", objects={"judge": judge}).judge is judge


def test_loading_runs_no_code_without_consent(monkeypatch):
    source = "open('imported', 'w').close()\ndef score(prompts, **_):\n    return [0.5] * len(prompts)\n"
    Path("custom_reward.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    MixedReward([import_reward("custom_reward:score")]).save_pretrained("saved")
    Path("imported").unlink()
    del sys.modules["custom_reward"]
    monkeypatch.setattr("reward.saving.references._imported_rewards", {})

    with pytest.raises(InputError, match="trust_remote_code=True"):
        load_reward("saved")
    assert not Path("imported").exists()
    assert load_reward("saved", trust_remote_code=True)(["a"], ["b"]) == [0.5]


def test_a_subclass_is_not_saved_as_its_base_class():
    class DoubledReward(MixedReward):
        pass

    with pytest.raises(InputError, match="A DoubledReward cannot be saved"):
        DoubledReward([compute_length_rewards]).save_pretrained("saved")


@pytest.mark.parametrize(("history", "has_personal_data"), [("votes.jsonl", True), (None, False)])
def test_personal_data_is_declared(history, has_personal_data, caplog):
    create_checklist().save_pretrained("saved")  # What it leaves must be replaced.
    caplog.clear()

    create_checklist(history=history).save_pretrained("saved")

    assert json.loads(Path("saved/reward.json").read_text())["has_personal_data"] is has_personal_data
    assert Path("saved/PERSONAL_DATA.md").exists() is has_personal_data
    assert Path("saved/personal").exists() is has_personal_data
    assert ("contains personal data" in caplog.text) is has_personal_data


def test_a_reward_is_not_saved_into_the_directory_that_is_uploaded():
    with pytest.raises(InputError, match="is inside the run"):
        create_checklist().save_pretrained("run/model")


@pytest.mark.parametrize(
    ("directory", "message"),
    [
        ("models/policy", "would add files to the model"),
        ("models/policy/reward", "would add files to the model"),
        ("models", "is not a saved reward"),
        ("votes.jsonl", "is a file"),
        ("votes.jsonl/reward", "is a file"),
    ],
)
def test_a_destination_with_other_content_is_refused(directory, message):
    paths = set(Path().rglob("*"))

    with pytest.raises(InputError, match=message):
        create_checklist().save_pretrained(directory)

    assert set(Path().rglob("*")) == paths


def test_a_fusion_is_saved_into_the_directory_that_it_was_loaded_from():
    directory = shutil.copytree(next(Path().rglob("fusion.json")).parent, "copied-fusion")

    load_reward(directory).save_pretrained(directory)

    assert Path(directory, "reward.json").exists()


def test_unrelated_files_are_not_replaced():
    Path("saved/personal").mkdir(parents=True)

    with pytest.raises(InputError, match="contains `personal`"):
        create_checklist().save_pretrained("saved")


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("reward.json", '"format": 1', '"format": 2', "has format 2; this release reads 1"),
        ("reward.json", '"reward": 0', '"reward": 1', "index 1 must be less than 1"),
        ("reward.json", '"personal/feedback.jsonl",', '"../votes.jsonl",', "reward.json is damaged"),
        ("reward.json", '"personal/feedback.jsonl": 8', '"personal/feedback.jsonl": 9', "8 of its 9 rows"),
        ("personal/feedback.jsonl", "{", "", "line 1 is not valid JSON"),
    ],
)
def test_a_damaged_or_newer_file_is_named(file_name, old, new, message):
    create_checklist().save_pretrained("saved")
    path = Path("saved", file_name)
    path.write_text(path.read_text().replace(old, new, 1))

    with pytest.raises(InputError, match=message):
        load_reward("saved")


@pytest.mark.parametrize("path", ["models", "generator", Path("missing")])
def test_another_directory_is_not_a_reward(path):
    with pytest.raises(InputError, match="is not a reward"):
        load_reward(path)


@pytest.mark.parametrize("has_data_file", [True, False])
def test_a_released_run_gives_the_rewards_that_it_stored(has_data_file, tmp_path, monkeypatch):
    rows = [json.loads(line) for line in Path("run/held_out.jsonl").read_text().splitlines()]
    if not has_data_file:
        Path("votes.jsonl").unlink()
    monkeypatch.chdir(tmp_path)

    reward = load_reward("workspace/run")

    for row in rows:
        [answer] = next(iter(row["answers"]["trained"].values()))
        [value] = reward([row["prompt"]], [answer["response"]], user_id=[row["user_id"]])
        assert value == pytest.approx(answer["rewards"]["checklist"], abs=1e-4)


def test_a_released_run_without_its_feedback_falls_back_to_its_profiles(caplog):
    Path("votes.jsonl").unlink()
    Path("run/population.jsonl").write_text("")

    history = load_checklist_reward("run").history

    assert history.feedback_by_user["likes-lists"][0].text == "Dislikes: follow-up questions."
    assert "the rewards differ from the run's" in caplog.text


def test_a_released_fusion_run_takes_a_history():
    reward = load_reward("fusion", "votes.jsonl")

    assert set(reward.history.by_user) == {"likes-lists", "likes-questions"}
