"""The files of a saved reward. Importing this module loads no model code."""

from pathlib import Path

from pydantic import ValidationError

from reward.errors import format_validation_error
from reward.saving.manifest import FORMAT_VERSION, Manifest, PersonalComponent
from reward.storage.artifacts import RUN_FILE, RUN_FORMAT_VERSION, check_format
from reward.storage.atomic_io import DamagedFileError, write_json
from reward.storage.run_config import CONFIG_FILE, read_config

REWARD_DIRECTORY = "reward"  # In a run's output directory.
MANIFEST_FILE = "reward.json"
NOTICE_FILE = "PERSONAL_DATA.md"
PERSONAL_DIRECTORY = "personal"  # The tables. Each row has a `user_id`.
PARTS_DIRECTORY = "parts"  # Fusion heads and catalogs, which have no personal text.
# In the order in which they are replaced.
SAVED_NAMES = (PARTS_DIRECTORY, PERSONAL_DIRECTORY, NOTICE_FILE, MANIFEST_FILE)

FEEDBACK_TABLE = "feedback"
POPULATION_TABLE = "population"
OVERRIDES_TABLE = "overrides"
ADDED_KEY = "added"  # Marks a row of feedback that `add_votes` added, which is not in the population.

NOTICE = """\
# This reward contains personal data

`personal/` has user IDs with their prompts, responses, ratings, comments, profiles and overrides.
It is not encrypted. Do not publish this directory.

To delete a user: `personal-align forget --user USER_ID --output_dir DIRECTORY`. `DIRECTORY` is this
directory, or the run's output directory if this one is inside it.
"""


def find_reward_directory(path: str | Path) -> Path | None:
    """Return the directory of `reward.json`, if `path` is a saved reward or a run that saved its reward."""
    directory = Path(path)
    if (directory / RUN_FILE).is_file():
        check_format(directory / RUN_FILE, RUN_FORMAT_VERSION)
        directory /= REWARD_DIRECTORY
    return directory if (directory / MANIFEST_FILE).is_file() else None


def has_reward_options(path: str | Path) -> bool:
    """Return whether `path` is the output directory of a command that has `--reward`."""
    directory = Path(path)
    if not (directory / RUN_FILE).is_file() or not (directory / CONFIG_FILE).is_file():
        return False
    return "reward" in read_config(directory)


def is_stored_reward(path: str | Path) -> bool:
    """Return whether `path` is a saved reward, or the output directory of a command that has `--reward`."""
    return find_reward_directory(path) is not None or has_reward_options(path)


def read_manifest(directory: Path) -> Manifest:
    """Read the `reward.json` in `directory`.

    Raises:
        InputError: If the file is damaged or has another format version.
    """
    path = directory / MANIFEST_FILE
    try:
        return Manifest.model_validate(check_format(path, FORMAT_VERSION))
    except ValidationError as error:
        raise DamagedFileError(path, format_validation_error(error)) from None


def find_feedback_file(path: str | Path) -> Path | None:
    """Return the first non-empty table of feedback in a saved reward or a run's reward, if there is one."""
    directory = find_reward_directory(path)
    if directory is None:
        return None
    manifest = read_manifest(directory)
    for component in manifest.components:
        if isinstance(component, PersonalComponent) and manifest.row_counts.get(component.feedback or ""):
            return directory / str(component.feedback)
    return None


def list_tables(directory: Path) -> list[Path]:
    """Return the tables of the reward that is saved in `directory`."""
    return sorted((directory / PERSONAL_DIRECTORY).glob("*.jsonl"))


def lower_row_count(directory: Path, table_path: Path, row_count: int) -> None:
    """Record that a table is about to be reduced to `row_count` rows, so that it never appears truncated."""
    if (directory / MANIFEST_FILE).exists():
        manifest = read_manifest(directory)
        manifest.row_counts[table_path.relative_to(directory).as_posix()] = row_count
        write_json(directory / MANIFEST_FILE, manifest.model_dump())
