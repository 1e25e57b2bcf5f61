"""A command's output directory, and the name of every file in it. Only `model/` has no personal text."""

import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from alignment.run.distributed import is_main_process
from alignment.storage.directory_lock import DirectoryLock
from alignment.storage.provenance import Provenance
from reward.errors import InputError
from reward.saving import layout
from reward.saving.saver import save_reward
from reward.storage import artifacts, run_config
from reward.storage.atomic_io import DamagedFileError, write_json, write_jsonl, write_text
from reward.storage.cache import CACHE_FORMAT_FILE, ResultCache
from reward.storage.forgotten_users import FORGOTTEN_USERS_FILE, ForgottenUsers
from reward.storage.run_config import find_working_directory, read_config

RUN_FORMAT_VERSION = artifacts.RUN_FORMAT_VERSION
ROW_COUNTS_KEY = "row_counts"  # In `results.json`: the number of rows that the run wrote to each table.
CORRECTION_KEY = "is_correction"  # Marks a posted profile that supersedes its user's earlier feedback.
PERSONAL_OPTIONS = ("user",)  # Never saved in `config.yaml`.

RUN_FILE = artifacts.RUN_FILE
CONFIG_FILE = run_config.CONFIG_FILE
RESULTS_FILE = "results.json"  # Written last: its presence means that the run finished.
TRAINING_RECORD_FILE = "training.json"  # Inside a model directory.

PROMPTING_GUIDE_FILE = "PROMPTING.md"
REPORT_FILE = "report.html"
PRIVATE_REPORT_FILE = "private.html"

# All feedback and prompts of a training run, before any are held out. An update starts from them.
FEEDBACK_FILE = "feedback.jsonl"
QUERIES_FILE = "queries.jsonl"
CORRECTIONS_FILE = "corrections.jsonl"
PROFILES_FILE = "profiles.jsonl"
POPULATION_FILE = "population.jsonl"
CHECKLISTS_FILE = "checklists.jsonl"
PAIRS_FILE = "pairs.jsonl"
HELD_OUT_FILE = "held_out.jsonl"
SCORES_FILE = "scores.jsonl"
RESPONSES_FILE = "responses.jsonl"
TEACHER_FILE = "teacher.jsonl"
EXAMPLES_FILE = "examples.jsonl"
REWARDS_FILE = "rewards.jsonl"
# The training data of a policy and of a reward, which evaluation reads to detect leakage.
TRAINED_ON_FILE = "trained_on.jsonl"
TRAINING_USERS_FILE = "users.jsonl"

MODEL_DIRECTORY = artifacts.MODEL_DIRECTORY
EARLIER_MODELS_DIRECTORY = "earlier-models"
ROUNDS_DIRECTORY = "rounds"
CHECKPOINTS_DIRECTORY = "checkpoints"
CACHE_DIRECTORY = "stages"
REWARD_DIRECTORY = layout.REWARD_DIRECTORY
VOTES_DIRECTORY = "votes"
SERVED_PROFILES_DIRECTORY = "served-profiles"
TENSORBOARD_DIRECTORY = "tensorboard"
LINKS_DIRECTORY = "linked-runs"

# Each JSONL file in these directories is a table.
TABLE_DIRECTORIES = (VOTES_DIRECTORY, SERVED_PROFILES_DIRECTORY)
JSONL_FILES = (
    FEEDBACK_FILE,
    QUERIES_FILE,
    CORRECTIONS_FILE,
    PROFILES_FILE,
    POPULATION_FILE,
    CHECKLISTS_FILE,
    TRAINED_ON_FILE,
    PAIRS_FILE,
    HELD_OUT_FILE,
    SCORES_FILE,
    RESPONSES_FILE,
    TEACHER_FILE,
    EXAMPLES_FILE,
    TRAINING_USERS_FILE,
    REWARDS_FILE,
)
REPORT_FILES = (PROMPTING_GUIDE_FILE, REPORT_FILE, PRIVATE_REPORT_FILE)
FILE_NAMES = (RUN_FILE, RESULTS_FILE, CONFIG_FILE, FORGOTTEN_USERS_FILE, *REPORT_FILES, *JSONL_FILES)
DIRECTORY_NAMES = (
    MODEL_DIRECTORY,
    EARLIER_MODELS_DIRECTORY,
    ROUNDS_DIRECTORY,
    CHECKPOINTS_DIRECTORY,
    CACHE_DIRECTORY,
    REWARD_DIRECTORY,
    *TABLE_DIRECTORIES,
    TENSORBOARD_DIRECTORY,
    LINKS_DIRECTORY,
)
# The outputs that have no personal text. User deletion filters or deletes all others.
SHAREABLE_NAMES = (
    MODEL_DIRECTORY,
    ROUNDS_DIRECTORY,
    LINKS_DIRECTORY,
    RUN_FILE,
    RESULTS_FILE,
    CONFIG_FILE,
    FORGOTTEN_USERS_FILE,
    PROMPTING_GUIDE_FILE,
    REPORT_FILE,
)


