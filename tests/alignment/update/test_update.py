"""Updates of real runs with tiny models, and the reward that such a run saves."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from alignment.cli import main
from alignment.commands import forget, update
from alignment.storage.directory_lock import DirectoryLock
from alignment.storage.run_files import read_table
from alignment.storage.run_links import list_linked_runs
from reward import load_reward
from reward.checklist.overrides import Override
from reward.data import Statement
from reward.errors import InputError
from reward.models.transformers_model import TransformersModel
from reward.storage.atomic_io import read_json, write_jsonl
from reward.storage.forgotten_users import ForgottenUsers

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1"
ANN, BOB, CAT = "user-ann-01", "user-bob-02", "user-cat-03"
FLAGS = (
    "--preset cpu --judge models/judge --judge_dtype float32 --writer catalog.yaml --reward checklist "
    "--quality_floor false --model_name_or_path models/policy --dtype float32 --bf16 false --max_steps 1 "
    "--lora_r 2 --eval_samples 1 --held_out 1"
)
DPO_FLAGS = f"{FLAGS} --max_new_tokens 3 --num_samples 2 --min_margin 0"


def create_votes(user_id, topics):
    """Every text has the user's marker, such as `zqann`."""
    marker = f"zq{user_id[5:8]}"
    votes = []
    for topic in topics:
        texts = [f"1. Pick {marker} {topic}.", f"Why {marker} {topic}?"]
        chosen, rejected = reversed(texts) if user_id == BOB else texts
        prompt = f"About {marker} topic {topic}."
        votes.append({"user_id": user_id, "prompt": prompt, "chosen": chosen, "rejected": rejected})
    return votes


WEEK_1 = create_votes(ANN, range(3)) + create_votes(BOB, range(3))
WEEK_2 = create_votes(ANN, range(2, 5)) + create_votes(CAT, range(2))  # It repeats one vote.


def run_update(previous_run, output_dir, *flags):
    return update.run([f"--previous_run={previous_run}", f"--output_dir={output_dir}", *flags])


def list_prompts(run, table):
    return {row["prompt"][-1]["content"] for row in read_table(Path(run), table)}


def read_profiles(run):
    return {row["user_id"]: row["profile"] for row in read_table(Path(run), "profiles.jsonl")}


def find_files(directory, *texts):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return [path for path in paths if any(text.encode() in path.read_bytes() for text in texts)]


@pytest.fixture(scope="module")
def finished_runs(tmp_path_factory):
    """A directory with `week1` and its update `week2`, and the prompts that the update sampled."""
    directory = tmp_path_factory.mktemp("runs")
    (directory / "models").symlink_to(FIXTURE_DIRECTORY / "models")
    shutil.copy(FIXTURE_DIRECTORY / "catalog.yaml", directory)
    write_jsonl(directory / "week1.jsonl", WEEK_1)
    write_jsonl(directory / "week2.jsonl", WEEK_2)
    sampled_prompts = set()
    generate = TransformersModel.generate

    def record_prompts(model, requests, *args):
        sampled_prompts.update(request.chat[-1]["content"] for request in requests)
        return generate(model, requests, *args)

    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        main(["dpo", "--data=week1.jsonl", "--output_dir=week1", *DPO_FLAGS.split()])
        patch.setattr(TransformersModel, "generate", record_prompts)
        with chdir(directory / "week1"):  # The run's relative paths must not depend on the working directory.
            run_update(".", "../week2", "--data=../week2.jsonl")
    return directory, sampled_prompts


@pytest.fixture(autouse=True)
def workspace(finished_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished_runs[0], tmp_path / "workspace", symlinks=True))
    monkeypatch.setattr(os, "fsync", lambda _: None)


def test_every_earlier_user_is_kept_and_an_absent_one_keeps_their_profile():
    assert read_profiles("week2").keys() == {ANN, BOB, CAT, None}
    assert read_profiles("week2")[BOB] == read_profiles("week1")[BOB]
    assert len(read_table(Path("week2"), "feedback.jsonl")) == len(WEEK_1) + len(WEEK_2) - 1


def test_no_prompt_that_was_trained_on_is_sampled_again(finished_runs):
    _, sampled_prompts = finished_runs

    assert sampled_prompts.isdisjoint(list_prompts("week1", "trained_on.jsonl"))
    assert len(sampled_prompts) == 5  # Four new prompts, and the one that both runs hold out.


def test_the_policies_are_compared_on_prompts_that_neither_trained_on():
    held_out = list_prompts("week2", "held_out.jsonl")

    assert held_out > list_prompts("week1", "held_out.jsonl")
    assert held_out.isdisjoint(list_prompts("week1", "pairs.jsonl") | list_prompts("week2", "pairs.jsonl"))
    assert list_prompts("week2", "trained_on.jsonl") > list_prompts("week1", "trained_on.jsonl")
    assert list(read_json(Path("week2/results.json"))["policies"]) == ["previous", "trained"]


