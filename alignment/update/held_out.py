"""Splits an update's data, so that neither policy has trained on the held-out prompts."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, zip_longest

from alignment.config.arguments import HeldOutArguments
from alignment.data.loading import CommandData, collect_references, deduplicate_queries, hash_query
from reward.chat import get_prompt_key
from reward.data import Query, Statement
from reward.data.chronology import get_sort_time
from reward.data.conversations import list_conversation_keys
from reward.errors import InputError
from reward.hashing import compute_hash


class UpdateSplitter:
    """Holds out whole conversations.

    Their pairs and ratings are withheld from the history. What a user stated in them is not, so a comment
    that already changed their answers stays in their profile. No prompt's history has its own feedback.

    Args:
        data: All feedback and prompts.
        trained_keys: The prompt keys that the previous policy was trained on.
        args: The options of the held-out set.
    """

    def __init__(self, data: CommandData, trained_keys: Collection[str], args: HeldOutArguments) -> None:
        self._data = data
        self._trained_keys = trained_keys
        self._args = args
        keys = list_conversation_keys([*data.train, *data.feedback])
        self._query_keys = keys[: len(data.train)]
        # None for a record that is never withheld.
        self._feedback_keys: list[str | None] = []
        self._latest_times: dict[str | None, float] = {}
        for record, key in zip(data.feedback, keys[len(data.train) :], strict=True):
            self._feedback_keys.append(None if isinstance(record, Statement) else key)
            time = get_sort_time(record)
            self._latest_times[key] = max(time, self._latest_times.get(key, time))

    def split_data(
        self, earlier_keys: Collection[str], earlier_held_out: Iterable[Query], eval_queries: Sequence[Query]
    ) -> CommandData:
        """Return the history, every prompt that may be trained on, and the held-out prompts.

        Args:
            earlier_keys: The prompt keys of the previous run's data.
            earlier_held_out: The previous run's held-out prompts. They alternate with a share of the new
                ones, up to `max_eval_prompts`, so the users who are absent from the new logs are tested too.
            eval_queries: The rows of `--eval_prompts`, which replace that selection if there are any.

        Raises:
            InputError: If no prompt can be held out.
        """
        queries_by_key: dict[str, list[Query]] = {}
        for query in deduplicate_queries(eval_queries or self._data.train):
            key = get_prompt_key(query.prompt)
            if key not in self._trained_keys:
                queries_by_key.setdefault(key, []).append(query)
        if eval_queries:
            keys = self._keep_every_user(queries_by_key)
        else:
            keys = self._select_keys(queries_by_key, earlier_keys, earlier_held_out)
        held_out = list(chain.from_iterable(queries_by_key[key] for key in keys))
        if not held_out:
            raise InputError(
                "There is no prompt to compare the policies on: each was trained on, or has a user's only "
                "feedback. Add logs with new prompts, or pass unseen ones as --eval_prompts."
            )

        inputs = self._remove_conversations(set(keys))
        inputs.held_out = held_out[: self._args.max_eval_prompts]
        references = collect_references(eval_queries, self._data.history)
        inputs.references = [references.get(hash_query(query), []) for query in inputs.held_out]
        inputs.counts = {
            "held_out_prompts": len(inputs.held_out),
            "held_out_beyond_max_eval_prompts": len(held_out) - len(inputs.held_out),
            "held_out_votes": len(self._data.history) - len(inputs.history),
        }
        if eval_queries:
            inputs.counts["unusable_eval_prompts"] = len(deduplicate_queries(eval_queries)) - len(held_out)
        return inputs

    def _select_keys(
        self,
        queries_by_key: dict[str, list[Query]],
        earlier_keys: Collection[str],
        earlier_held_out: Iterable[Query],
    ) -> list[str]:
        # The key of a greeting that its user continued is not that of a conversation.
        keys = sorted(queries_by_key.keys() & set(self._query_keys), key=compute_hash)
        earlier_held_out_keys = {get_prompt_key(query.prompt) for query in earlier_held_out}
        retained_keys = [key for key in keys if key in earlier_held_out_keys]
        new_keys = [key for key in keys if key not in earlier_keys]
        if self._args.split == "time":
            new_keys.sort(key=lambda key: self._latest_times.get(key, float("-inf")), reverse=True)

        size = self._args.held_out
        new_count = max(1, round(size * len(new_keys))) if size < 1 else int(size)
        new_count = max(0, min(new_count, len(new_keys) - 1))  # At least one is left to train on.
        new_keys = self._keep_every_user(new_keys)[:new_count]
        alternating_keys = filter(None, chain.from_iterable(zip_longest(new_keys, retained_keys)))

        selected_keys = []
        row_count = 0
        for key in self._keep_every_user(alternating_keys):
            if row_count < self._args.max_eval_prompts:
                selected_keys.append(key)
                row_count += len(queries_by_key[key])
        return selected_keys

    def _keep_every_user(self, keys: Iterable[str]) -> list[str]:
        """Return `keys` without each one that, after those before it, would take a user's last record."""
        remaining_counts = Counter(record.user_id for record in self._data.feedback)
        counts_by_key: dict[str | None, Counter[str | None]] = {}
        for record, key in zip(self._data.feedback, self._feedback_keys, strict=True):
            counts_by_key.setdefault(key, Counter())[record.user_id] += 1
        allowed_keys = []
        for key in keys:
            counts = counts_by_key.get(key, Counter())
            if all(count < remaining_counts[user_id] for user_id, count in counts.items()):
                remaining_counts.subtract(counts)
                allowed_keys.append(key)
        return allowed_keys

    def _remove_conversations(self, held_out_keys: Collection[str]) -> CommandData:
        inputs = CommandData([], {}, unsplit=self._data)
        for record, key in zip(self._data.feedback, self._feedback_keys, strict=True):
            if key not in held_out_keys:
                inputs.feedback.append(record)
        for query, key in zip(self._data.train, self._query_keys, strict=True):
            if key not in held_out_keys and get_prompt_key(query.prompt) not in held_out_keys:
                inputs.train.append(query)
        return inputs
