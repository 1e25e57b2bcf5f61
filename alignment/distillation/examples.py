"""The examples of distillation: logged responses, their checklists' criteria, and the teacher's scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from alignment.distillation.counters import DistillationCounter
from alignment.run.usage import Stage, measure_stage
from alignment.scoring.scorer import Scorer, Task
from reward.chat import extract_final_answer, format_transcript
from reward.checklist.judges import Judge, JudgeInput
from reward.checklist.prompts import remove_profile
from reward.checklist.response_scorer import build_scoring_input
from reward.counters import Counters
from reward.data import Preference, Query, Rating, Response, Statement
from reward.data.records import get_personalization, is_profile
from reward.errors import JudgmentError
from reward.fusion.rating_pairs import build_pairs, get_prompts
from reward.hashing import compute_hash

CATALOG_CRITERION_COUNT = 4
LABELING_BATCH_SIZE = 512  # The failure rate is checked after each batch.


@dataclass(frozen=True)
class Example:
    """One response on its criteria.

    Attributes:
        task: The user's query and checklist.
        judge_input: What the reward passes to its judge for the response.
        teacher_scores: One score per criterion of `judge_input`. Empty until the example is labeled.
    """

    task: Task
    judge_input: JudgeInput
    teacher_scores: tuple[float, ...] = ()

    def to_row(self) -> dict[str, object]:
        """Return the example as a row of a run's table."""
        return {
            **self.task.query.to_dict(),
            "profile": self.judge_input.profile,
            "response": self.judge_input.response,
            "criteria": list(self.judge_input.criteria),
            "teacher_scores": list(self.teacher_scores),
        }


@dataclass(frozen=True)
class ExampleSet:
    """The examples of one split.

    Attributes:
        name: The split's name, for the counters.
        examples_by_key: The examples, by the hash of their user, prompt and response.
        pair_keys: The keys of the chosen and the rejected response of each vote. Some may have no example.
    """

    name: str
    examples_by_key: dict[str, Example] = field(repr=False)
    pair_keys: list[tuple[str, str]] = field(repr=False)

    @property
    def examples(self) -> list[Example]:
        """The examples, as a new list."""
        return list(self.examples_by_key.values())

    @property
    def pairs(self) -> list[tuple[Example, Example]]:
        """The chosen and the rejected example of each vote that has both."""
        examples = self.examples_by_key
        return [
            (examples[chosen], examples[rejected])
            for chosen, rejected in self.pair_keys
            if chosen in examples and rejected in examples
        ]


def build_examples(
    name: str, records: Sequence[Query], scorer: Scorer, catalog: Sequence[str], max_responses: int
) -> ExampleSet:
    """Write the checklists of the responses in `records`.

    Args:
        name: The split's name.
        records: Feedback of any kind, and `Response` rows.
        scorer: Writes the checklists, and has the run's counters.
        catalog: The criteria for a response whose checklist has none that a judge scores.
        max_responses: The maximum number of responses. Prompts are selected by hash.

    Returns:
        The unlabeled examples.
    """
    assert scorer.checklist_reward is not None
    responses_by_key, pair_keys = _collect_responses(records)
    responses = list(responses_by_key.values())
    scorer.counters.add(DistillationCounter.RESPONSES_OVER_LIMIT, len(responses[max_responses:]), detail=name)
    queries_by_hash = {}
    for response in responses[:max_responses]:
        query = Query(response.user_id, response.prompt, columns=response.columns)
        queries_by_hash[_hash_query(response)] = query
    tasks = scorer.build_tasks(queries_by_hash.values()) if queries_by_hash else []
    tasks_by_hash = dict(zip(queries_by_hash, tasks, strict=True))

    examples_by_key = {}
    for key, response in list(responses_by_key.items())[:max_responses]:
        task = tasks_by_hash[_hash_query(response)]
        answer = extract_final_answer(response.response)
        if task is None or not answer:
            cause = "no checklist" if task is None else "empty"
            scorer.counters.add(DistillationCounter.RESPONSES_DROPPED, detail=cause)
            continue
        team_criteria = scorer.checklist_reward.team_criteria
        query_text = format_transcript(remove_profile(response.prompt))
        judge_input = build_scoring_input(task.checklist, team_criteria, query_text, answer).to_judge_input()
        if not judge_input.criteria:
            scorer.counters.add(DistillationCounter.RESPONSES_ON_CATALOG)
            judge_input = replace(judge_input, criteria=_select_catalog_criteria(catalog, query_text))
        examples_by_key[key] = Example(task, judge_input)
    return ExampleSet(name, examples_by_key, pair_keys)


