"""The options that only `train-judge` has."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from alignment.config.arguments import Fraction, define_option


@dataclass
class DistillationArguments:
    """The examples, the student and the cascade. `--judge` is the teacher."""

    responses: str | None = define_option(
        None, "More responses to train on, such as a policy's samples: rows of user_id, prompt, response."
    )
    max_responses: PositiveInt = define_option(20_000, "Maximum training responses that the teacher judges.")
    max_eval_responses: PositiveInt = define_option(
        2000, "Maximum responses in the validation split, and in the test split."
    )
    split: Literal["auto", "user", "prompt", "both"] = define_option(
        "auto", "How to split. auto: by user, or else by prompt. Use both if users voted on the same prompts."
    )
    validation_users: PositiveFloat = define_option(
        0.2,
        "Non-test users on whom the cascade's threshold is selected: a fraction, or a count if 1 or more.",
    )
    student_layers: NonNegativeInt = define_option(
        0, "Prune an NLI student to this many layers; 0 keeps all. A language model is not pruned."
    )
    distillation_temperature: PositiveFloat = define_option(
        3.0, "Divisor of the teacher's and the student's log-odds in the loss."
    )
    max_accuracy_drop: Fraction = define_option(
        0.01, "Validation accuracy that the cascade may lose against the teacher, as a fraction."
    )
    min_agreement: Fraction = define_option(
        0.9, "Minimum validation agreement of the cascade with the teacher, on judgments and on rankings."
    )
    timed_responses: NonNegativeInt = define_option(
        64, "Held-out responses that are judged again, without the cache, to measure speed."
    )
