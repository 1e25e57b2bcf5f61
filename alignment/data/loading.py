"""Loading, validation and splitting of a command's data, which happen before any model loads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from alignment import sample
from alignment.config.arguments import DataArguments, HeldOutArguments
from reward.chat import get_prompt_key
from reward.data import (
    Feedback,
    Preference,
    Query,
    Response,
    list_user_ids,
    load_queries,
    split_by_prompt,
    split_by_time,
    split_by_user,
)
from reward.data.conversations import list_conversation_keys
from reward.data.loading import collect_feedback, stream_feedback
from reward.data.reactions import ParsedItem
from reward.data.records import get_personalization, is_profile, select_preferences
from reward.data.rows import normalize_column_name
from reward.data.sources import read_column_names
from reward.data.statistics import KIND_VOTE, DatasetStatistics
from reward.errors import InputError
from reward.hashing import compute_hash
from reward.storage.forgotten_users import ForgottenUsers

FORGOTTEN_COUNT = "records_of_forgotten_users"


@dataclass
class CommandData:
    """The data of one command.

    Attributes:
        feedback: The feedback of every kind that profiles may be written from.
        counts: Statistics by label, which account for every input row. Commands add entries. They are saved
            under `data` in `results.json`.
        train: The training prompts.
        held_out: The evaluation prompts.
        references: The reference responses of each prompt in `held_out`.
        logged_queries: The prompt of every turn of a chat log, with or without feedback.
        unsplit: The same data before any of it was held out. None if nothing was.
        forgotten_users: The users whom `remove_forgotten_users` removed, and who stay out of later files.
    """

    feedback: list[Feedback]
    counts: dict[str, Any]
    train: list[Query] = field(default_factory=list)
    held_out: list[Query] = field(default_factory=list)
    references: list[list[str]] = field(default_factory=list)
    logged_queries: list[Query] = field(default_factory=list)
    unsplit: CommandData | None = None
    forgotten_users: ForgottenUsers = field(default_factory=ForgottenUsers)

    @property
    def history(self) -> list[Preference]:
        """The pairs among `feedback`, as a new list."""
        return select_preferences(self.feedback)

    def filter_forgotten_rows[Q: Query](self, rows: Sequence[Q]) -> list[Q]:
        """Return the rows that do not belong to `forgotten_users`, and add the others to `counts`."""
        if not self.forgotten_users:
            return list(rows)
        user_ids = self.forgotten_users.select_members(row.user_id for row in rows)
        kept_rows = [row for row in rows if row.user_id not in user_ids]
        self.counts[FORGOTTEN_COUNT] = self.counts.get(FORGOTTEN_COUNT, 0) + len(rows) - len(kept_rows)
        return kept_rows


def parse_column_mapping(data_args: DataArguments) -> dict[str, str]:
    """Parse `--columns`.

    Args:
        data_args: The data options.

    Returns:
        The dataset's column name for each field name.

    Raises:
        InputError: If an entry does not have the form FIELD=COLUMN.
    """
    mapping = {}
    for entry in data_args.columns:
        field_name, _, column_name = entry.partition("=")
        if not field_name or not column_name:
            raise InputError(f"--columns: expected FIELD=COLUMN, such as prompt=question, got {entry!r}.")
        mapping[field_name] = column_name
    return mapping


def stream_data(data_args: DataArguments, prompt_paths: Sequence[str | None] = ()) -> Iterator[ParsedItem]:
    """Parse `--data`, or the packaged sample, lazily.

    Args:
        data_args: The data options.
        prompt_paths: The command's other files. An entry of `--columns` may match one of them instead.

    Returns:
        The items of `stream_feedback`.

    Raises:
        InputError: If `--columns` or a file in `prompt_paths` is invalid.
    """
    mapping = parse_column_mapping(data_args)
    if not data_args.data:
        return stream_feedback(sample.VOTES)
    other_columns: set[str] = set()
    for path in prompt_paths:
        if path and mapping:
            other_columns |= read_column_names(path)
    optional_columns = [
        name for name, column in mapping.items() if normalize_column_name(column) in other_columns
    ]
    optional_columns.append("response")  # It may be a column of `--responses`.
    return stream_feedback(
        data_args.data, mapping, skip_bad_rows=data_args.skip_bad_rows, optional_columns=optional_columns
    )


def load_votes(
    data_args: DataArguments, require_users: bool = False, prompt_paths: Sequence[str | None] = ()
) -> CommandData:
    """Load `--data`, or the packaged sample, and apply `--max_users`.

    Args:
        data_args: The data options.
        require_users: Whether the data must have user IDs.
        prompt_paths: The command's other files (see `stream_data`).

    Returns:
        The feedback and its statistics, with no training or held-out prompts.

    Raises:
        InputError: If the data is invalid, or `require_users` is true and no row has a `user_id`, a
            `profile`, a `history` or a `checklist`.
    """
    source = data_args.data or sample.VOTES
    votes = collect_feedback(source, stream_data(data_args, prompt_paths))
    user_ids = set(list_user_ids(votes, data_args.max_users))
    has_columns = any(query.columns for query in chain(votes, votes.logged_queries))
    if require_users and not user_ids and not has_columns:
        raise InputError(
            f"{source}: no row has a `user_id`, which personalization requires. "
            "If the column has another name, pass --columns user_id=NAME."
        )
    feedback = list(votes)
    logged_queries = votes.logged_queries
    if data_args.max_users and user_ids:
        feedback = [record for record in votes if record.user_id in user_ids]
        logged_queries = [query for query in logged_queries if query.user_id in user_ids]
    statistics = DatasetStatistics(feedback)
    counts: dict[str, Any] = {
        **statistics.to_dict(),
        "skipped_rows": dict(votes.skipped),
        "votes_beyond_max_users": len(votes) - len(feedback),
    }
    other_kinds = {kind: count for kind, count in statistics.kinds.items() if kind != KIND_VOTE}
    if other_kinds:
        counts["other_feedback"] = other_kinds
    return CommandData(feedback, counts, logged_queries=logged_queries)


def filter_known_users[Q: Query](
    rows: Sequence[Q], source: str, inputs: CommandData, data_args: DataArguments
) -> list[Q]:
    """Check the user IDs of a second file against the votes, and apply `--max_users` to its rows.

    Args:
        rows: The file's rows.
        source: The file's name, for the error message.
        inputs: The loaded votes. The number of dropped rows is added to `inputs.counts`.
        data_args: The data options.

    Returns:
        All rows or, with `--max_users`, the rows of the selected users and those with their own
        `profile`, `history` or `checklist`. The rows of forgotten users are left out.

    Raises:
        InputError: If no row belongs to a user who has feedback, or has one of those columns.
    """
    rows = inputs.filter_forgotten_rows(rows)
    user_ids = {vote.user_id for vote in inputs.feedback if vote.user_id is not None}
    matching_rows = [row for row in rows if row.user_id in user_ids or get_personalization(row)]
    if not matching_rows:
        raise InputError(
            f"{source}: no `user_id` matches any of the {len(user_ids)} users with votes. "
            "Check that both files have that column and use the same ID format."
        )
    if not data_args.max_users:
        return list(rows)
    inputs.counts.setdefault("rows_beyond_max_users", 0)
    inputs.counts["rows_beyond_max_users"] += len(rows) - len(matching_rows)
    return matching_rows


def load_inference_inputs(
    data_args: DataArguments, prompts_path: str | None
) -> tuple[CommandData, list[Query]]:
    """Load the votes, and the prompts to generate completions for.

    Args:
        data_args: The data options.
        prompts_path: The value of `--prompts`.

    Returns:
        The votes, and the prompts: those in `prompts_path`, in order, or else the distinct voted prompts.

    Raises:
        InputError: If a file is invalid or its user IDs are missing or unknown.
    """
    inputs = load_votes(data_args, require_users=True, prompt_paths=[prompts_path])
    queries = _load_prompt_file(prompts_path, sample.PROMPTS, inputs, data_args)
    if not queries:
        queries = deduplicate_queries([*inputs.feedback, *inputs.logged_queries])
    inputs.counts["prompts_to_answer"] = len(queries)
    return inputs, queries


def load_training_inputs(
    data_args: DataArguments, prompts_path: str | None, held_out_args: HeldOutArguments | None = None
) -> CommandData:
    """Load the votes, and split the voted and unvoted prompts into training and held-out sets.

    Args:
        data_args: The data options.
        prompts_path: The value of `--prompts`.
        held_out_args: The options of the held-out set. If None, every prompt is a training prompt.

    Returns:
        The votes, the training prompts, and the held-out prompts with their references.

    Raises:
        InputError: If a file is invalid, its user IDs are missing or unknown, or the split leaves no
            training data.
    """
    eval_path = held_out_args.eval_prompts if held_out_args else None
    inputs = load_votes(data_args, require_users=True, prompt_paths=[prompts_path, eval_path])
    unvoted_queries = _load_prompt_file(prompts_path, sample.PROMPTS, inputs, data_args)
    inputs.train = deduplicate_queries([*inputs.feedback, *inputs.logged_queries, *unvoted_queries])
    if held_out_args:
        eval_queries = _load_prompt_file(eval_path, sample.HELD_OUT, inputs, data_args)
        column = parse_column_mapping(data_args).get("reference")
        if column and eval_path and not any(isinstance(query, Response) for query in eval_queries):
            raise InputError(f"{eval_path}: --columns reference={column} matches no column with text.")
        _build_held_out_set(inputs, eval_queries, held_out_args)
    inputs.counts["training_prompts"] = len(inputs.train)
    return inputs


def hash_query(query: Query) -> str:
    return compute_hash(query.user_id, query.prompt)


def deduplicate_queries(rows: Iterable[Query]) -> list[Query]:
    """Return the distinct combinations of user, prompt and personalization columns, ordered by hash."""
    queries_by_key = {}
    for row in rows:
        if not is_profile(row):
            column_texts = [f"{name}={value!r}" for name, value in get_personalization(row).items()]
            key = (hash_query(row), *column_texts)
            queries_by_key[key] = Query(row.user_id, row.prompt, columns=row.columns)
    return [queries_by_key[key] for key in sorted(queries_by_key)]


def _load_prompt_file(
    path: str | None, sample_path: str, inputs: CommandData, data_args: DataArguments
) -> list[Query]:
    """Load the prompts in `path`. `sample_path` is the default when the votes are the packaged sample."""
    if not path and data_args.data:
        return []
    path = path or sample_path
    queries = load_queries(path, parse_column_mapping(data_args))
    return filter_known_users(queries, path, inputs, data_args)


def collect_references(eval_queries: Sequence[Query], votes: Sequence[Preference]) -> dict[str, list[str]]:
    """Return, by query hash, the `reference` values and the responses a user chose and never rejected."""
    references: dict[str, list[str]] = {}
    for query in eval_queries:
        if isinstance(query, Response):
            references.setdefault(hash_query(query), []).append(query.response)
    rejected_responses = {(vote.user_id, vote.rejected) for vote in votes}
    for vote in votes:
        if (vote.user_id, vote.chosen) not in rejected_responses:
            references.setdefault(hash_query(vote), []).append(vote.chosen)
    return {key: list(dict.fromkeys(texts)) for key, texts in references.items()}


def _split_off_held_out(
    inputs: CommandData, eval_queries: Sequence[Query], args: HeldOutArguments
) -> Sequence[Query]:
    """Select the held-out rows, and remove them from `inputs.train` and `inputs.feedback`."""
    held_out: Sequence[Query]
    if eval_queries:
        held_out = eval_queries
    elif args.split == "user":
        # Held-out users are not trained on, but their votes remain in the history for their profiles.
        inputs.train, held_out = split_by_user(inputs.train, args.held_out)
        return held_out
    elif args.split == "time":
        _, held_out = split_by_time(inputs.feedback, args.held_out)
    else:
        _, held_out = split_by_prompt(inputs.train, args.held_out)
    return _remove_conversations(inputs, held_out)


def _remove_conversations(inputs: CommandData, held_out: Sequence[Query]) -> list[Query]:
    """Remove every turn of the `held_out` conversations from `inputs`, and return the turns to evaluate."""
    keys = iter(list_conversation_keys([*held_out, *inputs.train, *inputs.feedback]))
    held_out_keys = set()
    evaluated_turns = []
    for query in held_out:
        key = next(keys)
        held_out_keys.add(key)
        # An opening greeting is also a training prompt of other conversations.
        if key == get_prompt_key(query.prompt):
            evaluated_turns.append(query)
    if len(evaluated_turns) < len(held_out):
        inputs.counts["held_out_greetings_skipped"] = len(held_out) - len(evaluated_turns)
    inputs.train = [query for query in inputs.train if next(keys) not in held_out_keys]
    inputs.feedback = [record for record in inputs.feedback if next(keys) not in held_out_keys]
    return evaluated_turns


def _build_held_out_set(inputs: CommandData, eval_queries: Sequence[Query], args: HeldOutArguments) -> None:
    """Set the held-out prompts, their references and their counts in `inputs`."""
    inputs.unsplit = CommandData(list(inputs.feedback), {}, list(inputs.train))
    references = collect_references(eval_queries, inputs.history)
    held_out = deduplicate_queries(_split_off_held_out(inputs, eval_queries, args))
    if not inputs.train or not (inputs.feedback or any(map(get_personalization, inputs.train))):
        option = "--eval_prompts" if eval_queries else f"--held_out {args.held_out}"
        raise InputError(f"{option} leaves no votes to train on. Hold out fewer prompts, or add votes.")
    inputs.held_out = held_out[: args.max_eval_prompts]
    inputs.references = [references.get(hash_query(query), []) for query in inputs.held_out]
    inputs.counts["held_out_prompts"] = len(inputs.held_out)
    inputs.counts["held_out_beyond_max_eval_prompts"] = len(held_out) - len(inputs.held_out)
    inputs.counts["held_out_votes"] = inputs.counts["votes"] - len(inputs.history)
