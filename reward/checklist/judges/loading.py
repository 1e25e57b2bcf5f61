"""Builds a judge from a model name, a directory or an object."""

from pathlib import Path
from typing import get_args

from reward.checklist.judges.cascade import CascadeJudge
from reward.checklist.judges.distilled import (
    NO_TEACHER,
    TEACHER_OPTION,
    DistilledJudgeConfig,
    JudgeKind,
    StudentJudge,
    read_judge_config,
    split_teacher_option,
)
from reward.checklist.judges.entailment import EntailmentJudge, get_nli_label_ids
from reward.checklist.judges.label import LabelJudge
from reward.checklist.judges.one_call import OneCallJudge
from reward.checklist.judges.protocol import Judge
from reward.errors import InputError
from reward.models.checkpoints import Checkpoint
from reward.models.device import DTypeLike
from reward.models.loading import get_model_path, load_model, uses_transformers_backend
from reward.models.protocol import LabelModel, LanguageModel

__all__ = ["JudgeKind", "load_judge", "load_student"]

LABEL_JUDGE_KINDS = ("auto", "label", "label-profile-last")


def load_judge(
    judge: str | Path | LanguageModel | Judge, kind: JudgeKind = "auto", dtype: DTypeLike = None
) -> Judge:
    """Build a judge, without loading weights.

    Args:
        judge: A name that `load_model` accepts, a `LanguageModel`, or a `Judge`, which is returned as is.
            The output of `train-judge` gives a cascade with its teacher. `DIR?teacher=NAME` replaces the
            teacher, and `DIR?teacher=none` gives the student alone.
        kind: The kind of judge. "auto" selects "entailment" for an NLI model, else "label" if the model
            returns log-probabilities, else "one-call". "label-profile-last" is a `LabelJudge` with
            `profile_last=True`. For a distilled judge, this is the teacher's kind.
        dtype: The dtype of a model that is loaded by name.

    Returns:
        The judge.

    Raises:
        InputError: If `kind` is unknown, or `judge` does not support it.
    """
    if kind not in get_args(JudgeKind):
        raise InputError(f"judge_kind must be one of {', '.join(get_args(JudgeKind))}; got {kind!r}.")
    if isinstance(judge, Judge):
        return judge
    if isinstance(judge, str | Path):
        name, teacher_name = split_teacher_option(judge)
        if "?" in name and uses_transformers_backend(name) and not Path(name).is_dir():
            raise InputError(
                f"The `judge` {name} has an unknown option. The only one is `{TEACHER_OPTION}NAME`, for the "
                "output of `train-judge`."
            )
        config = read_judge_config(name)
        if config is not None:
            return _load_distilled_judge(name, config, teacher_name, kind, dtype)
        if teacher_name is not None:
            raise InputError(
                f"`{TEACHER_OPTION}` applies only to the output of `train-judge`, which the rest of the "
                "`judge` name is not. Remove the option."
            )
        if _should_use_entailment(judge, kind):
            return EntailmentJudge(judge, dtype)
        judge = load_model(judge, dtype)
    if isinstance(judge, LabelModel) and judge.has_logprobs and kind in LABEL_JUDGE_KINDS:
        return LabelJudge(judge, profile_last=kind == "label-profile-last")
    if isinstance(judge, LanguageModel) and kind in ("auto", "one-call"):
        return OneCallJudge(judge)
    raise InputError(
        f"A {type(judge).__name__} cannot be the `judge` with judge_kind={kind!r}. Pass a model name or "
        "directory, a LanguageModel, or a Judge, which has `fingerprint`, `judge` and `release`. "
        'judge_kind="label" needs log-probabilities.'
    )


def load_student(name: str | Path, response_only: bool, dtype: DTypeLike = None) -> StudentJudge:
    """Build the student of a distilled judge, without loading weights.

    Args:
        name: The student's model directory, run directory or Hub name, or `vllm:NAME`.
        response_only: As in `StudentJudge`.
        dtype: The dtype of the weights.

    Returns:
        The student.
    """
    if _should_use_entailment(name, "auto"):
        return StudentJudge(EntailmentJudge(name, dtype), response_only)
    model = load_model(name, dtype)
    assert isinstance(model, LabelModel)
    # The student's log-odds are trained and validated, whatever its probability mass on Yes and No.
    return StudentJudge(LabelJudge(model, min_label_mass=0), response_only)


def _load_distilled_judge(
    name: str, config: DistilledJudgeConfig, teacher_name: str | None, kind: JudgeKind, dtype: DTypeLike
) -> Judge:
    if config["threshold"] is None:
        raise InputError(
            f"The distilled judge {name} is not validated, because its `train-judge` run did not finish. "
            "Run that command again to resume it."
        )
    student = load_student(name, config["response_only"], dtype)
    if teacher_name == NO_TEACHER:
        return student
    if teacher_name is None:
        teacher_kind = config["teacher_kind"] if kind == "auto" else kind
        teacher = _load_recorded_teacher(name, config["teacher"], teacher_kind, dtype)
    else:
        teacher = load_judge(teacher_name, kind, dtype)
    return CascadeJudge(student, teacher, config["threshold"])


def _load_recorded_teacher(name: str, teacher_name: str, kind: JudgeKind, dtype: DTypeLike) -> Judge:
    remedy = f"Pass `judge` as {name}{TEACHER_OPTION}NAME, or as {name}{TEACHER_OPTION}{NO_TEACHER}."
    # A downloaded file must not select a server that receives personal text, or a backend's options.
    if not Path(get_model_path(name)).is_dir() and not uses_transformers_backend(teacher_name):
        raise InputError(
            f"The Hub judge {name} names the teacher {teacher_name}, which needs confirmation. {remedy}"
        )
    try:
        return load_judge(teacher_name, kind, dtype)
    except InputError as error:
        raise InputError(f"The teacher of the judge {name} cannot be loaded: {error} {remedy}") from None


def _should_use_entailment(name: str | Path, kind: JudgeKind) -> bool:
    if not uses_transformers_backend(name):
        return False
    if kind == "entailment":
        return True
    checkpoint = Checkpoint(name)
    is_nli_model = get_nli_label_ids(checkpoint.config) is not None
    if kind != "auto" and is_nli_model and not checkpoint.tokenizer.chat_template:
        raise InputError(
            f"judge_kind={kind!r} needs a language model, and {name} is an NLI model. Use another `judge`, "
            'or judge_kind="auto".'
        )
    return kind == "auto" and is_nli_model
