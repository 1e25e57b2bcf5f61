"""`personal-align score`: compute the reward of existing responses, each for its user."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypedDict

from alignment.config.arguments import DataArguments, OutputArguments, RewardArguments, define_option
from alignment.config.parser import parse_command
from alignment.data.forgotten import apply_deletion_record
from alignment.data.loading import CommandData, filter_known_users, load_votes, parse_column_mapping
from alignment.inference.completion_ids import add_token_ids
from alignment.report.tables import format_excluded_failures, format_failure_counts, format_number
from alignment.run.context import RunContext
from alignment.scoring.scorer import Scorer
from alignment.storage.output_directory import SCORES_FILE
from reward.checklist.reward import NO_CHECKLIST_FAILURE
from reward.data import Feedback, Preference, Rating, Response, load_responses
from reward.errors import InputError, JudgmentError
from reward.explanation import Explanation
from reward.models.protocol import Generation


@dataclass
class ScoreArguments:
    """The responses to score."""

    responses: str | None = define_option(
        None, "Rows of user_id, prompt, response. Default: the voted and rated responses in --data."
    )
    model_name_or_path: str = define_option(
        "", "The model whose tokenizer gives a custom reward its `completion_ids`."
    )


@dataclass(frozen=True)
class ScoreOptions:
    """The argument groups of `score`."""

    data: DataArguments
    reward: RewardArguments
    scoring: ScoreArguments
    output: OutputArguments


class ScoreSummary(TypedDict):
    """The entries of `score` in `results.json`.

    Attributes:
        mean_reward: The mean over the scored responses, or None if there are none.
        scored: The number of responses that have a reward.
        failures: The number of other responses, by cause.
    """

    mean_reward: float | None
    scored: int
    failures: dict[str, int]


def run(argv: Sequence[str]) -> dict[str, Any]:
    """Save the reward and the explanation of each response.

    Args:
        argv: The command's flags.

    Returns:
        The content of `results.json`.

    Raises:
        InputError: If an option or a row is invalid.
        JudgmentError: If the fraction of failed judgments exceeds `--max_failure_rate`, or all failed.
    """
    config = parse_command("score", ScoreOptions, argv)
    options = config.options
    inputs = load_votes(options.data)
    apply_deletion_record(inputs, options.output.output_dir)
    responses = _load_responses(options, inputs)
    context = RunContext(config, inputs, unused_options=["model_name_or_path"])
    scorer = Scorer.from_arguments(options.reward, inputs.feedback, context.resources)

    explanations = _explain_responses(scorer, responses, options.scoring.model_name_or_path)
    context.output.save_rows(SCORES_FILE, map(_serialize_score, responses, explanations, strict=True))

    summary = _summarize_scores(explanations)
    sentences = [
        f"Mean reward: {format_number(summary['mean_reward'])}.",
        format_excluded_failures([explanation["failure"] for explanation in explanations], "responses"),
        f"The scores are in {context.output.path / SCORES_FILE}.",
    ]
    results = context.finish(summary, " ".join(filter(None, sentences)))
    if not summary["scored"]:
        raise JudgmentError(f"No response could be scored: {format_failure_counts(summary['failures'])}.")
    return results


def _load_responses(options: ScoreOptions, inputs: CommandData) -> list[Response]:
    path = options.scoring.responses
    if path:
        rows = load_responses(path, parse_column_mapping(options.data))
        return filter_known_users(rows, path, inputs, options.data)
    responses = []
    for record in inputs.feedback:
        for text in _list_judged_texts(record):
            responses.append(Response(record.user_id, record.prompt, text, columns=record.columns))
    if not responses:
        raise InputError("--data has no pair or rating to score. Pass the responses with --responses.")
    return responses


def _list_judged_texts(record: Feedback) -> tuple[str, ...]:
    if isinstance(record, Preference):
        return record.chosen, record.rejected
    return (record.response,) if isinstance(record, Rating) else ()


def _explain_responses(
    scorer: Scorer, responses: Sequence[Response], tokenizer_name: str
) -> list[Explanation]:
    generations = [
        Generation(response.response, True, token_ids=response.columns.get("completion_ids"))
        for response in responses
    ]
    generations = add_token_ids(generations, scorer.reward, tokenizer_name)
    tasks = scorer.build_tasks(responses)
    task_completions = []
    for task, generation in zip(tasks, generations, strict=True):
        if task is not None:
            task_completions.append((task, generation))
    explanations = iter(scorer.explain(task_completions))
    no_checklist: Explanation = {"reward": None, "failure": NO_CHECKLIST_FAILURE, "cuts": []}
    return [no_checklist if task is None else next(explanations) for task in tasks]


def _summarize_scores(explanations: Sequence[Explanation]) -> ScoreSummary:
    rewards = [explanation["reward"] for explanation in explanations if explanation["reward"] is not None]
    failures = Counter(explanation["failure"] for explanation in explanations if explanation["failure"])
    return ScoreSummary(
        mean_reward=fmean(rewards) if rewards else None, scored=len(rewards), failures=dict(failures)
    )


def _serialize_score(response: Response, explanation: Explanation) -> dict[str, object]:
    row = {**response.to_dict(), **explanation}
    # The scorer passes finished checklists to the reward, so `basis` would not show their real source.
    row.pop("basis", None)
    return row
