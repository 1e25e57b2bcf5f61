"""Judges score a response on each criterion, from 0 to 1."""

from reward.checklist.judges.cascade import CascadeJudge
from reward.checklist.judges.entailment import EntailmentJudge
from reward.checklist.judges.label import LabelJudge
from reward.checklist.judges.loading import load_judge
from reward.checklist.judges.one_call import OneCallJudge
from reward.checklist.judges.protocol import Judge, JudgeInput, Verdict

__all__ = [
    "CascadeJudge",
    "EntailmentJudge",
    "Judge",
    "JudgeInput",
    "LabelJudge",
    "OneCallJudge",
    "Verdict",
    "load_judge",
]
