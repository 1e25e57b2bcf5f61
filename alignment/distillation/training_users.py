"""The record of whom a distilled judge was fitted on, which evaluation reads to detect leakage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from alignment.data.user_leakage import TrainingUserRow, build_training_user_rows, check_user_leakage
from alignment.distillation.splits import FeedbackSplits
from alignment.storage.output_directory import TRAINING_USERS_FILE
from alignment.storage.run_files import read_table
from reward.data import Feedback, Response
from reward.errors import InputError
from reward.fusion.rating_pairs import build_pairs
from reward.models.backends.vllm_model import VLLM_PREFIX

SOURCE_OPTIONS = ("judge", "model_name_or_path")  # The student learns from what these were trained on.


def check_source_models(options: dict[str, Any], splits: FeedbackSplits) -> None:
    """Check the teacher, the initial student and the writer against the output directory and the test split.

    Args:
        options: The command's resolved options.
        splits: The command's splits.

    Raises:
        InputError: If the run would replace one of the models, or one was trained on the test split.
    """
    for option in SOURCE_OPTIONS:
        if _find_run_directory(options[option]) == Path(options["output_dir"]).resolve():
            raise InputError(
                f"--{option} {options[option]} is the model that this run would replace. "
                "Choose another --output_dir."
            )
    test_pairs = build_pairs(splits.test.test)
    split_options = {**options, "split": splits.by, "folds": 0}
    for option in (*SOURCE_OPTIONS, "writer"):
        check_user_leakage(f"--{option}", [options[option]], test_pairs, split_options)


def list_training_users(
    options: dict[str, Any], splits: FeedbackSplits, extra_responses: Sequence[Response]
) -> list[TrainingUserRow]:
    """Return the rows of `users.jsonl`: the training and validation users, and those of the source models."""
    records = [*splits.test.train, *extra_responses]
    rows = build_training_user_rows(cast(list[Feedback], records))  # It reads only the user and the prompt.
    for directory in dict.fromkeys(_find_run_directory(options[option]) for option in SOURCE_OPTIONS):
        if directory is not None:
            rows += read_table(directory, TRAINING_USERS_FILE)
    return rows


def _find_run_directory(model_name: str) -> Path | None:
    """Return the run that trained a model, if it recorded its training users."""
    path, _, _ = model_name.removeprefix(VLLM_PREFIX).partition("?")
    if not Path(path).is_dir():
        return None
    for directory in (Path(path).resolve(), Path(path).resolve().parent):
        if (directory / TRAINING_USERS_FILE).exists():
            return directory
    return None
