"""The student that `train-judge` saves, and its judge.json, which contains no personal data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from reward.checklist.judge_kind import JudgeKind
from reward.checklist.judges.protocol import Judge, JudgeCapabilities, JudgeInput, Verdict, call_judge
from reward.errors import format_validation_error
from reward.hashing import compute_hash
from reward.models.checkpoints import find_file
from reward.models.loading import get_model_path
from reward.network import is_url
from reward.storage.artifacts import check_format, resolve_model_directory
from reward.storage.atomic_io import DamagedFileError

JUDGE_CONFIG_NAME = "judge.json"
JUDGE_FORMAT_VERSION = 1
TEACHER_OPTION = "?teacher="
NO_TEACHER = "none"


class DistilledJudgeConfig(TypedDict):
    """The content of judge.json.

    Attributes:
        format: The version of this schema.
        teacher: The teacher's name, for `load_judge`. A directory is an absolute path.
        teacher_kind: The teacher's `judge_kind`.
        response_only: Whether the teacher reads only the response and one criterion.
        threshold: The `threshold` of `CascadeJudge`. None until `train-judge` has selected it.
    """

    format: int
    teacher: str
    teacher_kind: JudgeKind
    response_only: bool
    threshold: Annotated[float, Field(ge=0, le=1)] | None


class StudentJudge:
    """A distilled model, which gets the inputs that its teacher read.

    It offers no language model to a writer, because it is trained only to answer Yes or No.

    Args:
        judge: The NLI or label judge on the student's weights.
        response_only: Whether the teacher reads neither the profile nor the query. Checklists are worded
            differently for such a judge, so the student declares its teacher's value.
    """

    def __init__(self, judge: Judge, response_only: bool) -> None:
        self.base_judge = judge
        self.capabilities = JudgeCapabilities(response_only=response_only)
        self.fingerprint = compute_hash("student", judge.fingerprint, response_only)

    def judge(self, inputs: Sequence[JudgeInput]) -> list[Verdict]:
        """Return one verdict per input."""
        if self.capabilities.response_only:
            inputs = list(map(remove_context, inputs))
        return call_judge(self.base_judge, inputs)

    def release(self) -> None:
        """Free the weights until they are next needed."""
        self.base_judge.release()


def remove_context(judge_input: JudgeInput) -> JudgeInput:
    """Return `judge_input` with an empty profile and query."""
    return replace(judge_input, profile="", query="")


def split_teacher_option(name: str | Path) -> tuple[str, str | None]:
    """Split `DIR?teacher=NAME`. The option is last and is not URL-encoded, as NAME has options of its own.

    Args:
        name: A judge's name.

    Returns:
        The name without the option, and the option's value, or None if it is absent.
    """
    student_name, separator, teacher_name = str(name).partition(TEACHER_OPTION)
    return student_name, teacher_name if separator else None


def read_judge_config(name: str) -> DistilledJudgeConfig | None:
    """Read the judge.json of a model.

    Args:
        name: A name that `load_model` accepts.

    Returns:
        The file's content, or None if the model is not a distilled judge.

    Raises:
        InputError: If `name` is not a model, or the file is damaged or has another format version.
    """
    if is_url(name):
        return None
    path = find_file(resolve_model_directory(get_model_path(name)), JUDGE_CONFIG_NAME)
    if path is None:
        return None
    try:
        return TypeAdapter(DistilledJudgeConfig).validate_python(check_format(path, JUDGE_FORMAT_VERSION))
    except ValidationError as error:
        raise DamagedFileError(path, format_validation_error(error)) from None
