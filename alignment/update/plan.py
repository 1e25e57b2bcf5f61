"""Decides what an update trains on, starts from and is compared with, before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment.config.arguments import UpdateArguments
from alignment.config.parser import CommandConfig
from alignment.data.forgotten import remove_forgotten_users
from alignment.data.loading import CommandData, hash_query, parse_column_mapping
from alignment.evaluation.lineage import TrainedOnRow, load_trained_on_rows
from alignment.storage.output_directory import CACHE_DIRECTORY, HELD_OUT_FILE, MODEL_DIRECTORY
from alignment.storage.run_files import read_table
from alignment.storage.training_data import read_training_data
from alignment.update.held_out import UpdateSplitter
from alignment.update.lineage import Lineage, StartingPoint, list_existing_ancestors
from alignment.update.merging import CorrectionRow
from alignment.update.new_data import MergedData, merge_new_data
from alignment.update.previous_run import FinishedRun
from reward.chat import get_prompt_key
from reward.data import Feedback, Query, load_queries
from reward.data.history import sample_population
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.saving.released_run import read_population
from reward.storage.forgotten_users import ForgottenUsers
from reward.storage.run_config import read_resolved_config, resolve_name


@dataclass(frozen=True)
class UpdatePlan:
    """An update.

    Attributes:
        inputs: The history, the prompts to train on, and the held-out prompts.
        previous_run: The run that the update continues.
        baseline_run: The run whose policy the new one is compared with.
        lineage: The new run's lineage.
        start_reason: Why training starts where it does, for the console.
        inherited_rows: The rows that the initial weights were trained on.
        population: The population sample, or None to draw a new one.
        corrections: The content of `corrections.jsonl`.
        forgotten_users: The users who were deleted from any run of the lineage.
        previous_cache: The previous run's cache directory.
        has_clean_cache: Whether that cache is free of forgotten users' text.
    """

    inputs: CommandData
    previous_run: Path
    baseline_run: Path
    lineage: Lineage
    start_reason: str
    inherited_rows: list[TrainedOnRow]
    population: list[Feedback] | None
    corrections: list[CorrectionRow]
    forgotten_users: ForgottenUsers
    previous_cache: Path
    has_clean_cache: bool

    @property
    def baseline_model(self) -> Path:
        """The weights of the baseline."""
        return self.baseline_run / MODEL_DIRECTORY

    def list_trained_on_rows(self) -> list[TrainedOnRow]:
        """Return the content of the new run's `trained_on.jsonl`."""
        rows = {}
        for row in self.inherited_rows:
            inherited_row = TrainedOnRow(user_id=row["user_id"], prompt=row["prompt"], inherited=True)
            rows[compute_hash(row["user_id"], row["prompt"])] = inherited_row
        for query in self.inputs.train:
            rows[hash_query(query)] = TrainedOnRow(user_id=query.user_id, prompt=query.prompt)
        return list(rows.values())


def plan_update(config: CommandConfig[Any], prompts_path: str | None) -> UpdatePlan:
    """Load and split the data of an update.

    Args:
        config: The options of `dpo` or `grpo`, with `--previous_run`.
        prompts_path: The value of `--prompts`.

    Returns:
        The plan.

    Raises:
        InputError: If the previous run or a file is invalid, or there is nothing to train or to evaluate on.
    """
    options = config.options
    previous = FinishedRun.open(options.update.previous_run)
    baseline = previous.find_accepted_run()
    output_directory = Path(config.resolved["output_dir"]).resolve()
    if output_directory in (previous.path, baseline.path):
        raise InputError(
            f"--output_dir {config.resolved['output_dir']} has the policy that the update is compared with, "
            "or its data. Choose a new directory."
        )
    run_directories = [previous.path, *list_existing_ancestors(previous.path, previous.lineage)]
    forgotten_users = ForgottenUsers.load(output_directory, *run_directories)

    earlier = read_training_data(previous.path)
    has_forgotten_data = remove_forgotten_users(earlier, forgotten_users) > 0
    merged = merge_new_data(earlier, run_directories, options.data, prompts_path, forgotten_users)
    trained_rows = load_trained_on_rows(str(baseline.path))
    inputs = _split_data(merged.data, earlier, previous.path, trained_rows, options, forgotten_users)

    forgotten_ids = forgotten_users.select_members(row["user_id"] for row in trained_rows)
    has_forgotten_weights = has_forgotten_data or bool(forgotten_ids) or _has_lost_user(baseline)
    start, start_reason = _select_start(options.update, config, baseline, has_forgotten_weights)
    inherited_rows = []
    if start == "previous":
        inherited_rows = [row for row in trained_rows if row["user_id"] not in forgotten_ids]
        inputs.train = _select_changed_queries(inputs.train, inherited_rows, merged)
    inputs.counts["training_prompts"] = len(inputs.train)

    lineage = Lineage(
        ancestors=previous.list_lineage_entries(output_directory),
        baseline=baseline.describe_as_ancestor(output_directory),
        started_from=start,
        forgotten_users=len(forgotten_users),
        weights_reflect_forgotten_users=start == "previous" and has_forgotten_weights,
    )
    return UpdatePlan(
        inputs=inputs,
        previous_run=previous.path,
        baseline_run=baseline.path,
        lineage=lineage,
        start_reason=start_reason,
        inherited_rows=inherited_rows,
        population=_select_population(previous.path, inputs.feedback, options.reward.population_size),
        corrections=merged.corrections,
        forgotten_users=forgotten_users,
        previous_cache=Path(
            read_resolved_config(previous.path).get("cache") or previous.path / CACHE_DIRECTORY
        ),
        has_clean_cache=not has_forgotten_data,
    )


