"""The commands of docs/guide.md work in order, with tiny models and with llama.cpp instead of vLLM."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from alignment import sample
from alignment.cli import main
from reward.models.checkpoints import Checkpoint
from reward.storage.atomic_io import read_json, read_jsonl, write_jsonl
from tests.reward.models.backends.conftest import write_gguf

ROOT = Path(__file__).parents[1]
TINY_JUDGE = ROOT / "tests/fixtures/format_1/models/judge"


def list_commands(port_by_default):
    """Return the arguments of each command in the guide's shell blocks, with other ports."""
    commands = []
    for block in re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text("utf-8")):
        block = re.sub("|".join(port_by_default), lambda match: port_by_default[match[0]], block)
        for argument in shlex.split(block):
            if argument in ("personal-align", "vllm", "curl"):
                commands.append([])
            commands[-1].append(argument)
    return commands


def create_chat_log(user_ids, start, stop):
    """Convert the sample's votes to conversations in which the user edited the answer."""
    votes_by_user = {}
    for vote in read_jsonl(Path(sample.VOTES)):
        votes_by_user.setdefault(vote["user_id"], []).append(vote)
    rows = []
    for user_id, votes in zip(("u1", "u2", "u3"), votes_by_user.values(), strict=False):
        for index, vote in enumerate(votes[start:stop] if user_id in user_ids else [], start):
            answer = {"role": "assistant", "content": vote["rejected"], "edit": vote["chosen"]}
            prompt = {"role": "user", "content": f"Question {index} of {user_id}: {vote['prompt']}"}
            rows.append({"user_id": user_id, "messages": [prompt, answer]})
    return rows


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
def test_the_guide_ends_with_an_updated_export(
    create_tiny_model, find_free_port, start_server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write_jsonl(Path("logs/week1.jsonl"), create_chat_log(["u1", "u2", "u3"], 0, 6))
    write_jsonl(Path("logs/week2.jsonl"), create_chat_log(["u1", "u2"], 5, 9))
    model_flags = ["--preset=cpu", f"--judge={TINY_JUDGE}", f"--model_name_or_path={create_tiny_model()}"]
    training_flags = "--quality_floor=false --max_new_tokens=3 --num_samples=2 --min_margin=0 --max_steps=1"
    # Random weights win no gate but this one.
    flags_by_command = {
        "check": ["--preset=cpu"],
        "dpo": [
            *model_flags,
            *training_flags.split(),
            "--held_out=9",
            "--eval_samples=1",
            "--min_win_rate=0",
        ],
        "update": ["--held_out=1", "--min_win_rate=0"],
    }
    upstream_port = find_free_port()
    policy_port = find_free_port()
    processes = []
    replies = []

    for program, *arguments in list_commands({"8000": str(upstream_port), "8766": str(policy_port)}):
        if program == "vllm":
            write_gguf(Checkpoint(arguments[1], "float32"), tmp_path / "policy.gguf")
            command = ["llama-server", "-m", "policy.gguf", "--port", upstream_port, "--alias", "policy"]
            # Random tokens need not be valid UTF-8, which llama.cpp reports as an error.
            command += ["-c", 2048, "-t", 1, "--jinja", "--grammar", "root ::= [a-z]+"]
            processes.append(start_server(command, upstream_port))
        elif program == "curl":
            command = [program, "--silent", "--noproxy", "127.0.0.1", *arguments]
            replies.append(json.loads(subprocess.check_output(command)))
        elif arguments[0] == "serve-policy":
            processes.append(start_server([sys.executable, "-m", "alignment", *arguments], policy_port))
        else:
            main([*arguments, *flags_by_command.get(arguments[0], [])])
    forgotten_status = httpx.get(f"http://127.0.0.1:{policy_port}/users/u2", trust_env=False).status_code
    for process in processes:
        process.kill()

    completion, feedback_reply = replies
    profiles = {row["user_id"]: row["profile"] for row in read_jsonl(Path("runs/week2/profiles.jsonl"))}
    results = read_json(Path("runs/week2/results.json"))
    assert "error" not in completion
    assert completion["usage"]["completion_tokens"] > 0
    assert feedback_reply["changed_profiles"] == 1
    assert forgotten_status == 404
    assert profiles.keys() == {"u1", "u3", None}
    assert "Never use emojis" in profiles["u1"]
    assert results["data"]["votes"] == 9 + 6  # Each of u1 and u3, whose responses u2 also had.
    assert results["lineage"]["started_from"] == "base"
    assert results["failed_gates"] == []
    assert Path("models/week2/config.json").exists()
