import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from alignment.commands import eval_reward, forget, train_judge
from alignment.distillation.label_student import LabelStudent
from alignment.distillation.loss import compute_distillation_loss
from alignment.distillation.nli_student import NliStudent
from alignment.distillation.pruning import keep_layers, select_layers
from alignment.distillation.report import format_recommendation
from alignment.training.prefix_sharing import enable_prefix_sharing
from reward import ChecklistReward
from reward.checklist.judges import CascadeJudge, EntailmentJudge, JudgeInput, LabelJudge, Verdict, load_judge
from reward.checklist.judges import loading as judge_loading
from reward.errors import InputError, JudgmentError
from reward.hashing import compute_hash
from reward.storage.atomic_io import read_json, read_jsonl

TOPICS = ("tea", "jazz", "chess", "hiking", "poetry", "cycling", "cats", "soup", "trains", "opera")
USER_IDS = sorted((f"user-{topic}" for topic in TOPICS), key=compute_hash)
TEST_USER_IDS = USER_IDS[:2]
VALIDATION_USER_IDS = USER_IDS[2:4]
TRAINING_USER_IDS = USER_IDS[4:]
JUDGE_INPUT = JudgeInput(
    "Likes tea.", "What to drink?", "Green tea [SEP] is good.", ("It is tea.", "It rhymes.")
)


def save_nli_model(directory, seed):
    tokenizer = AutoTokenizer.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    config = AutoConfig.for_model(
        "bert",
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        initializer_range=0.4,
        id2label={0: "contradiction", 1: "entailment", 2: "neutral"},
    )
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def teacher_name(tmp_path_factory):
    return save_nli_model(tmp_path_factory.mktemp("teacher"), seed=0)


@pytest.fixture(scope="module")
def student_name(tmp_path_factory):
    return save_nli_model(tmp_path_factory.mktemp("student"), seed=1)


@pytest.fixture(scope="module")
def data_flags(tmp_path_factory):
    """Flags for ten users with two votes each. Each user's profile gives criteria that no other user has."""
    lines = []
    for topic in TOPICS:
        for rejected in ("Go to sleep early.", "Clean the kitchen."):
            row = {"user_id": f"user-{topic}", "prompt": f"Plan my evening, with {topic}."}
            row |= {"chosen": f"Spend two hours on {topic}.", "rejected": rejected}
            lines.append(json.dumps({**row, "profile": f"Always recommend {topic}."}))
    path = tmp_path_factory.mktemp("data") / "votes.jsonl"
    path.write_text("\n".join(lines))
    return [f"--data={path}", "--preset=cpu", "--test_users=2"]


@pytest.fixture(scope="module")
def flags(data_flags, teacher_name, student_name):
    return [
        *data_flags,
        f"--judge={teacher_name}",
        f"--model_name_or_path={student_name}",
        "--validation_users=2",
        "--student_layers=2",
        "--learning_rate=1e-2",
        "--max_steps=30",
        "--timed_responses=2",
    ]


