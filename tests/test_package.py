"""The package installs completely, runs outside the repository, and imports without side effects."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("reward", "alignment", "ds_configs")
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_FLAGS = ["--no-deps", "--no-build-isolation"]

IMPORT_ALL_SCRIPT = """
import importlib, logging, os, pkgutil, random, sys, warnings
import datasets, fastapi, llguidance.hf, nltk, numpy, openai, peft, sentence_transformers, torch, uvicorn
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, RLOOTrainer, SFTTrainer
from transformers import AttentionInterface

def get_global_state():
    return {
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), list(logging.root.filters)),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "attention": list(AttentionInterface()),
        "path": list(sys.path),
    }

initial_state = get_global_state()
import alignment, reward
for package in (alignment, reward):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
print([name for name, value in get_global_state().items() if value != initial_state[name]])
"""


def run_process(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def list_package_files(directory):
    paths = set()
    for package in PACKAGES:
        for path in (directory / package).rglob("*"):
            if path.is_file() and path.suffix != ".pyc":
                paths.add(path.relative_to(directory))
    return paths


@pytest.fixture(scope="module")
def source_repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run_process("git", "init", cwd=directory)
    run_process("git", "add", ".", cwd=directory)
    run_process("git", *author, "commit", "-m", "All", cwd=directory)
    return directory


def test_a_git_url_installs_every_file(source_repository, tmp_path):
    run_process(*PIP, "install", *OFFLINE_FLAGS, "--target", tmp_path, f"git+{source_repository.as_uri()}")
    assert list_package_files(tmp_path) == list_package_files(ROOT)


def test_a_wheel_contains_every_file_and_runs_dpo_outside_the_repository(
    source_repository, create_tiny_model, votes, write_jsonl_file, small_judge, small_catalog, tmp_path
):
    site_directory = tmp_path / "site"
    run_process(*PIP, "wheel", *OFFLINE_FLAGS, "--wheel-dir", tmp_path, source_repository)
    run_process(*PIP, "install", *OFFLINE_FLAGS, "--target", site_directory, *tmp_path.glob("*.whl"))
    installed_files = list_package_files(site_directory)
    assert installed_files == list_package_files(ROOT)
    assert installed_files >= {Path("reward/py.typed"), Path("alignment/py.typed")}

    process_options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site_directory)}}
    script = "import alignment; print(alignment.__file__)"
    assert str(site_directory) in run_process(sys.executable, "-c", script, **process_options)

    flags = [
        f"--data={write_jsonl_file(votes[:3] + votes[12:15])}",
        f"--model_name_or_path={create_tiny_model()}",
        f"--writer={small_catalog}",
        f"--judge={small_judge}",
        "--preset=cpu",
        "--quality_floor=false",
        "--max_new_tokens=4",
        "--min_margin=0",
        "--held_out=1",
        "--max_steps=1",
    ]
    run_process(site_directory / "bin/personal-align", "dpo", *flags, **process_options)
    output_names = {path.name for path in (tmp_path / "runs/dpo").iterdir()}
    assert output_names >= {"model", "results.json", "report.html"}


def test_importing_every_module_changes_no_global_state():
    assert run_process(sys.executable, "-c", IMPORT_ALL_SCRIPT).splitlines()[-1] == "[]"
