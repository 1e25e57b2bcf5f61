"""`forget` leaves no byte of a user, on every command's output directory, finished or killed."""

import json
import os
import random
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import uvicorn
from fastapi.testclient import TestClient

from alignment import PersonalPrompts
from alignment.cli import COMMANDS, main
from alignment.storage.output_directory import DIRECTORY_NAMES, FILE_NAMES, JSONL_FILES, OutputDirectory
from alignment.storage.run_files import read_table
from reward.storage.atomic_io import read_json, read_jsonl, write_jsonl

FIXTURES = Path(__file__).parents[2] / "fixtures"
OUTPUT = Path("output")
RUN = OUTPUT / "run"
MARKERS = {"user-ann-01": "zqann", "user-bob-02": "zqbob", "user-cat-03": "zqcat"}
KILL_POINT_COUNT = 5
# Their own tests cover deletion.
SEPARATELY_TESTED_COMMANDS = {"forget", "export", "serve-policy", "train-judge", "update"}


def forget(user_id, *flags, directory=RUN):
    main(["forget", f"--user={user_id}", f"--output_dir={directory}", *flags])


def find_files(*texts, directory=OUTPUT):
    paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    return [str(path) for path in paths if any(text.encode() in path.read_bytes() for text in texts)]


def read_tables():
    return {name: read_table(RUN, name) for name in JSONL_FILES if (RUN / name).exists()}


def take_snapshot(directory=OUTPUT):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def restore_snapshot(snapshot):
    shutil.rmtree(OUTPUT)
    for path, content in snapshot.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@contextmanager
def record_kill_points():
    """Collect the files that a kill would leave, before each call that commits or deletes a file."""
    snapshots = []

    def add_snapshot(function):
        def wrapper(*args, **kwargs):
            snapshots.append(take_snapshot())
            return function(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "rmdir", "unlink"):
            patch.setattr(os, name, add_snapshot(getattr(os, name)))
        yield snapshots


def remove_source_users():
    for name, rows in read_tables().items():
        for row in rows:
            row.pop("source_users", None)
        write_jsonl(RUN / name, rows)


@pytest.fixture
def posting_client(monkeypatch):
    """Replaces the server's loop by a client that posts all votes."""

    def post_votes(app, **_):
        votes = [{**vote, "timestamp": 1.0} for vote in read_jsonl(Path("votes.jsonl"))]
        with TestClient(app, base_url="http://127.0.0.1") as client:
            client.post("/votes", json={"rows": votes}).raise_for_status()

    monkeypatch.setattr(uvicorn, "run", post_votes)


@pytest.fixture(scope="module")
def label_snapshot():
    return {}


@pytest.fixture
def label_run(workspace, leaking_policy, get_argv, label_snapshot):
    """A finished run of `label`, which is computed once."""
    if not label_snapshot:
        main(get_argv("label"))
        label_snapshot.update(take_snapshot())
    restore_snapshot(label_snapshot)


@pytest.mark.usefixtures("workspace", "leaking_policy", "posting_client")
@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - SEPARATELY_TESTED_COMMANDS))
def test_no_byte_of_the_user_remains_after_a_random_run_and_kill_point(command, get_argv):
    rng = random.Random(command)
    flags = rng.choice([[], ["--cache=output/cache"]])
    if command in ("label", "dpo"):
        flags.append(f"--contrast_users={rng.randint(1, 2)}")
    with record_kill_points() as snapshots:
        main(get_argv(command, *flags))
    finished_snapshot = take_snapshot()
    names = {path.name for path in RUN.glob("[!.]*")}
    assert names <= {*FILE_NAMES, *DIRECTORY_NAMES}
    assert command == "check" or find_files(*MARKERS, *MARKERS.values())

    snapshots = [snapshot for snapshot in snapshots if RUN / "run.json" in snapshot]
    for snapshot in [*rng.sample(snapshots, min(KILL_POINT_COUNT, len(snapshots))), *[finished_snapshot] * 3]:
        restore_snapshot(snapshot)
        user_id = rng.choice(list(MARKERS))
        if rng.random() < 0.3:
            remove_source_users()

        forget(user_id, "--even_if_absent")

        assert find_files(user_id, MARKERS[user_id]) == []


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    "command", ["checklists", "score", "eval-policy", "eval-reward", "train-fusion", "train-generator"]
)
def test_a_rerun_on_the_same_log_does_not_read_a_forgotten_user(command, get_argv):
    OutputDirectory(RUN, command, {})
    forget("user-bob-02", "--even_if_absent")
    flags = {"score": ["--responses=responses.jsonl"], "eval-reward": ["--test_users=1"]}.get(command, [])
    write_jsonl(
        Path("responses.jsonl"),
        [{"user_id": name, "prompt": "Hi", "response": MARKERS[name]} for name in MARKERS],
    )

    main(get_argv(command, "--quality_floor=false", *flags))

    assert find_files("user-bob-02", "zqbob") == []
    expected_count = {"score": 4, "checklists": 6, "eval-policy": 6}.get(command, 3)
    assert read_json(RUN / "results.json")["data"]["records_of_forgotten_users"] == expected_count


