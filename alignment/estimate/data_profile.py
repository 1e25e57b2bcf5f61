"""The counts and token lengths of a command's data that its cost depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from alignment.estimate.data_sample import DataSample, PromptGroup
from reward.checklist.feedback_text import states_preference
from reward.checklist.statements import build_statement_criteria, is_about_form, split_sentences
from reward.checklist.writers.open_criteria import MAX_STATED_CRITERIA
from reward.data.records import Statement
from reward.data.statistics import KIND_BY_STATEMENT_SOURCE, DatasetStatistics

# Longer texts are tokenized in part, and their length is extrapolated.
MAX_TOKENIZED_CHARACTERS = 2000
MAX_RESPONSES_PER_PROMPT = 4
MAX_STATEMENT_CHARACTERS = 4000
# What a chat template adds to each message.
MESSAGE_TOKENS = 5
# The fraction of a user's statements about a topic that bear on a query.
RELEVANT_STATEMENT_FRACTION = 0.5

TokenCounter = Callable[[str], int]


@dataclass(frozen=True)
class ObservedData:
    """What `check` has read.

    Attributes:
        statistics: The statistics of the feedback.
        feedback_sample: A sample of the feedback.
        query_sample: A sample of the queries to train on or to answer.
        query_count: Their number, before any is held out.
        eval_query_count: The number of rows in `--eval_prompts`.
        startup_seconds: The CPU time that importing and reading took.
    """

    statistics: DatasetStatistics
    feedback_sample: DataSample
    query_sample: DataSample
    query_count: int
    eval_query_count: int
    startup_seconds: float


@dataclass(frozen=True)
class DataProfile:
    """The data of a command, before any of it is held out.

    Attributes:
        user_count: The number of users.
        query_count: The number of distinct pairs of a user and a prompt, within the length limit.
        users_per_prompt: For each sampled prompt, the number of users who sent it.
        voted_query_count: The number of queries in the feedback that have a vote or a rating.
        pair_count: The number of preference pairs.
        records_by_user: The number of votes and ratings of each user, roughly.
        responses_per_record: The number of distinct responses, divided by that of the votes and ratings.
        users_per_response: The mean number of users who voted on or rated a response.
        prompt_tokens: The mean length of a prompt, without a profile.
        last_message_tokens: The mean length of a prompt's last message.
        response_lengths: The token counts of the sampled responses.
        stated_tokens: The mean length of what a user states.
        stated_criteria: The mean number of a checklist's criteria that come from statements and need a judge.
    """

    user_count: int
    query_count: float
    users_per_prompt: Sequence[int]
    voted_query_count: float
    pair_count: int
    records_by_user: Sequence[float]
    responses_per_record: float
    users_per_response: float
    prompt_tokens: float
    last_message_tokens: float
    response_lengths: Sequence[float]
    stated_tokens: float
    stated_criteria: float

    def compute_response_tokens(self, max_tokens: float) -> float:
        """Return the mean length of the data's responses, each truncated to `max_tokens`."""
        return _compute_mean([min(length, max_tokens) for length in self.response_lengths])

    def compute_contrast_groups(self, contrast_users: int) -> tuple[float, float]:
        """Return the number of tasks per query, and the mean size of a task's group.

        `build_contrast_groups` splits a prompt's users into groups, and fills the last with other users.
        """
        group_size = min(1 + contrast_users, self.user_count)
        task_count = 0
        group_size_sum = 0
        for user_count in self.users_per_prompt:
            prompt_task_count = min(group_size * ceil(user_count / group_size), self.user_count)
            full_group_count, last_group_size = divmod(prompt_task_count, group_size)
            task_count += prompt_task_count
            group_size_sum += full_group_count * group_size**2 + last_group_size**2
        if not task_count:
            return 1.0, 1.0
        return task_count / sum(self.users_per_prompt), group_size_sum / task_count


