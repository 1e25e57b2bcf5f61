"""Scores responses on their checklists, under the quality floor and the team criteria."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from reward.chat import Chat, format_transcript
from reward.checklist.checklist import Checklist, Criterion
from reward.checklist.criterion_scorer import ScoringInput
from reward.checklist.judges import Verdict
from reward.checklist.prompts import remove_profile
from reward.checklist.scoring import apply_team_criteria, build_explanation
from reward.checklist.statements import split_sentences
from reward.checklist.team_windows import ScoreFunction, judge_whole_response
from reward.explanation import Explanation, Label
from reward.quality.assessment import apply_assessment, list_variants
from reward.quality.content import QualityInput
from reward.quality.floor import QualityFloor
from reward.storage.cache import ResultCache


@dataclass(frozen=True)
class ChecklistRow:
    """One response, with its checklist or None if none could be written, and that checklist's source."""

    prompt: Chat = field(repr=False)
    query: str = field(repr=False)
    response: str = field(repr=False)
    checklist: Checklist | None
    basis: str


@dataclass(frozen=True)
class ResponseScorer:
    """Computes the rewards of responses whose checklists are written.

    Attributes:
        score: Scores responses on criteria.
        weights_by_label: The weight of each label.
        team_criteria: The team criteria.
        quality_floor: The quality floor, or None to disable it.
        cache: The cache of the floor's results, if any.
    """

    score: ScoreFunction
    weights_by_label: Mapping[Label, float]
    team_criteria: tuple[Criterion, ...]
    quality_floor: QualityFloor | None
    cache: ResultCache | None

    def explain_rows(self, rows: Sequence[ChecklistRow]) -> list[Explanation]:
        """Return each row's reward and explanation."""
        assessments = []
        contents = [row.response for row in rows]
        if self.quality_floor is not None:
            assessments = self.quality_floor.assess(list(map(self._build_quality_input, rows)), self.cache)
            contents = [assessment.content for assessment in assessments]
        inputs_per_row = list(map(self._build_scoring_inputs, rows, contents, strict=True))
        verdicts_by_input = self._score_distinct_inputs(inputs_per_row)

        explanations = []
        for index, (row, inputs) in enumerate(zip(rows, inputs_per_row, strict=True)):
            verdicts = [verdicts_by_input[scoring_input] for scoring_input in inputs]
            explanation = build_explanation(
                row.checklist, verdicts, basis=row.basis, weights_by_label=self.weights_by_label
            )
            if assessments:
                explanation = apply_assessment(explanation, assessments[index])
            team_verdicts = list(map(self._complete_team_verdict, inputs, verdicts, strict=True))
            explanations.append(apply_team_criteria(explanation, self.team_criteria, team_verdicts))
        return explanations

    def judge_team_criteria(self, prompts: Sequence[Chat], responses: Sequence[str]) -> list[list[Verdict]]:
        """Return, for each response, a verdict on the team criteria for each of its variants."""
        statements = tuple(criterion.criterion for criterion in self.team_criteria)
        inputs_per_row = []
        for prompt, response in zip(prompts, responses, strict=True):
            content = response
            if self.quality_floor is not None:
                content = self.quality_floor.remove_padding(
                    QualityInput(prompt, response, criteria=statements)
                )
            query = format_transcript(remove_profile(prompt))
            variants = list_variants(response, content)
            inputs_per_row.append([ScoringInput("", query, text, self.team_criteria) for text in variants])
        verdicts_by_input = self._score_distinct_inputs(inputs_per_row)
        return [
            [self._complete_team_verdict(item, verdicts_by_input[item]) for item in inputs]
            for inputs in inputs_per_row
        ]

    def _build_quality_input(self, row: ChecklistRow) -> QualityInput:
        checklist = row.checklist or Checklist(())
        statements = tuple(criterion.criterion for criterion in (*checklist.criteria, *self.team_criteria))
        return QualityInput(row.prompt, row.response, checklist.profile, statements)

    def _build_scoring_inputs(self, row: ChecklistRow, content: str) -> list[ScoringInput]:
        if row.checklist is None:
            return []
        scoring_input = build_scoring_input(row.checklist, self.team_criteria, row.query, row.response)
        return [replace(scoring_input, response=text) for text in list_variants(row.response, content)]

    def _score_distinct_inputs(
        self, inputs_per_row: Sequence[Sequence[ScoringInput]]
    ) -> dict[ScoringInput, Verdict]:
        distinct_inputs = list(dict.fromkeys(chain.from_iterable(inputs_per_row)))
        return dict(zip(distinct_inputs, self.score(distinct_inputs), strict=True))

    def _complete_team_verdict(self, scoring_input: ScoringInput, verdict: Verdict) -> Verdict:
        """Select the team criteria, which come last, and extend their scores to the whole response."""
        personal_count = len(scoring_input.criteria) - len(self.team_criteria)
        team_input = replace(scoring_input, criteria=self.team_criteria)
        team_verdict = replace(verdict, scores=verdict.scores[personal_count:])
        return judge_whole_response(team_input, team_verdict, self.score)


def build_scoring_input(
    checklist: Checklist, team_criteria: Sequence[Criterion], query: str, response: str
) -> ScoringInput:
    """Return what the reward scores for a response: its checklist's criteria, then `team_criteria`."""
    profile = _remove_criteria(checklist.profile, checklist.criteria)
    return ScoringInput(profile, query, response, (*checklist.criteria, *team_criteria))


def _remove_criteria(profile: str, criteria: Sequence[Criterion]) -> str:
    """Remove the sentences of `profile` that are judged as criteria.

    A judge that finds a criterion in the profile affirms it whatever the response says.
    """
    statements = {criterion.criterion for criterion in criteria if criterion.is_judged}
    for sentence in split_sentences(profile):
        if sentence in statements:
            profile = profile.replace(sentence, "").strip()
    return profile
