"""`personal-align checklists`: write users' profiles and checklists, for review and correction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignment.config.arguments import ChecklistArguments, DataArguments, OutputArguments, define_option
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import load_training_inputs
from alignment.inference.profile_export import save_profiles
from alignment.report.console import print_text
from alignment.run.context import RunContext
from alignment.scoring.factory import build_checklist_reward
from alignment.scoring.scorer import Scorer, Task
from alignment.storage.output_directory import CHECKLISTS_FILE
from reward.chat import format_transcript
from reward.errors import InputError


@dataclass
class SelectionArguments:
    """The prompts and the user to write checklists for."""

    prompts: str | None = define_option(None, "Additional prompts without votes: rows of user_id, prompt.")
    user: str | None = define_option(None, "Write only the checklists of this `user_id`, and print them.")


@dataclass(frozen=True)
class ChecklistsOptions:
    """The argument groups of `checklists`."""

    data: DataArguments
    checklist: ChecklistArguments
    selection: SelectionArguments
    output: OutputArguments


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Save a checklist for each (user, prompt) pair, and the users' profiles.

    Args:
        argv: The command's flags.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or a row is invalid, or `--user` matches no row.
    """
    config = parse_command("checklists", ChecklistsOptions, argv)
    options = config.options
    user_id = options.selection.user
    inputs = load_training_inputs(options.data, options.selection.prompts)
    apply_deletion_record(inputs, options.output.output_dir)
    queries = [query for query in inputs.train if user_id is None or query.user_id == user_id]
    if not queries:
        raise InputError("--user: no row has that `user_id`. Pass an ID from --data or --prompts.")
    context = RunContext(config, inputs)
    reward = build_checklist_reward(options.checklist, inputs.feedback, context.cache)
    scorer = Scorer(reward, resources=context.resources)

    tasks = [task for task in scorer.build_tasks(queries) if task is not None]
    context.output.save_rows(CHECKLISTS_FILE, (task.to_row() for task in tasks))
    if user_id is None:
        save_profiles(scorer, context.output)
    else:
        for task in tasks:
            _print_checklist(task)

    path = context.output.path / CHECKLISTS_FILE
    return context.finish({}, f"The checklists are in {path}. Correct them with --overrides.")


def _print_checklist(task: Task) -> None:
    print_text(f"\nQuery: {format_transcript(task.query.prompt)}\nProfile: {task.profile}")
    for criterion in task.checklist.criteria:
        prefix = "Avoid: " if criterion.avoid else ""
        print_text(f"  {criterion.label:9}  {prefix}{criterion.criterion}  ({criterion.evidence})")
