"""`personal-align check`: validate a file of feedback and estimate the cost of a run, loading no weights."""

import time
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from alignment import sample
from alignment.config.arguments import (
    DataArguments,
    OutputArguments,
    PairArguments,
    PolicyArguments,
    RewardArguments,
)
from alignment.config.parser import parse_command
from alignment.data.loading import CommandData, parse_column_mapping, stream_data
from alignment.estimate.data_profile import ObservedData
from alignment.estimate.data_sample import DataSample, unwrap_record
from alignment.estimate.estimator import Launch, estimate_launch
from alignment.estimate.hardware import select_hardware
from alignment.estimate.launch_options import EstimateArguments, parse_launch_options
from alignment.report.estimate_table import build_estimate_table
from alignment.report.tables import build_counts_table
from alignment.run.context import RunContext
from alignment.run.cost_estimate import estimate_model_calls
from reward.data import Feedback, Query, list_user_ids, load_queries
from reward.data.loading import create_empty_source_error
from reward.data.reactions import ParsedItem
from reward.data.statistics import DatasetStatistics
from reward.errors import InputError

SKIP_BEYOND_MAX_USERS = "beyond --max_users"
HELP_FLAGS = frozenset({"-h", "--help", "--help_all", "--help-all"})


@dataclass(frozen=True)
class CheckOptions:
    """The argument groups that `check --help` lists. `check` takes every option of its `--command`."""

    estimate: EstimateArguments
    data: DataArguments
    reward: RewardArguments
    pairs: PairArguments
    policy: PolicyArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Report what each kind of feedback contributes, what is left out, and the cost of a command.

    Args:
        argv: The command's flags.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or a row is invalid, or no row is usable.
    """
    if not HELP_FLAGS.isdisjoint(argv):
        parse_command("check", CheckOptions, argv)
    config = parse_launch_options(argv)
    options = config.options
    if config.resolved.get("previous_run") and not options.data.data:
        raise InputError("--previous_run needs --data in `check`, which reads only the new feedback.")
    observed = _observe_data(options.data, config.resolved)
    statistics = observed.statistics
    skipped_rows = dict(statistics.skipped)
    tie_count = skipped_rows.pop("tie", 0)
    counts = {**statistics.to_dict(), "ties": tie_count, "skipped_rows": skipped_rows}
    # Without the trainer's options, the context starts no tracker.
    context = RunContext(replace(config, command="check", options=options.estimate), CommandData([], counts))

    feedback_counts = {**dict(sorted(statistics.kinds.items())), "prompts": len(statistics.query_hashes)}
    results: dict[str, object] = {"feedback": feedback_counts}
    tables = [build_counts_table(feedback_counts, "Feedback")]
    if hasattr(options, "pairs"):
        unvoted_prompt_count = observed.query_count - len(statistics.query_hashes)
        calls = estimate_model_calls(statistics, unvoted_prompt_count, options.reward, options.pairs)
        results["model_calls"] = calls
        tables.append(build_counts_table(calls, "Model calls of `dpo`, at most"))

    args = options.estimate
    hardware = select_hardware(args.gpu, needs_gpu=options.data.preset != "cpu" or args.num_gpus > 1)
    launch = Launch(config.command, options, config.resolved, hardware, args.num_gpus, args.completion_tokens)
    results["estimate"] = estimate = estimate_launch(launch, observed)
    tables.append(build_estimate_table(estimate))

    message = _summarize_usage(statistics)
    if not counts["users"]:
        message += " No row has a `user_id`: if the column has another name, pass --columns user_id=NAME."
    return context.finish(results, message, tables)


def _observe_data(data_args: DataArguments, values: dict[str, Any]) -> ObservedData:
    """Read the feedback and the files of prompts, which default to the sample's as in a run."""
    prompts_path = values["prompts"] or (None if data_args.data else sample.PROMPTS)
    eval_path = values.get("eval_prompts") or (None if data_args.data else sample.HELD_OUT)
    feedback_sample = DataSample()
    statistics = _compute_statistics(
        data_args, [values["prompts"], values.get("eval_prompts")], feedback_sample
    )
    queries = _load_queries(prompts_path, data_args, statistics)

    # `best-of-n` and `refine` answer only `--prompts`. The other commands add them to the feedback's.
    is_inference = values["command"] in ("best-of-n", "refine")
    if queries and is_inference:
        query_sample = DataSample()
        query_count = len(queries)
    else:
        query_sample = deepcopy(feedback_sample) if queries else feedback_sample
        query_count = len(statistics.query_hashes) + len(queries)
    list(query_sample.sample_items(queries))
    eval_query_count = len(_load_queries(eval_path, data_args, statistics))
    return ObservedData(
        statistics, feedback_sample, query_sample, query_count, eval_query_count, time.process_time()
    )


def _load_queries(path: str | None, data_args: DataArguments, statistics: DatasetStatistics) -> list[Query]:
    if not path:
        return []
    queries = load_queries(path, parse_column_mapping(data_args))
    return [
        query for query in queries if not data_args.max_users or query.user_id in statistics.records_by_user
    ]


def _summarize_usage(statistics: DatasetStatistics) -> str:
    message = f"Feedback records in use: {statistics.kinds.total():,}."
    if not statistics.skipped:
        return f"{message} Nothing is left out."
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in statistics.skipped.most_common())
    return f"{message} Left out: {statistics.skipped.total():,} ({reasons})."


def _compute_statistics(
    data_args: DataArguments, prompt_paths: Sequence[str | None], data_sample: DataSample
) -> DatasetStatistics:
    """Stream the feedback, unless `--max_users` requires all of it in memory to select the users."""
    items: Iterable[ParsedItem] = stream_data(data_args, prompt_paths)
    if data_args.max_users:
        items = _select_users(list(items), data_args.max_users)
    statistics = DatasetStatistics(data_sample.sample_items(items))
    if not statistics.kinds:
        raise create_empty_source_error(data_args.data or sample.VOTES, statistics.skipped)
    return statistics


def _select_users(items: list[ParsedItem], max_users: int) -> list[ParsedItem]:
    """Replace the feedback of all users but the first `max_users` with a skip reason."""
    records = [unwrap_record(item) for item in items]
    user_ids = set(list_user_ids([record for record in records if isinstance(record, Feedback)], max_users))
    selected_items = []
    for item, record in zip(items, records, strict=True):
        if isinstance(record, str) or not user_ids or record.user_id in user_ids:
            selected_items.append(item)
        elif isinstance(record, Feedback):
            selected_items.append(SKIP_BEYOND_MAX_USERS)
    return selected_items
