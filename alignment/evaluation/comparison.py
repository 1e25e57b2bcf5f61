"""Runs policies on held-out prompts: with the user's profile, with a contrast user's, and with no profile."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from alignment.data.contrast_users import select_contrast_users
from alignment.evaluation.policies import Policy, PrecomputedPolicy
from alignment.evaluation.results import (
    CONTROL_CONDITIONS,
    MATCHED_PROFILE,
    NO_PROFILE,
    SWAPPED_PROFILE,
    EvalCompletion,
    EvalRow,
)
from alignment.inference.completion_ids import add_token_ids
from alignment.inference.results import build_task_row
from alignment.run.usage import Stage, measure_stage
from alignment.scoring.scorer import Scorer, Task
from reward.data import Query
from reward.explanation import Explanation
from reward.models.protocol import Generation


@dataclass(frozen=True)
class EvalExample:
    """A held-out prompt under each condition.

    Attributes:
        tasks_by_condition: The task that the policy receives. `MATCHED_PROFILE` is always present.
        references: Reference responses to the prompt.
    """

    tasks_by_condition: dict[str, Task]
    references: Sequence[str] = field(repr=False)

    @property
    def matched_task(self) -> Task:
        """The task of the user who sent the prompt."""
        return self.tasks_by_condition[MATCHED_PROFILE]

    def get_scoring_task(self, condition: str) -> Task:
        """Return the task that completions sampled under `condition` are scored against."""
        if condition == NO_PROFILE:
            return self.tasks_by_condition[NO_PROFILE]
        # A completion conditioned on a contrast user's profile is still scored for the original user.
        return self.matched_task


def build_eval_examples(
    tasks: Sequence[Task | None],
    references: Sequence[Sequence[str]],
    scorer: Scorer,
    control_conditions: Collection[str] = CONTROL_CONDITIONS,
) -> list[EvalExample]:
    """Build the task of each condition for each held-out prompt.

    Args:
        tasks: The held-out tasks. None, which marks a failed checklist, is skipped.
        references: The reference responses of each task.
        scorer: Writes the checklists of the control conditions.
        control_conditions: A subset of `CONTROL_CONDITIONS`. Ignored if the scorer's history has no users.

    Returns:
        One example per task that is not None. An example omits a control condition if its checklist failed
        or no contrast user exists.
    """
    examples = []
    for task, task_references in zip(tasks, references, strict=True):
        if task is not None:
            examples.append(EvalExample({MATCHED_PROFILE: task}, task_references))

    user_ids = sorted(scorer.history.by_user)
    targets = []
    queries = []
    for example in examples:
        for condition in control_conditions:
            query = _build_control_query(example.matched_task.query, condition, user_ids)
            if query is not None:
                targets.append((example, condition))
                queries.append(query)

    for (example, condition), task in zip(targets, scorer.build_tasks(queries), strict=True):
        if task is not None:
            example.tasks_by_condition[condition] = _build_control_task(task, example.matched_task, condition)
    return examples


@measure_stage(Stage.EVALUATION)
def run_policies(
    examples: Sequence[EvalExample],
    policies: Mapping[str, Policy],
    scorers: Mapping[str, Scorer],
    swap_baseline_profile: bool = True,
    tokenizer_name: str = "",
) -> list[EvalRow]:
    """Generate completions with every policy, then score them with every reward.

    Args:
        examples: The held-out prompts.
        policies: The policies, by name. The first is the baseline.
        scorers: At least one scorer, by reward name.
        swap_baseline_profile: Whether the baseline also runs under `SWAPPED_PROFILE`.
        tokenizer_name: The model whose tokenizer gives the `completion_ids` of precomputed completions.

    Returns:
        One row per example.
    """
    rows = [_build_row(example, policies) for example in examples]
    completions: list[EvalCompletion] = []
    scoring_tasks: list[Task] = []
    generations: list[Generation] = []
    for policy_index, (policy_name, policy) in enumerate(policies.items()):
        include_swapped = swap_baseline_profile or policy_index > 0
        requests = _list_requests(examples, policy, include_swapped)
        tasks = [examples[index].tasks_by_condition[condition] for index, condition in requests]
        for (index, condition), samples in zip(requests, policy(tasks), strict=True):
            records = [EvalCompletion(response=sample.text, rewards={}) for sample in samples]
            rows[index]["answers"][policy_name][condition] = records
            completions.extend(records)
            scoring_tasks.extend([examples[index].get_scoring_task(condition)] * len(samples))
            generations.extend(samples)
    for scorer in scorers.values():
        generations = add_token_ids(generations, scorer.reward, tokenizer_name)
    task_completions = list(zip(scoring_tasks, generations, strict=True))
    _score_completions(completions, task_completions, scorers)
    return rows


def _build_control_query(query: Query, condition: str, user_ids: Sequence[str]) -> Query | None:
    """Return the prompt of `query` as sent by a contrast user or by no user, or None if unavailable."""
    if not user_ids:
        return None
    if condition != SWAPPED_PROFILE:
        return Query(None, query.prompt)
    contrast_user_ids = select_contrast_users(query, user_ids, 1)
    return Query(contrast_user_ids[0], query.prompt) if contrast_user_ids else None


def _build_control_task(task: Task, matched_task: Task, condition: str) -> Task:
    """Copy the columns of `matched_task` to `task`, and clear the profile under `NO_PROFILE`."""
    checklist = task.checklist if condition == SWAPPED_PROFILE else replace(task.checklist, profile="")
    # The `history` column belongs to the original user.
    columns = {name: value for name, value in matched_task.columns.items() if name != "history"}
    return Task(task.query, checklist, columns)


def _build_row(example: EvalExample, policy_names: Collection[str]) -> EvalRow:
    swapped_task = example.tasks_by_condition.get(SWAPPED_PROFILE)
    return {
        **build_task_row(example.matched_task),
        "swapped_with": swapped_task.query.user_id if swapped_task else None,
        "references": example.references,
        "answers": {policy_name: {} for policy_name in policy_names},
    }


def _list_requests(
    examples: Sequence[EvalExample], policy: Policy, include_swapped: bool
) -> list[tuple[int, str]]:
    """List the (example index, condition) pairs that `policy` must complete."""
    skipped_conditions: set[str] = set()
    if isinstance(policy, PrecomputedPolicy):
        skipped_conditions.update(CONTROL_CONDITIONS)
    if not include_swapped:
        skipped_conditions.add(SWAPPED_PROFILE)

    requests = []
    for index, example in enumerate(examples):
        for condition in example.tasks_by_condition:
            if condition not in skipped_conditions:
                requests.append((index, condition))
    return requests


def _score_completions(
    completions: Sequence[EvalCompletion],
    task_completions: Sequence[tuple[Task, Generation]],
    scorers: Mapping[str, Scorer],
) -> None:
    """Score `task_completions`, and write the results to the corresponding `completions` in place."""
    for reward_name, scorer in scorers.items():
        for completion, explanation in zip(completions, scorer.explain(task_completions), strict=True):
            completion["rewards"][reward_name] = explanation["reward"]
            if explanation["failure"]:
                completion.setdefault("failures", {})[reward_name] = explanation["failure"]
            _record_score_details(completion, explanation)

    team_scorer = _create_team_criteria_scorer(list(scorers.values()))
    if team_scorer is not None:
        for completion, explanation in zip(completions, team_scorer.explain(task_completions), strict=True):
            _record_score_details(completion, explanation)


def _create_team_criteria_scorer(scorers: Sequence[Scorer]) -> Scorer | None:
    """Return a scorer for the team criteria, or None if there are none or `scorers` already covers them."""
    checklist_reward = scorers[0].checklist_reward
    if checklist_reward is None or not checklist_reward.team_criteria:
        return None
    if any(scorer.reward is checklist_reward for scorer in scorers):
        return None
    return scorers[0].replace_reward(checklist_reward)


def _record_score_details(completion: EvalCompletion, explanation: Explanation) -> None:
    """Copy the criterion scores, defect and expert shares that `explanation` has to `completion`."""
    if "criteria" in explanation:
        completion["scores"] = [criterion["score"] for criterion in explanation["criteria"]]
        if explanation["failure"]:
            completion["team_scores"] = None
        else:
            completion["team_scores"] = [
                criterion["score"] or 0 for criterion in explanation["team_criteria"]
            ]
    if defect := explanation.get("defect"):
        completion["defect"] = defect
    if "shares" in explanation:
        completion["shares"] = explanation["shares"]
