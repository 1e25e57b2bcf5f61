"""`personal-align forget`: delete a user's data from a run's files and caches."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

from alignment.config.arguments import define_option
from alignment.report.console import print_table, print_text
from alignment.report.tables import Table
from alignment.storage.output_directory import MODEL_DIRECTORY, ROUNDS_DIRECTORY, RUN_FILE, read_run_file
from alignment.storage.user_deletion import DeletionResult
from alignment.update.lineage_deletion import delete_user_from_lineage, format_forget_command, readmit_user
from reward.errors import InputError
from reward.saving.layout import PARTS_DIRECTORY, REWARD_DIRECTORY


@dataclass
class DeletionArguments:
    """The user to delete, and the directory to delete them from."""

    user: str = define_option(MISSING, "The `user_id` to delete.")
    output_dir: str = define_option(
        MISSING, "A saved reward, or a run. The runs that updates link to it are included."
    )
    even_if_absent: bool = define_option(False, "Clear the caches even if no file references the user.")
    cache: str | None = define_option(None, "The run's cache, if it has moved or the run did not record it.")
    readmit: bool = define_option(False, "Delete nothing, and accept a forgotten user's feedback again.")


@dataclass(frozen=True)
class ForgetOptions:
    """The argument groups of `forget`."""

    user_deletion: DeletionArguments


def run(argv: Sequence[str]) -> dict[str, int]:
    """Delete a user's data, and print what was deleted.

    Args:
        argv: The command's flags.

    Returns:
        The number of rows deleted from `--output_dir`, by file name.

    Raises:
        InputError: If `--output_dir` has no run or is in use, no file references the user, or a file or a
            linked run still has the user's data.
    """
    args = _parse_options(argv).user_deletion
    user_id = args.user.strip()
    if not user_id:
        raise InputError("--user is empty. Pass the `user_id` to delete.")
    directory = Path(args.output_dir)
    if args.readmit:
        _readmit_user(directory, user_id)
        return {}
    extra_caches = [Path(args.cache)] if args.cache else []
    deletion = delete_user_from_lineage(directory, user_id, args.even_if_absent, extra_caches)

    _print_result("Rows removed", deletion.result)
    for linked_run, result in deletion.linked_results.items():
        _print_result(f"Rows removed from the linked run {linked_run}", result)
    for unlinked_run in deletion.unlinked_runs:
        print_text(
            f"{unlinked_run} has this user too. It was not changed, because it does not link back to this "
            f"run. If it belongs to this lineage, run `{format_forget_command(unlinked_run)}`."
        )
    if notice := _describe_weights(directory):
        print_text(f"\n{notice}")
    if deletion.failures:
        raise InputError(deletion.describe_failures())
    return deletion.result.deleted_row_counts


def _readmit_user(directory: Path, user_id: str) -> None:
    changed_directories, unlinked_runs = readmit_user(directory, user_id)
    for path in changed_directories:
        print_text(f"{path} accepts this user's feedback again.")
    for path in unlinked_runs:
        print_text(f"{path} still records the deletion. Run `{format_forget_command(path)} --readmit`.")


def _print_result(title: str, result: DeletionResult) -> None:
    rows = [(name, f"{row_count:,}") for name, row_count in result.deleted_row_counts.items()]
    print_table(Table(title, ["file", "rows"], rows))
    for path in result.missing_caches:
        print_text(f"The cache {path} does not exist. If it has moved, add --cache PATH --even_if_absent.")
    for path, line_count in result.damaged_line_counts.items():
        print_text(f"{path} had {line_count} damaged lines, which were deleted.")


def _describe_weights(directory: Path) -> str | None:
    """Return a notice about the trained weights in `directory`, or None if it has none."""
    is_run = (directory / RUN_FILE).exists()
    if is_run and any((directory / name).exists() for name in (MODEL_DIRECTORY, ROUNDS_DIRECTORY)):
        command = read_run_file(directory).command
        if command in ("dpo", "grpo"):
            return (
                "Trained weights still reflect this user. "
                "The next `update` retrains the base model without them."
            )
        return f"Trained weights still reflect this user. Run `{command}` again without their data."
    reward_directory = directory / REWARD_DIRECTORY if is_run else directory
    if any((reward_directory / PARTS_DIRECTORY).rglob("*.safetensors")):
        return "The reward's fusion weights reflect this user if it was fitted to their votes. Fit it again."
    return None


def _parse_options(argv: Sequence[str]) -> ForgetOptions:
    """Parse with plain argparse: this command has no preset, no config file and no TRL options."""
    parser = argparse.ArgumentParser(
        prog="personal-align forget", description=__doc__, allow_abbrev=False, add_help=False
    )
    parser.add_argument("-h", "--help", "--help_all", action="help", help="Show this message.")
    group = parser.add_argument_group("User deletion")
    for field in fields(DeletionArguments):
        flag = f"--{field.name}"
        if field.default is False:
            group.add_argument(flag, action="store_true", help=field.metadata["help"])
        else:
            group.add_argument(flag, required=field.default is MISSING, help=field.metadata["help"])
    return ForgetOptions(DeletionArguments(**vars(parser.parse_args(argv))))