@dataclass(frozen=True)
class RunRecord:
    """The content of `run.json`.

    Attributes:
        command: The command that the directory belongs to.
        caches: The absolute path of every `--cache` that its runs have used. None if they are not recorded.
    """

    command: str
    caches: list[Path] | None


def read_run_file(directory: Path) -> RunRecord:
    """Read the `run.json` of an output directory.

    Raises:
        InputError: If the file is damaged or has another format version.
    """
    path = directory / RUN_FILE
    try:
        content = artifacts.check_format(path, RUN_FORMAT_VERSION)
        caches = list(map(Path, content["caches"])) if "caches" in content else None
        return RunRecord(content["command"], caches)
    except DamagedFileError, KeyError, TypeError:
        remedy = (
            f'Restore it, or replace its content with {{"format": {RUN_FORMAT_VERSION}, "command": "NAME"}}.'
        )
        raise DamagedFileError(path, "it is not a record of a run", remedy) from None


def write_config(directory: Path, config: Mapping[str, Any]) -> None:
    """Write `config.yaml`, without the options that name a user."""
    saved_config = {name: value for name, value in config.items() if name not in PERSONAL_OPTIONS}
    write_text(directory / CONFIG_FILE, [yaml.safe_dump(saved_config, sort_keys=False)])


def locate_configured_cache(directory: Path, config: Mapping[str, Any]) -> list[Path]:
    """Return the existing caches that the `cache` option of a saved config can refer to.

    Args:
        directory: The output directory.
        config: The content of its `config.yaml`.

    Returns:
        Absolute paths. A relative option is resolved in the current working directory, and in the one that
        the saved `output_dir` implies.
    """
    if not config.get("cache"):
        return []
    working_directories = [Path.cwd(), find_working_directory(directory, config) or Path.cwd()]
    paths = dict.fromkeys((parent / config["cache"]).resolve() for parent in working_directories)
    return [path for path in paths if (path / CACHE_FORMAT_FILE).exists()]