@pytest.mark.usefixtures("label_run")
def test_exactly_the_rows_that_do_not_derive_from_the_user_remain():
    expected_tables = {}
    for name, rows in read_tables().items():
        expected_tables[name] = [row for row in rows if not re.search("user-ann|zqann", json.dumps(row))]

    forget("user-ann-01")

    assert read_tables() == expected_tables
    assert all(expected_tables.values())


@pytest.mark.usefixtures("label_run")
@pytest.mark.parametrize("has_source_users", [True, False])
def test_killed_deletion_can_be_repeated_with_the_same_result(has_source_users):
    if not has_source_users:
        remove_source_users()
    with record_kill_points() as snapshots:
        forget("user-bob-02")
    expected_tables = read_tables()

    for snapshot in snapshots:
        restore_snapshot(snapshot)
        forget("user-bob-02")
        assert read_tables() == expected_tables
        assert find_files("user-bob-02", "zqbob") == []


@pytest.mark.usefixtures("workspace", "leaking_policy")
def test_profiles_that_a_model_wrote_from_the_population_are_deleted(get_argv):
    prompts = [{"user_id": user_id, "prompt": "What is new?"} for user_id in ("user-bob-02", "new-user")]
    write_jsonl(Path("prompts.jsonl"), prompts)
    flags = ["--writer=models/policy", "--max_criteria=1", "--max_failure_rate=1", "--prompts=prompts.jsonl"]
    main(get_argv("checklists", *flags))
    assert "zqann" in PersonalPrompts(RUN).messages("Hi")[0]["content"]
    finished_snapshot = take_snapshot()

    for prepare in (lambda: None, remove_source_users):
        restore_snapshot(finished_snapshot)
        prepare()
        forget("user-ann-01")

        assert find_files("user-ann-01", "zqann") == []
        assert PersonalPrompts(RUN).messages("Hi") == [{"role": "user", "content": "Hi"}]
        assert "zqbob" in PersonalPrompts(RUN).messages("Hi", user_id="user-bob-02")[0]["content"]


@pytest.mark.usefixtures("workspace")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(torch.accelerator.is_available(), reason="a forked process cannot use the accelerator")
def test_sigkill_leaves_no_lock_and_its_temporary_file_in_a_shared_cache_is_deleted(get_argv, monkeypatch):
    def kill_at_first_sample(source, destination):
        if Path(destination).parent.name == "samples":
            os.kill(os.getpid(), signal.SIGKILL)
        Path(source).rename(destination)

    process_id = os.fork()
    if process_id == 0:
        try:
            os.replace = kill_at_first_sample
            torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
            main(get_argv("best-of-n", "--cache=output/cache"))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL
    assert not (RUN / "config.yaml").exists()
    assert list(OUTPUT.glob("cache/samples/.*.partial"))

    monkeypatch.chdir(RUN)
    forget("user-ann-01", directory=".")

    assert not Path("../cache/samples").exists()


@pytest.mark.usefixtures("workspace")
def test_config_never_has_a_user_id(get_argv):
    main(get_argv("checklists", "--user=user-ann-01"))
    assert find_files("user-ann-01") == [str(RUN / "checklists.jsonl")]