def test_the_lineage_names_the_previous_weights():
    previous = {"run": "../week1", "training_key": read_json(Path("week1/model/training.json"))["key"]}

    lineage = read_json(Path("week2/results.json"))["lineage"]

    assert lineage["ancestors"] == [previous]
    assert lineage["baseline"] == previous
    assert lineage["started_from"] == "previous"


@pytest.mark.parametrize("forgotten_in", ["week1", "week2"])
def test_a_forgotten_user_returns_through_no_log_and_leaves_the_weights(forgotten_in):
    main(["forget", f"--user={BOB}", f"--output_dir={forgotten_in}"])
    write_jsonl(Path("week3.jsonl"), WEEK_1 + WEEK_2 + create_votes(BOB, [7]))

    results = run_update("week2", "week3", "--data=week3.jsonl")

    assert find_files("week3", BOB, "zqbob") == []
    assert read_profiles("week3").keys() == {ANN, CAT, None}
    assert results["lineage"]["started_from"] == "base"
    assert Path("week3/forgotten.json").read_bytes() == Path(forgotten_in, "forgotten.json").read_bytes()


@pytest.mark.parametrize(("user_id", "named_run"), [(BOB, "week1"), (BOB, "week2"), (CAT, "week1")])
def test_forget_covers_the_lineage_in_both_directions(user_id, named_run):
    main(["forget", f"--user={user_id}", f"--output_dir={named_run}"])

    for run in ("week1", "week2"):
        assert find_files(run, user_id, f"zq{user_id[5:8]}") == []
    assert len(ForgottenUsers.load(Path("week1"), Path("week2"))) == 1


@pytest.mark.parametrize(("copied_run", "other_run"), [("week1", "week2"), ("week2", "week1")])
def test_forget_on_a_copy_changes_no_original_and_names_the_command(copied_run, other_run, capsys):
    shutil.copytree(copied_run, "copy")

    main(["forget", f"--user={BOB}", "--output_dir=copy"])

    assert BOB in read_profiles("week1").keys() & read_profiles("week2").keys()
    assert f"--output_dir{Path(other_run).resolve()}" in "".join(capsys.readouterr().out.split())


def test_forget_fails_until_a_linked_run_that_is_in_use_is_covered():
    with (
        ThreadPoolExecutor(1) as executor,
        executor.submit(DirectoryLock, Path("week2"), "dpo").result(),
        pytest.raises(InputError, match=f"may remain in {Path('week2').resolve()}: .* in use"),
    ):
        forget.run([f"--user={BOB}", "--output_dir=week1"])

    forget.run([f"--user={BOB}", "--output_dir=week1"])

    assert find_files("week2", BOB) == []


def test_an_update_names_the_run_that_still_has_a_forgotten_user(capsys):
    shutil.rmtree("week1/linked-runs")
    main(["forget", f"--user={BOB}", "--output_dir=week1"])
    capsys.readouterr()

    run_update("week2", "week3")

    assert f"--output_dir{Path('week2').resolve()}`" in "".join(capsys.readouterr().out.split())


def test_a_readmitted_user_is_trained_on_and_the_earlier_weights_are_still_discarded():
    main(["forget", f"--user={BOB}", "--output_dir=week1"])
    main(["forget", f"--user={BOB}", "--output_dir=week2", "--readmit"])
    write_jsonl(Path("week3.jsonl"), create_votes(BOB, [7, 8]))

    results = run_update("week2", "week3", "--data=week3.jsonl")
    shutil.rmtree("week2")

    assert BOB in read_profiles("week3")
    assert results["lineage"]["started_from"] == "base"
    assert list_linked_runs(Path("week1")) == [Path("week3").resolve()]


@pytest.mark.parametrize("command", ["dpo", "grpo", "eval-policy", "update"])
def test_a_gate_that_cannot_pass_is_refused_before_the_run_starts(command):
    flags = ["--preset=cpu", "--held_out=1", "--data=week2.jsonl", "--min_win_rate=0.5", "--output_dir=new"]
    flags += {"update": ["--previous_run=week1"], "eval-policy": ["--policies=best-of-2"]}.get(command, [])
    module = import_module(f"alignment.commands.{command.replace('-', '_')}")

    with pytest.raises(InputError, match=r"--min_win_rate 0\.5 needs at least 6 distinct held-out prompts"):
        module.run(flags)

    assert not Path("new").exists()


def test_a_user_forgotten_in_the_new_run_leaves_it_and_a_rerun_does_not_restore_them():
    main(["forget", f"--user={CAT}", "--output_dir=week2"])
    assert find_files("week2", CAT, "zqcat") == []

    results = run_update("week1", "week2", "--data=week2.jsonl", "--start_from=previous")

    assert find_files("week2", CAT, "zqcat") == []
    assert results["data"]["records_of_forgotten_users"] == 2