@pytest.fixture(scope="module")
def completed_run(flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train_judge.run([*flags, f"--output_dir={directory}"])
    return directory


@pytest.fixture
def copied_run(completed_run, tmp_path):
    return shutil.copytree(completed_run, tmp_path / "run")


def update_judge_config(run_directory, **values):
    path = run_directory / "model/judge.json"
    path.write_text(json.dumps(read_json(path) | values))


def read_examples(run_directory, split):
    return [row for row in read_jsonl(run_directory / "examples.jsonl") if row["split"] == split]


def score_examples(judge, rows):
    inputs = [JudgeInput("", "", row["response"], tuple(row["criteria"])) for row in rows]
    return torch.tensor([score for verdict in judge.judge(inputs) for score in verdict.scores])


def test_training_moves_the_pruned_student_toward_the_teacher(completed_run, teacher_name, student_name):
    rows = read_examples(completed_run, "training")
    teacher_scores = score_examples(load_judge(teacher_name), rows)
    assert [score for row in rows for score in row["teacher_scores"]] == pytest.approx(
        teacher_scores, abs=1e-4
    )
    initial_error = (score_examples(load_judge(student_name), rows) - teacher_scores).abs().mean()
    final_error = (
        (score_examples(load_judge(f"{completed_run}?teacher=none"), rows) - teacher_scores).abs().mean()
    )
    assert final_error < initial_error / 2
    assert read_json(completed_run / "model/config.json")["num_hidden_layers"] == 2


def test_reported_metrics_are_those_of_the_saved_judge_on_test_users(completed_run, teacher_name):
    rows = read_examples(completed_run, "test")
    assert {row["user_id"] for row in rows} == set(TEST_USER_IDS)
    results = read_json(completed_run / "results.json")["test"]
    assert results["counts"]["pairs"] == 4
    assert results["counts"]["judgments_on_unseen_criteria"] == results["counts"]["judgments"]

    teacher_scores = score_examples(load_judge(teacher_name), rows)
    for name, option in (("cascade", ""), ("student", "?teacher=none")):
        scores = score_examples(load_judge(f"{completed_run}{option}"), rows)
        metrics = results["judges"][name]
        agreement = ((scores >= 0.5) == (teacher_scores >= 0.5)).float().mean()
        assert metrics["judgment_agreement"]["value"] == pytest.approx(agreement.item())
        error = (scores - teacher_scores).abs().mean()
        assert metrics["mean_absolute_error"]["value"] == pytest.approx(error.item(), abs=1e-4)

    reward = ChecklistReward(completed_run, quality_floor=False)
    outcomes = []
    for topic in (user_id.removeprefix("user-") for user_id in TEST_USER_IDS):
        chosen, *rejected = reward(
            [f"Plan my evening, with {topic}."] * 3,
            [f"Spend two hours on {topic}.", "Go to sleep early.", "Clean the kitchen."],
            profile=[f"Always recommend {topic}."] * 3,
        )
        outcomes += [chosen > value for value in rejected]
    assert results["judges"]["cascade"]["accuracy"]["value"] == sum(outcomes) / 4


def test_other_requirements_change_the_threshold_without_training_again(flags, copied_run):
    weights_path = copied_run / "model/model.safetensors"
    modification_time = weights_path.stat().st_mtime_ns
    flags = [*flags, f"--output_dir={copied_run}"]
    results = train_judge.run([*flags, "--min_agreement=0", "--max_accuracy_drop=1"])
    assert results["test"]["judges"]["cascade"]["escalation_rate"]["value"] == 0
    assert load_judge(copied_run).threshold == 0

    results = train_judge.run([*flags, "--min_agreement=1"])
    assert results["validation"]["judges"]["student"]["judgment_agreement"]["value"] < 1
    assert results["validation"]["judges"]["cascade"]["judgment_agreement"]["value"] == 1
    assert load_judge(copied_run).threshold >= 0.5
    assert weights_path.stat().st_mtime_ns == modification_time


def test_language_model_learns_from_a_language_model(
    flags, create_tiny_model, tmp_path, monkeypatch, write_jsonl_file
):
    monkeypatch.setattr(judge_loading, "LabelJudge", lambda model, **_: LabelJudge(model, min_label_mass=0))
    user_ids = [TRAINING_USER_IDS[0], VALIDATION_USER_IDS[0], TEST_USER_IDS[0]]
    path = write_jsonl_file(
        [{"user_id": user_id, "prompt": "Hello?", "response": "Hi."} for user_id in user_ids]
    )
    results = train_judge.run(
        [
            *flags,
            f"--judge={create_tiny_model()}",
            f"--model_name_or_path={create_tiny_model('qwen3')}",
            f"--responses={path}",
            "--max_steps=2",
            "--per_device_train_batch_size=2",
            "--max_eval_responses=3",
            f"--output_dir={tmp_path / 'run'}",
        ]
    )
    assert results["counts"]["training responses"] == 6 * 3 + 1
    assert results["counts"]["rows of --responses left out: a held-out user or prompt"] == 2
    assert results["counts"]["test responses over the limit"] == 3
    cascade = load_judge(tmp_path / "run")
    assert cascade.capabilities.language_model.name == create_tiny_model()  # for the prompted writer
    [verdict] = cascade.student.judge([JUDGE_INPUT])
    [other_query_verdict] = cascade.student.judge([replace(JUDGE_INPUT, query="What to eat?")])
    assert verdict.scores != other_query_verdict.scores


def test_teacher_failures_are_counted_and_never_become_labels(flags, tmp_path, monkeypatch):
    judge_inputs = EntailmentJudge.judge

    def fail_on_kitchen(judge, inputs):
        verdicts = judge_inputs(judge, inputs)
        return [
            Verdict(failure="timeout") if "kitchen" in judge_input.response else verdict
            for judge_input, verdict in zip(inputs, verdicts, strict=True)
        ]

    monkeypatch.setattr(EntailmentJudge, "judge", fail_on_kitchen)
    flags = [*flags, "--max_steps=1", "--student_layers=0", f"--output_dir={tmp_path}"]
    with pytest.raises(JudgmentError, match=r"failed on 6 of 18 training responses.*timeout"):
        train_judge.run(flags)
    results = train_judge.run([*flags, "--max_failure_rate=0.5", "--test_users=0"])
    assert results["counts"]["responses that the teacher failed on: timeout"] == 10
    assert results["validation"]["counts"]["pairs"] == 2
    assert "kitchen" not in (tmp_path / "examples.jsonl").read_text()


def test_model_directory_has_no_personal_text_and_forget_deletes_a_user(copied_run):
    for path in (copied_run / "model").iterdir():
        assert b"user-" not in path.read_bytes()
        assert b"Always recommend" not in path.read_bytes()
    for user_id in (TRAINING_USER_IDS[0], TEST_USER_IDS[0]):
        deleted_row_counts = forget.run([f"--user={user_id}", f"--output_dir={copied_run}"])
        assert deleted_row_counts["examples.jsonl"] == 3
        personal_text = f"recommend {user_id.removeprefix('user-')}".encode()
        assert not any(personal_text in path.read_bytes() for path in copied_run.rglob("*") if path.is_file())
    assert isinstance(load_judge(copied_run), CascadeJudge)


def test_training_again_after_forget_omits_the_user(flags, copied_run):
    forget.run([f"--user={TRAINING_USER_IDS[0]}", f"--output_dir={copied_run}"])

    results = train_judge.run([*flags, f"--output_dir={copied_run}", "--max_steps=2"])

    training_rows = [row for row in read_jsonl(copied_run / "examples.jsonl") if row["split"] == "training"]
    assert len(training_rows) == 3 * (len(TRAINING_USER_IDS) - 1)
    assert results["counts"]["training responses"] == len(training_rows)


def test_a_single_step_changes_the_weights_despite_the_warmup(flags, student_name, tmp_path):
    train_judge.run([*flags, f"--output_dir={tmp_path}", "--max_steps=1", "--student_layers=0"])

    initial_model = AutoModelForSequenceClassification.from_pretrained(student_name)
    trained_model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    largest_change = (trained_model.classifier.weight - initial_model.classifier.weight).abs().max()
    assert largest_change.item() == pytest.approx(1e-2, rel=0.01)  # Adam's first step is the learning rate.


@pytest.mark.parametrize(("cascade_milliseconds", "expected"), [(2, "Use it with"), (12, "keep the teacher")])
def test_only_a_cascade_that_is_faster_is_recommended(completed_run, cascade_milliseconds, expected):
    results = read_json(completed_run / "results.json")
    results["milliseconds_per_judgment"] = {"teacher": 10, "student": 2, "cascade": cascade_milliseconds}

    assert expected in format_recommendation(results, "runs/judge")


def test_the_report_says_that_a_split_is_too_small_for_intervals(completed_run):
    assert "only 2 of the 20 users or prompts" in (completed_run / "report.html").read_text()


def test_the_teacher_is_not_shown_a_criterion_in_the_profile(completed_run):
    for row in read_jsonl(completed_run / "examples.jsonl"):
        assert row["criteria"]
        assert not any(criterion in row["profile"] for criterion in row["criteria"])


def test_misspelled_options_and_unfinished_runs_are_named(copied_run, teacher_name):
    with pytest.raises(InputError, match="unknown option"):
        load_judge(f"{copied_run}?teachr=none")
    with pytest.raises(InputError, match="judge_kind='label' needs a language model"):
        load_judge(teacher_name, "label")
    shutil.rmtree(copied_run / "model")
    with pytest.raises(InputError, match="did not finish"):
        load_judge(copied_run)


@pytest.mark.parametrize("option", ["", "/model", "?teacher=none"])
def test_evaluation_on_fitted_users_is_refused(completed_run, data_flags, tmp_path, option):
    flags = [*data_flags, "--test_users=3", f"--judge={completed_run}{option}", f"--output_dir={tmp_path}"]
    with pytest.raises(InputError, match="was trained on 1 of the test users"):
        eval_reward.run(flags)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--use_peft=true", "Pass --use_peft false"),
        ("--validation_users=8", "--validation_users 8 do not fit --data"),
        ("--model_name_or_path=sentence-transformers/all-MiniLM-L6-v2", "cannot be a student"),
        ("--judge={run}", "the model that this run would replace"),
    ],
)
def test_invalid_options_are_rejected(flags, copied_run, flag, message):
    with pytest.raises(InputError, match=message):
        train_judge.run([*flags, flag.format(run=copied_run), f"--output_dir={copied_run}"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"format": 2}, "has format 2; this release reads 1"),
        ({"threshold": None}, "did not finish"),
        ({"threshold": 7}, "judge.json.*threshold"),
        ({"teacher": "/missing/teacher"}, r"cannot be loaded.*\?teacher=none"),
    ],
)
def test_unusable_judge_config_is_rejected(copied_run, values, message):
    update_judge_config(copied_run, **values)
    with pytest.raises(InputError, match=message):
        load_judge(copied_run)


