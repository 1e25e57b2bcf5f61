"""Fixtures for the tests of the commands: flags for tiny models, and one completed DPO run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from alignment import sample

RECIPE_DIRECTORY = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="session")
def launch_module():
    """A function that runs a script with `accelerate launch` or `launcher`, and returns its output."""

    def launch(*arguments, launcher="accelerate.commands.launch"):
        command = [sys.executable, "-m", launcher, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=400)
        assert process.returncode == 0, process.stderr[-3000:]
        return process.stdout + process.stderr

    return launch


@pytest.fixture(scope="session")
def data_flags(create_tiny_model, small_judge, small_catalog, tmp_path_factory):
    """Flags for two users with six votes each, a tiny judge and a tiny policy."""
    data_path = tmp_path_factory.mktemp("data") / "votes.jsonl"
    lines = Path(sample.VOTES).read_text().splitlines(keepends=True)
    data_path.write_text("".join(lines[:6] + lines[12:18]))
    return [
        f"--data={data_path}",
        "--preset=cpu",
        "--quality_floor=false",  # a random policy writes only junk
        f"--judge={small_judge}",
        f"--writer={small_catalog}",
        f"--model_name_or_path={create_tiny_model()}",
    ]


@pytest.fixture(scope="session")
def dpo_flags(data_flags):
    """`data_flags`, with two short completions for each prompt."""
    return [*data_flags, "--max_new_tokens=6", "--num_samples=2", "--min_margin=0"]


@pytest.fixture(scope="session")
def completed_dpo_run(dpo_flags, launch_module, tmp_path_factory):
    """The output directory of a completed DPO run, and its console output."""
    output_directory = tmp_path_factory.mktemp("run")
    flags = [*dpo_flags, "--held_out=2", "--max_steps=4", "--output_dir", output_directory]
    console_output = launch_module(RECIPE_DIRECTORY / "dpo_personal.py", *flags)
    return output_directory, console_output


@pytest.fixture(scope="session")
def sample_cache(tmp_path_factory):
    """A cache directory for commands on the whole sample, so that its votes are judged once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cached_run_flags(data_flags, completed_dpo_run, tmp_path):
    """Flags for another command on the same votes, with a copy of the run's cache. `--output_dir` is last."""
    run_directory, _ = completed_dpo_run
    cache_directory = shutil.copytree(run_directory / "stages", tmp_path / "cache")
    return [*data_flags, f"--cache={cache_directory}", f"--output_dir={tmp_path / 'run'}"]
