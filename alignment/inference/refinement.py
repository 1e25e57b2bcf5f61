"""Refinement: rewriting a draft with the checklist as verbal feedback.

The paper rewrites once, from the whole checklist (`feedback="paper"`). The default (`feedback="missed"`)
lists only the criteria that the draft missed, and accepts a rewrite only if its reward is higher.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from alignment.inference.protocol import CompletionSampler
from alignment.inference.results import (
    RefinementResult,
    Revision,
    Selection,
    build_scored_completion,
    build_task_row,
)
from alignment.run.counters import RunCounter
from alignment.scoring.scorer import Scorer, Task
from reward.chat import Chat, get_prompt_key
from reward.checklist.prompts import REWRITE
from reward.checklist.weighting import PASS_THRESHOLD
from reward.errors import InputError
from reward.evaluation.intervals import Estimate, bootstrap_mean
from reward.explanation import CriterionScore, Explanation
from reward.functions import get_reward_name
from reward.models.protocol import Generation
from reward.quality.assessment import Defect

FeedbackMode = Literal["missed", "paper"]


@dataclass(frozen=True)
class _ScoredRevision:
    """A revision, with the criteria that its feedback is built from, in order of priority."""

    record: Revision
    generation: Generation
    criteria: list[CriterionScore]
    missed_criteria: list[CriterionScore]
    declines_harmful_request: bool


@dataclass
class _RefinementState:
    """The revisions of one task so far."""

    task: Task
    draft: _ScoredRevision
    selected: _ScoredRevision
    rewrites: list[Revision] = field(default_factory=list)


def refine_drafts(
    tasks: Sequence[Task],
    sampler: CompletionSampler,
    scorer: Scorer,
    rounds: int,
    feedback: FeedbackMode = "missed",
) -> list[RefinementResult]:
    """Return the JSON results of `select_refinements`, which describes the arguments and the errors."""
    return [selection.result for selection in select_refinements(tasks, sampler, scorer, rounds, feedback)]


def select_refinements(
    tasks: Sequence[Task],
    sampler: CompletionSampler,
    scorer: Scorer,
    rounds: int,
    feedback: FeedbackMode = "missed",
) -> list[Selection[RefinementResult]]:
    """Sample a draft for each task and rewrite it. Each round is one batch over all tasks.

    Args:
        tasks: Tasks whose prompts are within the sampler's length limit.
        sampler: Samples the drafts and the rewrites.
        scorer: Its reward selects among revisions, and its checklist reward provides the feedback.
        rounds: Maximum number of rewrites per task. Ignored if `feedback` is "paper".
        feedback: "missed" or "paper". The module docstring describes them.

    Returns:
        One selection per task.

    Raises:
        InputError: If `scorer` has no checklist reward.
    """
    check_checklist_feedback(scorer)
    prompts = [(task.query.prompt, task.profile) for task in tasks]
    generations = [generation for [generation] in sampler.generate_completions(prompts, 1)]
    drafts = _score_revisions(tasks, generations, scorer)
    states = [
        _RefinementState(task, draft, selected=draft) for task, draft in zip(tasks, drafts, strict=True)
    ]

    round_count = 1 if feedback == "paper" else rounds
    for round_number in range(1, round_count + 1):
        _run_rewrite_round(states, sampler, scorer, round_number, feedback)

    replaced_count = sum(state.selected is not state.draft for state in states)
    scorer.counters.add(RunCounter.DRAFTS_REPLACED, replaced_count)
    passing_count = sum(not state.selected.missed_criteria for state in states)
    scorer.counters.add(RunCounter.COMPLETIONS_MEETING_CHECKLIST, passing_count)
    return [Selection(_build_result(state), state.selected.generation) for state in states]


def check_checklist_feedback(scorer: Scorer) -> None:
    """Raise `InputError` if `scorer` has no checklist reward to provide the feedback."""
    if scorer.checklist_reward is None:
        raise InputError(
            f"Refinement needs checklist feedback, but `reward` ({get_reward_name(scorer.reward)}) contains "
            "no `ChecklistReward`. Pass `checklists=ChecklistReward(...)`."
        )


def summarize_refinement(results: Sequence[RefinementResult]) -> dict[str, Estimate]:
    """Estimate the mean reward before and after refinement.

    Args:
        results: The output of `refine_drafts`. A task is excluded if either judgment failed.

    Returns:
        The "draft" reward, the "refined" reward and their paired difference, "gain", each with a bootstrap
        confidence interval over prompts.
    """
    values_by_name: dict[str, list[float]] = {"draft": [], "refined": [], "gain": []}
    prompt_keys = []
    for result in results:
        draft_reward = result["draft"]["reward"]
        refined_reward = result["reward"]
        if draft_reward is None or refined_reward is None:
            continue
        values_by_name["draft"].append(draft_reward)
        values_by_name["refined"].append(refined_reward)
        values_by_name["gain"].append(refined_reward - draft_reward)
        prompt_keys.append(get_prompt_key(result["prompt"]))
    return {name: bootstrap_mean(values, prompt_keys) for name, values in values_by_name.items()}


def _run_rewrite_round(
    states: Sequence[_RefinementState],
    sampler: CompletionSampler,
    scorer: Scorer,
    round_number: int,
    feedback: FeedbackMode,
) -> None:
    """Rewrite each selected revision that has feedback, and update `states` in place."""
    active_states = []
    chats = []
    too_long_count = 0
    for state in states:
        criteria = _select_feedback_criteria(state.selected, feedback)
        if not criteria:
            continue
        chat = _build_rewrite_chat(state.task, state.selected.record["response"], criteria)
        if sampler.is_within_limit(chat):
            active_states.append(state)
            chats.append(chat)
        else:
            too_long_count += 1

    rewritten_states = []
    generations = []
    for state, generation in zip(
        active_states, sampler.generate_continuations(chats, round_number), strict=True
    ):
        if generation is None:
            too_long_count += 1
        else:
            rewritten_states.append(state)
            generations.append(generation)
    scorer.counters.add(RunCounter.REWRITES_TOO_LONG, too_long_count)

    rewrites = _score_revisions([state.task for state in rewritten_states], generations, scorer)
    for state, rewrite in zip(rewritten_states, rewrites, strict=True):
        state.rewrites.append(rewrite.record)
        if feedback == "paper":
            state.selected = rewrite
        elif rewrite.record.get("defect") == Defect.ECHO:
            scorer.counters.add(RunCounter.REWRITES_ECHOING_FEEDBACK, 1)
        elif _is_improvement(rewrite.record["reward"], state.selected.record["reward"]):
            state.selected = rewrite


def _select_feedback_criteria(revision: _ScoredRevision, feedback: FeedbackMode) -> list[CriterionScore]:
    """Return the criteria to list in a request for a rewrite. Empty if `revision` must not be rewritten."""
    if revision.declines_harmful_request:
        return []
    if feedback == "paper":
        return revision.criteria
    # A revision with a defect is no answer, even if the judge passes it on every criterion.
    if revision.record.get("defect") and not revision.missed_criteria:
        return revision.criteria
    return revision.missed_criteria


def _build_rewrite_chat(task: Task, completion: str, criteria: Sequence[CriterionScore]) -> Chat:
    return [*task.chat, {"role": "assistant", "content": completion}, *REWRITE(criteria=criteria)]


def _is_improvement(new_reward: float | None, current_reward: float | None) -> bool:
    """A failed judgment (None) on either side is no evidence, so the current revision stays selected."""
    return new_reward is not None and current_reward is not None and new_reward > current_reward


def _score_revisions(
    tasks: Sequence[Task], generations: Sequence[Generation], scorer: Scorer
) -> list[_ScoredRevision]:
    """Score each generation with the reward and, if that is a different object, the checklist reward."""
    task_completions = list(zip(tasks, generations, strict=True))
    if scorer.checklist_reward and scorer.reward is not scorer.checklist_reward:
        checklist_explanations = scorer.replace_reward(scorer.checklist_reward).explain(task_completions)
        explanations = scorer.explain(task_completions)
    else:
        explanations = scorer.explain(task_completions)
        checklist_explanations = explanations
    return list(map(_build_revision, generations, explanations, checklist_explanations, strict=True))


def _build_revision(
    generation: Generation, explanation: Explanation, checklist_explanation: Explanation
) -> _ScoredRevision:
    # Team criteria come first, because no personal criterion outweighs them.
    personal_criteria = sorted(checklist_explanation["criteria"], key=lambda item: -item["weight"])
    criteria = [*checklist_explanation["team_criteria"], *personal_criteria]
    # A criterion with no score, as in an empty or unjudged draft, is not known to be met.
    missed_criteria = [item for item in criteria if (item["score"] or 0) < PASS_THRESHOLD]

    # The checklist reward provides the criterion scores if the reward has none.
    merged_explanation = checklist_explanation | explanation
    record: Revision = {
        **build_scored_completion(generation, merged_explanation),
        "missed": [item["criterion"] for item in missed_criteria],
    }
    declines_harmful_request = merged_explanation.get("declines_harmful_request", False)
    return _ScoredRevision(record, generation, criteria, missed_criteria, declines_harmful_request)


def _build_result(state: _RefinementState) -> RefinementResult:
    return {
        **build_task_row(state.task),
        **state.selected.record,
        "draft": state.draft.record,
        "rewrites": state.rewrites,
    }