def _split_data(
    data: CommandData,
    earlier: CommandData,
    previous_run: Path,
    trained_rows: Sequence[TrainedOnRow],
    options: Any,
    forgotten_users: ForgottenUsers,
) -> CommandData:
    eval_queries: list[Query] = []
    if options.held_out.eval_prompts:
        eval_queries = load_queries(options.held_out.eval_prompts, parse_column_mapping(options.data))
        eval_queries = [query for query in eval_queries if query.user_id not in forgotten_users]
    earlier_held_out = [
        Query(row["user_id"], row["prompt"]) for row in read_table(previous_run, HELD_OUT_FILE)
    ]
    earlier_keys = {get_prompt_key(query.prompt) for query in earlier.train}
    trained_keys = {get_prompt_key(row["prompt"]) for row in trained_rows}

    splitter = UpdateSplitter(data, trained_keys, options.held_out)
    inputs = splitter.split_data(earlier_keys, earlier_held_out, eval_queries)
    inputs.counts = data.counts | inputs.counts
    return inputs


def _has_lost_user(run: FinishedRun) -> bool:
    """Return whether a user whom the run's weights may reflect has been deleted from it or before it."""
    lineage = run.lineage
    has_new_deletion = len(ForgottenUsers.load(run.path)) > lineage["forgotten_users"]
    return has_new_deletion or lineage["weights_reflect_forgotten_users"]


def _select_start(
    args: UpdateArguments, config: CommandConfig[Any], baseline: FinishedRun, has_forgotten_weights: bool
) -> tuple[StartingPoint, str]:
    """Return the weights to start from, and the reason."""
    if args.start_from == "base":
        return "base", "--start_from base"
    if args.start_from == "previous":
        warning = "; its weights still reflect a forgotten user" if has_forgotten_weights else ""
        return "previous", f"--start_from previous{warning}"
    if has_forgotten_weights:
        return "base", "the previous weights reflect a forgotten user"
    baseline_config = read_resolved_config(baseline.path, ["model_name_or_path"])
    if resolve_name(config.resolved["model_name_or_path"]) != baseline_config["model_name_or_path"]:
        return "base", "--model_name_or_path has changed"
    return "previous", "only new prompts and new feedback are trained on"


def _select_changed_queries(
    queries: Sequence[Query], trained_rows: Sequence[TrainedOnRow], merged: MergedData
) -> list[Query]:
    """Select the prompts that are untrained or have new feedback. Failing that, those of changed users."""
    unchanged_hashes = {compute_hash(row["user_id"], row["prompt"]) for row in trained_rows}
    unchanged_hashes -= {hash_query(record) for record in merged.added_feedback}
    changed_queries = [query for query in queries if hash_query(query) not in unchanged_hashes]
    if not changed_queries:
        changed_user_ids = {record.user_id for record in merged.added_feedback}
        changed_queries = [query for query in queries if query.user_id in changed_user_ids]
    if not changed_queries:
        raise InputError(
            "There is nothing new to train on: the previous run already has every prompt and all feedback of "
            "--data and of serve-policy. Pass newer logs as --data, or retrain with --start_from base."
        )
    return changed_queries


def _select_population(previous_run: Path, history: Sequence[Feedback], size: int) -> list[Feedback] | None:
    """Keep the previous sample, which profiles depend on, unless it is invalid or under half of a new one."""
    population = read_population(previous_run)
    is_valid = {compute_hash(record) for record in population} <= {compute_hash(record) for record in history}
    return population if is_valid and 2 * len(population) >= len(sample_population(history, size)) else None