def build_data_profile(
    observed: ObservedData, count_tokens: TokenCounter, max_prompt_tokens: int
) -> DataProfile:
    """Measure the sample, and combine it with the exact counts.

    Args:
        observed: The statistics and the samples.
        count_tokens: Returns the token count of a text.
        max_prompt_tokens: Longer prompts are left out, as the command does.

    Returns:
        The profile.
    """

    def measure_text(text: str) -> float:
        start = text[:MAX_TOKENIZED_CHARACTERS]
        return count_tokens(start) * len(text) / len(start) if start else 0

    groups: list[PromptGroup] = []
    prompt_lengths: list[float] = []
    last_message_lengths: list[float] = []
    for group in observed.query_sample.prompt_groups:
        lengths = [MESSAGE_TOKENS + measure_text(message["content"]) for message in group.prompt]
        if sum(lengths) <= max_prompt_tokens:
            groups.append(group)
            prompt_lengths += [sum(lengths) + MESSAGE_TOKENS] * len(group.user_ids)
            last_message_lengths += [lengths[-1]] * len(group.user_ids)

    statistics = observed.statistics
    sample = observed.feedback_sample
    response_lengths: list[float] = []
    for group in sample.prompt_groups:
        response_lengths += map(measure_text, list(group.responses)[:MAX_RESPONSES_PER_PROMPT])
    voted_fraction = sum(len(group.voter_ids) for group in sample.prompt_groups) / _count_queries(sample)
    record_count = sum(group.record_count for group in sample.prompt_groups)
    voter_counts = [len(users) for group in sample.prompt_groups for users in group.responses.values()]
    statement_count = sum(statistics.kinds[kind] for kind in KIND_BY_STATEMENT_SOURCE.values())
    vote_fraction = 1 - statement_count / statistics.kinds.total()
    sentence_lists = list(map(_list_stated_sentences, sample.statements_by_user))
    return DataProfile(
        user_count=max(1, len(statistics.records_by_user.keys() - {None})),
        query_count=observed.query_count * len(prompt_lengths) / _count_queries(observed.query_sample),
        users_per_prompt=[len(group.user_ids) for group in groups],
        voted_query_count=voted_fraction * len(statistics.query_hashes),
        pair_count=statistics.by_user.total(),
        records_by_user=[vote_fraction * count for count in statistics.records_by_user.values()],
        responses_per_record=len(voter_counts) / max(1, record_count),
        users_per_response=_compute_mean(voter_counts) or 1,
        prompt_tokens=_compute_mean(prompt_lengths),
        last_message_tokens=_compute_mean(last_message_lengths),
        response_lengths=response_lengths,
        stated_tokens=_compute_mean([measure_text(" ".join(sentences)) for sentences in sentence_lists]),
        stated_criteria=_compute_mean(list(map(_count_judged_criteria, sentence_lists))),
    )


def _count_queries(sample: DataSample) -> int:
    return max(1, sum(len(group.user_ids) for group in sample.prompt_groups))


def _list_stated_sentences(statements: Sequence[Statement]) -> list[str]:
    sentences = []
    for statement in statements:
        for sentence in split_sentences(statement.text[:MAX_STATEMENT_CHARACTERS]):
            if states_preference(sentence, statement.source):
                sentences.append(sentence)
    return list(dict.fromkeys(sentences))[:MAX_STATED_CRITERIA]


def _count_judged_criteria(sentences: Sequence[str]) -> float:
    general_count = 0
    topical_count = 0
    for sentence in sentences:
        criteria = build_statement_criteria(sentence, "", split_clauses=True)
        judged_count = sum(criterion.is_judged for criterion in criteria)
        if is_about_form(sentence):
            general_count += judged_count
        else:
            topical_count += judged_count
    relevant_count = max(min(1, topical_count), RELEVANT_STATEMENT_FRACTION * topical_count)
    return min(general_count + relevant_count, MAX_STATED_CRITERIA)


def _compute_mean(values: Sequence[float]) -> float:
    return fmean(values) if values else 0.0
