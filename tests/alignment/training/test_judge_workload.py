"""The memory plan of a distilled judge."""

import shutil
from pathlib import Path

import pytest

from alignment.training.workload import describe_judge
from reward.storage.atomic_io import write_json

MODELS = Path(__file__).parents[2] / "fixtures" / "format_1" / "models"


@pytest.mark.parametrize(
    ("option", "expected_teachers"),
    [("", ["policy"]), ("?teacher=none", []), (f"?teacher={MODELS}/judge", ["judge"])],
)
def test_a_cascade_is_planned_with_its_teacher(tmp_path, option, expected_teachers):
    student = shutil.copytree(MODELS / "judge", tmp_path / "student")
    config = {"teacher": f"{MODELS}/policy", "teacher_kind": "auto", "response_only": False, "threshold": 0.5}
    write_json(student / "judge.json", {"format": 1, **config})

    models = describe_judge(f"{student}{option}")

    assert [Path(model.shape.name).name for model in models] == ["student", *expected_teachers]
