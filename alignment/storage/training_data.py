"""All feedback and prompts of a training run, which serving and the next update read."""

from pathlib import Path

from alignment.data.loading import CommandData, deduplicate_queries, hash_query
from alignment.storage.output_directory import (
    FEEDBACK_FILE,
    HELD_OUT_FILE,
    QUERIES_FILE,
    TRAINED_ON_FILE,
    OutputDirectory,
)
from alignment.storage.run_files import read_table
from reward.data import Query
from reward.saving.released_run import recover_feedback
from reward.saving.stored_feedback import load_optional_feedback


def save_training_data(output: OutputDirectory, data: CommandData) -> None:
    """Write the `feedback` and the `train` prompts of `data`, from which nothing is held out yet."""
    output.save_rows(FEEDBACK_FILE, (record.to_dict() for record in data.feedback))
    rows = []
    for query in data.train:
        rows.append({**query.to_dict(), "columns": dict(query.columns)} if query.columns else query.to_dict())
    output.save_rows(QUERIES_FILE, rows)


def read_training_data(directory: Path) -> CommandData:
    """Read what `save_training_data` wrote or, for a run of release 0.1, what can be recovered of it.

    Raises:
        InputError: If a file is damaged.
    """
    if (directory / FEEDBACK_FILE).exists():
        feedback = load_optional_feedback(read_table(directory, FEEDBACK_FILE))
        rows = read_table(directory, QUERIES_FILE)
    else:
        feedback = recover_feedback(directory, include_held_out=True)
        rows = read_table(directory, TRAINED_ON_FILE)
    queries = [Query(row["user_id"], row["prompt"], columns=row.get("columns", {})) for row in rows]
    # The held-out prompts may have come from a file of their own.
    known_hashes = set(map(hash_query, queries))
    for row in read_table(directory, HELD_OUT_FILE):
        query = Query(row["user_id"], row["prompt"])
        if hash_query(query) not in known_hashes:
            queries.append(query)
    return CommandData(list(feedback), {}, deduplicate_queries(queries))