@measure_stage(Stage.SCORING)
def label_examples(
    example_set: ExampleSet, teacher: Judge, max_failure_rate: float, counters: Counters
) -> ExampleSet:
    """Add the teacher's scores to examples, and drop those that it fails on.

    Args:
        example_set: The unlabeled examples.
        teacher: The teacher. Its verdicts must have one score per criterion, or a failure.
        max_failure_rate: The maximum fraction of the examples that may fail.
        counters: Receives the numbers of labeled, failed and truncated examples.

    Returns:
        The labeled examples.

    Raises:
        JudgmentError: If the failure rate so far exceeds `max_failure_rate` after any batch, or is 1.
    """
    labeled_examples = {}
    judged_count = 0
    for batch in batched(example_set.examples_by_key.items(), LABELING_BATCH_SIZE):
        verdicts = teacher.judge([example.judge_input for _, example in batch])
        for (key, example), verdict in zip(batch, verdicts, strict=True):
            for field_name in verdict.cuts:
                counters.add(DistillationCounter.TEACHER_TRUNCATIONS, detail=field_name)
            if verdict.failure:
                counters.add(DistillationCounter.TEACHER_FAILURES, detail=verdict.failure)
            else:
                labeled_examples[key] = replace(example, teacher_scores=verdict.scores)
        judged_count += len(batch)
        failure_count = judged_count - len(labeled_examples)
        if not labeled_examples or failure_count > max_failure_rate * judged_count:
            raise JudgmentError(
                f"The teacher failed on {failure_count} of {judged_count} {example_set.name} responses "
                f"(--max_failure_rate is {max_failure_rate}): "
                f"{counters.to_dict([DistillationCounter.TEACHER_FAILURES])}. Check --judge, and run the "
                "command again, which retries only the failures."
            )

    labeled_set = replace(example_set, examples_by_key=labeled_examples)
    judgment_count = sum(len(example.teacher_scores) for example in labeled_examples.values())
    counters.add(DistillationCounter.RESPONSES, len(labeled_examples), detail=example_set.name)
    counters.add(DistillationCounter.JUDGMENTS, judgment_count, detail=example_set.name)
    dropped_pair_count = len(labeled_set.pair_keys) - len(labeled_set.pairs)
    counters.add(DistillationCounter.PAIRS_DROPPED, dropped_pair_count, detail=example_set.name)
    return labeled_set


def _hash_query(query: Query) -> str:
    return compute_hash(query.user_id, query.prompt, repr(get_personalization(query)))


def _hash_response(response: Response) -> str:
    return compute_hash(_hash_query(response), response.response)


def _split_pair(pair: Preference) -> tuple[Response, Response]:
    chosen_prompt, rejected_prompt = get_prompts(pair)
    chosen = Response(pair.user_id, chosen_prompt, pair.chosen, columns=pair.columns)
    rejected = Response(pair.user_id, rejected_prompt, pair.rejected, columns=pair.columns)
    return chosen, rejected


def _collect_responses(records: Sequence[Query]) -> tuple[dict[str, Response], list[tuple[str, str]]]:
    """Return the distinct responses by key, grouped by query in hash order, and the keys of each pair."""
    responses = []
    pair_keys = []
    feedback = [record for record in records if isinstance(record, Preference | Rating)]
    for pair in build_pairs(feedback):
        chosen, rejected = _split_pair(pair)
        responses += [chosen, rejected]
        pair_keys.append((_hash_response(chosen), _hash_response(rejected)))
    for record in records:
        if isinstance(record, Response):
            responses.append(record)
        elif isinstance(record, Rating | Statement) and record.response and not is_profile(record):
            responses.append(Response(record.user_id, record.prompt, record.response, columns=record.columns))
    responses.sort(key=lambda response: (_hash_query(response), response.response))
    return {_hash_response(response): response for response in responses}, sorted(pair_keys)


def _select_catalog_criteria(catalog: Sequence[str], query_text: str) -> tuple[str, ...]:
    """Select by a hash of the query, so that the responses to one query share their criteria."""
    shuffled = sorted(catalog, key=lambda criterion: compute_hash(query_text, criterion))
    return tuple(shuffled[:CATALOG_CRITERION_COUNT])