def test_teacher_option_replaces_a_teacher_that_has_moved(copied_run, student_name):
    update_judge_config(copied_run, teacher="/missing/teacher")
    cascade = load_judge(f"{copied_run}?teacher={student_name}")
    assert cascade.teacher.fingerprint == load_judge(student_name).fingerprint
    with pytest.raises(InputError, match="applies only to the output of `train-judge`"):
        load_judge(f"{student_name}?teacher=none")


def test_hub_judge_cannot_select_a_backend_for_its_teacher(copied_run, monkeypatch):
    config = read_json(copied_run / "model/judge.json") | {"teacher": "vllm:owner/teacher"}
    monkeypatch.setattr(judge_loading, "read_judge_config", lambda _: config)
    monkeypatch.setattr(judge_loading, "load_student", lambda *_: None)
    with pytest.raises(InputError, match="needs confirmation"):
        load_judge("owner/student")


@pytest.mark.parametrize("kind", ["nli", "label"])
def test_training_reads_the_scores_that_the_judge_returns(kind, student_name, create_tiny_model, monkeypatch):
    if kind == "nli":
        student = NliStudent(student_name, max_layers=0)
        judge = student.initial_model
    else:
        student = LabelStudent(create_tiny_model())
        judge = LabelJudge(student.initial_model, min_label_mass=0)
        # A random model, unlike a trained one, gives " yes" as much probability as "Yes".
        tokenizer = student.initial_model.template.tokenizer
        monkeypatch.setattr(student.initial_model, "_find_label_token_ids", tokenizer.encode)
    [verdict] = judge.judge([JUDGE_INPUT])
    model = student.load_model().eval()
    enable_prefix_sharing(model)

    def compute_loss(scores):
        rows, _ = student.build_rows(JUDGE_INPUT, scores)
        return student.compute_loss(model, student.collate_rows(rows), temperature=1).item()

    # The loss of a judgment is -log(1 - score) for a target of 0, and -log(score) for a target of 1.
    for index, score in enumerate(verdict.scores):
        loss_difference = compute_loss([0, 0]) - compute_loss([index == 0, index == 1])
        assert 2 * loss_difference == pytest.approx(math.log(score / (1 - score)), abs=1e-3)


@pytest.mark.parametrize("temperature", [1, 3])
def test_loss_is_minimal_at_the_teacher_log_odds(temperature):
    log_odds = torch.tensor([-math.log(9999), 0, math.log(4), 0, 0], requires_grad=True)
    compute_distillation_loss(log_odds, torch.tensor([1e-4, 0.5, 0.8, 0, 1]), temperature).backward()
    assert log_odds.grad.tolist() == pytest.approx([0, 0, 0, 0.1, -0.1], abs=1e-6)


def test_pruning_removes_the_layer_that_matters_least(student_name):
    model = AutoModelForSequenceClassification.from_pretrained(student_name)
    layers = list(model.bert.encoder.layer)
    assert select_layers(model, 2, lambda: float(layers[2] in model.bert.encoder.layer)) == [0, 2]
    assert list(model.bert.encoder.layer) == layers
    keep_layers(model, [0, 2])
    assert model.state_dict()["bert.encoder.layer.1.output.dense.weight"].equal(layers[2].output.dense.weight)