def test_a_failed_gate_exits_and_the_next_update_returns_to_the_accepted_policy(monkeypatch):
    monkeypatch.setattr("alignment.commands.training_context.check_held_out_size", lambda *_: None)
    write_jsonl(Path("week3.jsonl"), create_votes(CAT, range(5, 8)))
    with pytest.raises(SystemExit) as exit_info:
        run_update("week2", "week3", "--data=week3.jsonl", "--min_win_rate=1")
    # The server still runs on week2, where it stores what users post.
    correction = Statement(BOB, [], "Answer in French.", "profile", timestamp=5.0).to_dict()
    write_jsonl(Path("week2/votes/bob.jsonl"), [{**correction, "is_correction": True}])

    with pytest.raises(SystemExit):  # The gate is inherited.
        run_update("week3", "week4")

    lineage = read_json(Path("week4/results.json"))["lineage"]
    assert exit_info.value.code == 3
    assert lineage["baseline"]["run"] == "../week2"
    assert [ancestor["run"] for ancestor in lineage["ancestors"]] == ["../week3", "../week2", "../week1"]
    assert list_prompts("week4", "trained_on.jsonl") >= list_prompts("week3", "trained_on.jsonl")
    assert "Answer in French." in read_profiles("week4")[BOB]


def test_a_released_run_can_be_updated():
    shutil.copytree(FIXTURE_DIRECTORY / "run", "run")
    shutil.copy(FIXTURE_DIRECTORY / "votes.jsonl", ".")

    run_update("run", "updated", "--data=week2.jsonl", "--quality_floor=false")

    assert read_profiles("updated").keys() == {"likes-lists", "likes-questions", ANN, CAT, None}


def test_a_grpo_run_is_updated_with_its_own_algorithm():
    flags = "--algorithm rloo --max_completion_length 3 --num_generations 2 --per_device_train_batch_size 2"
    main(["grpo", "--data=week1.jsonl", "--output_dir=online1", *FLAGS.split(), *flags.split()])

    results = run_update("online1", "online2", "--data=week2.jsonl")

    assert (results["command"], results["lineage"]["started_from"]) == ("grpo", "previous")
    assert "algorithm: rloo" in Path("online2/config.yaml").read_text()


@pytest.mark.parametrize(
    ("previous_run", "output_dir", "message"),
    [
        ("models", "new", "is not a training run"),
        ("week2", "week2", "Choose a new directory"),
        ("week2", "new", "nothing new to train on"),
    ],
)
def test_an_invalid_update_is_refused_before_it_writes(previous_run, output_dir, message):
    with pytest.raises(InputError, match=message):
        run_update(previous_run, output_dir, "--data=week2.jsonl")

    assert not Path("new").exists()


def test_a_run_gives_the_reward_that_it_used_to_python_and_to_a_command():
    rows = []
    expected_rewards = []
    for row in read_table(Path("week2"), "held_out.jsonl"):
        [answer] = row["answers"]["trained"]["own"]
        rows.append({"user_id": row["user_id"], "prompt": row["prompt"], "response": answer["response"]})
        expected_rewards.append(answer["rewards"]["checklist"])
    write_jsonl(Path("responses.jsonl"), rows)
    columns = {name: [row[name] for row in rows] for name in rows[0]}

    rewards = load_reward("week2")(columns["prompt"], columns["response"], user_id=columns["user_id"])
    main(["score", "--preset=cpu", "--reward=week2", "--responses=responses.jsonl", "--output_dir=scores"])

    scores = [row["reward"] for row in read_table(Path("scores"), "scores.jsonl")]
    assert rewards == pytest.approx(expected_rewards, abs=1e-5)
    assert scores == pytest.approx(expected_rewards, abs=1e-5)
    assert read_json(Path("scores/results.json"))["judge"].endswith("models/judge")


def test_forget_works_on_a_saved_reward_and_a_later_save_does_not_restore_the_user(capsys):
    reward = load_reward("week2")
    reward.overrides[BOB] = Override(profile="I work at zqbob.")
    reward.save_pretrained("saved")

    main(["forget", f"--user={BOB}", "--output_dir=saved"])

    assert find_files("saved", BOB, "zqbob") == []
    assert load_reward("saved").history.by_user.keys() == {ANN, CAT}
    reward.save_pretrained("saved")
    assert find_files("saved", BOB, "zqbob") == []
    assert "weights" not in capsys.readouterr().out


def test_a_loaded_reward_is_saved_elsewhere_without_the_users_forgotten_in_its_source():
    reward = load_reward("week2")
    main(["forget", f"--user={BOB}", "--output_dir=week2"])

    reward.save_pretrained("saved")

    assert find_files("saved", BOB, "zqbob") == []
    assert BOB in ForgottenUsers.load(Path("saved"))


def test_a_reward_server_restores_no_user_who_was_forgotten_in_its_reward(monkeypatch):
    apps = []
    monkeypatch.setattr("alignment.commands.serve.run_app", lambda app, *_: apps.append(app))
    main(["forget", f"--user={BOB}", "--output_dir=week2"])
    main(["serve", "--preset=cpu", "--reward=week2", "--data=week1.jsonl", "--output_dir=server"])

    with TestClient(apps[0], base_url="http://127.0.0.1") as client:
        response = client.post("/votes", json={"rows": create_votes(BOB, [9])})

    assert response.json() == {"votes": 0, "skipped": {"forgotten user": 1}}
    assert find_files("server", BOB, "zqbob") == []