@pytest.mark.usefixtures("label_run")
@pytest.mark.parametrize("content", ["Note: I would pick zqann 2. Really.", '{"id": "user-ann-01"}'])
def test_text_in_an_unknown_file_fails_every_attempt_until_it_is_removed(content):
    (RUN / "notes.txt").write_text(content)
    (RUN / "unrelated.txt").write_text("Hello there, how are you today? user-ann-012")

    for _ in range(2):
        with pytest.raises(SystemExit, match=r"still in output/run/notes\.txt\. "):
            forget("user-ann-01")
    (RUN / "notes.txt").unlink()
    forget("user-ann-01")

    assert find_files("zqann") == []
    assert (RUN / "unrelated.txt").exists()


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("user_id", ["1", "user", "checklist"])
def test_id_that_is_a_common_word_is_no_false_alarm(user_id, get_argv):
    Path("votes.jsonl").write_text(Path("votes.jsonl").read_text().replace("user-ann-01", user_id))
    main(get_argv("checklists"))

    forget(user_id)

    assert {row["user_id"] for row in read_tables()["checklists.jsonl"]} == {"user-bob-02", "user-cat-03"}


@pytest.mark.usefixtures("workspace")
def test_every_cache_is_cleared_of_unknown_stages_but_not_of_unrelated_files(get_argv):
    for flags in ([], ["--cache=output/first"], ["--cache=output/second"]):
        main(get_argv("check", *flags))
    for cache_name in ("run/stages", "first", "second"):
        write_jsonl(OUTPUT / cache_name / "new-stage" / f"{'0' * 32}.jsonl", ["zqann"])
    for directory_name in ("earlier-models", "tensorboard", "checkpoints", "votes", "stages"):
        write_jsonl(RUN / directory_name / "file", ["zqann"])
    write_jsonl(OUTPUT / "first" / "documents" / "thesis.jsonl", ["unrelated"])

    forget("user-ann-01", "--even_if_absent")

    assert find_files("zqann") == []
    assert find_files("unrelated") == ["output/first/documents/thesis.jsonl"]


@pytest.mark.usefixtures("label_run")
def test_damaged_line_is_deleted_and_reported(capsys):
    with (RUN / "pairs.jsonl").open("a") as file:
        file.write('{"user_id": "user-bob-02", "prompt": "zqann')

    forget("user-ann-01")

    assert find_files("zqann") == []
    assert "1 damaged lines" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", ["run", "generator", "fusion"])
def test_format_1_run_is_cleaned(name, tmp_path):
    directory = shutil.copytree(FIXTURES / "format_1" / name, tmp_path / name)

    forget("likes-lists", directory=directory)

    assert find_files("likes-lists", "Bring a pan of water", directory=directory) == []
    assert find_files("likes-questions", directory=directory)


@pytest.mark.parametrize("user_id", MARKERS)
def test_format_1_contrast_rows_with_a_shared_greeting_are_cleaned(user_id, tmp_path):
    directory = shutil.copytree(FIXTURES / "format_1_contrast" / "run", tmp_path / "run")
    assert any(
        row["user_id"] != user_id and MARKERS[user_id] in json.dumps(row["prompt"])
        for row in read_jsonl(directory / "pairs.jsonl")
    )

    forget(user_id, directory=directory)

    assert find_files(user_id, MARKERS[user_id], directory=directory) == []
    assert read_jsonl(directory / "pairs.jsonl")


def test_format_1_user_option_and_relative_cache_are_cleaned_from_another_directory(tmp_path):
    directory = shutil.copytree(FIXTURES / "format_1" / "run", tmp_path / "run")
    shutil.copytree(FIXTURES / "format_1" / "cache", tmp_path / "old-cache")
    config = (directory / "config.yaml").read_text().replace("cache: null", "cache: old-cache")
    (directory / "config.yaml").write_text(config + "user: likes-lists\n")

    forget("likes-lists", directory=directory)

    assert find_files("likes-lists", directory=tmp_path) == []
    assert {path.name for path in (tmp_path / "old-cache").iterdir()} == {"format.json", "judgments"}


def test_format_1_run_that_was_killed_before_it_recorded_its_cache_requires_the_flag(tmp_path):
    write_jsonl(tmp_path / "run" / "run.json", [{"format": 1, "command": "score"}])
    cache_directory = shutil.copytree(FIXTURES / "format_1" / "cache", tmp_path / "cache")

    with pytest.raises(SystemExit, match="Pass that directory with --cache"):
        forget("likes-lists", directory=tmp_path / "run")
    forget("likes-lists", f"--cache={cache_directory}", directory=tmp_path / "run")

    assert not (cache_directory / "profiles").exists()