class OutputDirectory:
    """The directory that a command writes to. All ranks share the cache; only rank 0 writes the outputs.

    Args:
        path: The directory, which is created if necessary.
        command: The command name. A directory belongs to one command.
        config: The option values to save in `config.yaml`. Its `cache` entry relocates the cache.

    Attributes:
        model: The path of the final model.
        cache: The run's result cache.
        provenance: The users that each task derives from, which `save_rows` stores with the rows.

    Raises:
        InputError: If `path` is in use, or has another command's run, a run in another format, or unrelated
            files that a run could overwrite.
    """

    def __init__(self, path: str | Path, command: str, config: dict[str, Any]) -> None:
        self.path = Path(path)
        self.command = command
        self.model = self.path / MODEL_DIRECTORY
        self.provenance = Provenance()
        self._row_counts: dict[str, int] = {}
        self._read_existing_run()  # Rejects an unrelated directory before a lock file is created in it.
        self._lock = DirectoryLock(self.path, command)
        self._record_run(config.get("cache"))
        self.cache = ResultCache(config.get("cache") or self.path / CACHE_DIRECTORY, progress=True)
        self._unsaved_config: dict[str, Any] | None = config
        self._deferred_writes: list[Callable[[], None]] = []

    def defer_write(self, write_outputs: Callable[[], None]) -> None:
        """Call `write_outputs` before the next output, so that it alone does not replace a finished run."""
        self._deferred_writes.append(write_outputs)

    def save_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write `rows` to the JSONL file `name`, on rank 0, except those of forgotten users."""
        if is_main_process():
            write_jsonl(self._prepare_write(name), self._annotate_and_count(name, rows))

    def save_text(self, name: str, text: str) -> None:
        """Write `text` to the file `name`, on rank 0."""
        if is_main_process():
            write_text(self._prepare_write(name), [text])

    def save_results(self, results: Mapping[str, object]) -> dict[str, Any]:
        """Write `results.json`, on rank 0.

        Args:
            results: The JSON values to save.

        Returns:
            The file's content: the format version, the command name, `results` and the row counts.
        """
        content = {"format": RUN_FORMAT_VERSION, "command": self.command, **results}
        content[ROW_COUNTS_KEY] = self._row_counts
        if is_main_process():
            write_json(self._prepare_write(RESULTS_FILE), content)
        return content

    def save_reward(self, reward: object, checklist_reward: object) -> None:
        """Write a reward and the writer of its profiles to `reward/`, on rank 0."""
        if not is_main_process():
            return
        directory = self._prepare_write(REWARD_DIRECTORY)
        if not (directory / layout.MANIFEST_FILE).exists():
            shutil.rmtree(directory, ignore_errors=True)  # An interrupted run left it.
        save_reward(reward, directory, checklist_reward, ForgottenUsers.load(self.path))

    def replace_model(self, source: Path, destination: Path) -> None:
        """Move a saved model to its final path.

        Args:
            source: The directory of the completely saved model.
            destination: Its final path. A model that is already there moves to `earlier-models/`.
        """
        if destination.exists():
            backup_directory = self.path / EARLIER_MODELS_DIRECTORY
            backup_directory.mkdir(exist_ok=True)
            backup_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
            destination.rename(backup_directory / backup_name)
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)

    def _annotate_and_count(self, name: str, rows: Iterable[Mapping[str, Any]]) -> Iterator[object]:
        self._row_counts[name] = 0
        forgotten_users = ForgottenUsers.load(self.path)
        for row in rows:
            if row.get("user_id") in forgotten_users:  # A saved reward or a rerun can still have the user.
                continue
            self._row_counts[name] += 1
            yield self.provenance.annotate_row(row)

    def _read_existing_run(self) -> RunRecord | None:
        """Return the directory's run, which must be of this command, or None if the directory is new."""
        # List the outputs before testing for `run.json`: another rank may be writing both concurrently.
        existing_names = []
        for name in (*FILE_NAMES, *DIRECTORY_NAMES):
            path = self.path / name
            if name != CACHE_DIRECTORY and (path.is_file() or any(path.glob("*"))):
                existing_names.append(name)
        if not (self.path / RUN_FILE).exists():
            if existing_names:
                raise InputError(
                    f"{self.path} contains `{existing_names[0]}`, which a run could replace. "
                    "Choose another --output_dir."
                )
            return None
        record = read_run_file(self.path)
        if record.command != self.command:
            raise InputError(
                f"{self.path} contains a run of `{record.command}`. Choose another --output_dir."
            )
        return record

    def _record_run(self, shared_cache: str | None) -> None:
        """Write `run.json`, with the cache's location, before any result is written to that cache."""
        previous_record = self._read_existing_run()
        caches = []
        if previous_record is not None and previous_record.caches is not None:
            caches += previous_record.caches
        elif (self.path / CONFIG_FILE).exists():
            caches += locate_configured_cache(self.path, read_config(self.path))
        if shared_cache:
            caches.append(Path(shared_cache).resolve())
        caches = list(dict.fromkeys(caches))
        if previous_record != RunRecord(self.command, caches):
            content = {
                "format": RUN_FORMAT_VERSION,
                "command": self.command,
                "caches": list(map(str, caches)),
            }
            write_json(self.path / RUN_FILE, content)

    def _prepare_write(self, name: str) -> Path:
        """Return the path of an output file. The first call replaces the previous run's config and results.

        Deferring that until there is an output leaves a finished run intact when a rerun fails early.
        """
        if self._unsaved_config is not None:
            for stale_name in (RESULTS_FILE, *REPORT_FILES):
                (self.path / stale_name).unlink(missing_ok=True)
            write_config(self.path, self._unsaved_config)
            self._unsaved_config = None
        while self._deferred_writes:
            self._deferred_writes.pop()()
        return self.path / name
