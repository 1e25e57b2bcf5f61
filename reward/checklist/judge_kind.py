"""The values of `judge_kind`. The `judges` package imports torch, which the option parser must not."""

from typing import Literal

JudgeKind = Literal["auto", "label", "label-profile-last", "one-call", "entailment"]
