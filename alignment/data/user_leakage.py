"""Detection of test data that a generator, a fusion or a distilled judge was trained on."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from alignment.storage.output_directory import CONFIG_FILE, TRAINING_USERS_FILE, read_config
from alignment.storage.run_files import read_table
from reward.chat import get_prompt_key
from reward.data import Feedback, Preference
from reward.data.records import is_profile
from reward.errors import InputError
from reward.fusion.rating_pairs import get_prompt_keys
from reward.hashing import compute_hash
from reward.models.backends.vllm_model import VLLM_PREFIX

SPLIT_OPTIONS = ("data", "max_users", "split", "test_users")  # together, they determine the test set


class TrainingUserRow(TypedDict):
    """A row of a fusion's `users.jsonl`. A generator's rows, and those of release 0.1, have only the ID."""

    user_id: str | None
    prompt_hashes: list[str]


def build_training_user_rows(feedback: Sequence[Feedback]) -> list[TrainingUserRow]:
    """Return each user of `feedback`, with a hash of each prompt that they gave feedback on."""
    hashes_by_user: dict[str | None, set[str]] = defaultdict(set)
    for record in feedback:
        if not is_profile(record):
            hashes_by_user[record.user_id].add(compute_hash(get_prompt_key(record.prompt)))
    user_ids = sorted(hashes_by_user, key=compute_hash)
    return [{"user_id": user_id, "prompt_hashes": sorted(hashes_by_user[user_id])} for user_id in user_ids]


def check_user_leakage(
    flag: str, model_names: Sequence[str | None], test_pairs: Sequence[Preference], options: dict[str, Any]
) -> None:
    """Check that no model was trained on what is held out: the test users, or their test prompts.

    Args:
        flag: The flag that names the models, for the error message.
        model_names: The flag's values. Only a run's output directory, or the model directory inside it, has a
            record of its training users. Other values are not checked.
        test_pairs: The pairs that the models will be evaluated on.
        options: The evaluation's resolved options.

    Raises:
        InputError: If a model was trained on a test user or, with `--split prompt`, on a test vote's prompt.
    """
    for name in filter(None, model_names):
        model_name, _, _ = name.removeprefix(VLLM_PREFIX).partition("?")
        if not Path(model_name).is_dir():
            continue
        for directory in (Path(model_name), Path(model_name).resolve().parent):
            if not (directory / TRAINING_USERS_FILE).exists():
                continue
            training_options = _read_options(directory)
            leaked_user_ids = _find_leaked_users(directory, test_pairs, options, training_options)
            if leaked_user_ids:
                subject = "test prompts of " if options["split"] == "prompt" else ""
                raise InputError(
                    f"{flag} {model_name} was trained on {subject}{len(leaked_user_ids)} of the test users. "
                    + _describe_remedy(training_options)
                )


def _read_options(directory: Path) -> dict[str, Any]:
    has_config = (directory / CONFIG_FILE).exists()
    return {"split": "auto", **(read_config(directory) if has_config else {})}


def _find_leaked_users(
    directory: Path,
    test_pairs: Sequence[Preference],
    options: dict[str, Any],
    training_options: dict[str, Any],
) -> set[str | None]:
    holds_out_prompts = options["split"] == "prompt"
    is_same_split = not options["folds"] and all(
        options[name] == training_options.get(name) for name in SPLIT_OPTIONS
    )
    test_hashes_by_user: dict[str | None, set[str]] = defaultdict(set)
    for pair in test_pairs:
        test_hashes_by_user[pair.user_id].update(map(compute_hash, get_prompt_keys(pair)))

    leaked_user_ids = set()
    for row in read_table(directory, TRAINING_USERS_FILE):
        user_id = row["user_id"]
        if user_id not in test_hashes_by_user:
            continue
        if user_id is not None and not holds_out_prompts:
            is_leaked = True
        elif "prompt_hashes" in row:
            is_leaked = not test_hashes_by_user[user_id].isdisjoint(row["prompt_hashes"])
        else:
            is_leaked = not is_same_split
        if is_leaked:
            leaked_user_ids.add(user_id)
    return leaked_user_ids


def _describe_remedy(training_options: dict[str, Any]) -> str:
    if not training_options.get("test_users"):
        return "Its training held nothing out: pass other --data, or train it again with --test_users 0.2."
    flags = [f"--{name} {training_options[name]}" for name in SPLIT_OPTIONS if training_options.get(name)]
    return f"Evaluate it on what its training held out: pass {' '.join(flags)}, and no --folds."
