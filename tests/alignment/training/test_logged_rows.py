"""The commands on chat logs with tool use, and on rows with their own profile, history or checklist."""

import json

import pytest

from alignment.cli import main
from alignment.config.arguments import DataArguments, HeldOutArguments
from alignment.data.loading import load_training_inputs
from reward.checklist.judges import LabelJudge
from reward.storage.atomic_io import read_jsonl

TOOL = {"type": "function", "function": {"name": "get_weather", "description": "Looks up the forecast."}}
CALL = {"role": "assistant", "tool_calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}]}
RESULT = {"role": "tool", "content": "3 degrees"}
COMMENT = {"prompt": "Soup?", "response": "- Boil.", "feedback": "Stop using bullet points"}
ROWS = [
    {"prompt": "Tea?", "profile": "Use emojis."},
    {"prompt": "Rice?", "history": [COMMENT]},
    {"prompt": "Eggs?", "checklist": [{"criterion": "The response is polite."}]},
]
EXPECTED_CRITERIA = {"Tea?": "Use emojis.", "Rice?": COMMENT["feedback"], "Eggs?": "The response is polite."}


def select_flags(flags, *names):
    return [flag for flag in flags if flag.partition("=")[0].removeprefix("--") in names]


@pytest.fixture
def checklist_flags(tiny_flags, tmp_path):
    return [*select_flags(tiny_flags, "preset", "judge", "cache"), f"--output_dir={tmp_path / 'run'}"]


@pytest.mark.parametrize("flag", ["--data", "--prompts"])
def test_checklists_come_from_the_columns_of_a_row(flag, checklist_flags, write_jsonl_file, tmp_path):
    other_data = write_jsonl_file([{**COMMENT, "user_id": "bo"}], "other.jsonl")

    main(["checklists", *checklist_flags, f"--data={other_data}", f"{flag}={write_jsonl_file(ROWS)}"])

    rows = read_jsonl(tmp_path / "run/checklists.jsonl")
    criteria = {row["prompt"][0]["content"]: row["checklist"][0]["criterion"] for row in rows}
    assert EXPECTED_CRITERIA.items() <= criteria.items()


def test_score_reads_rated_responses_with_their_columns(checklist_flags, write_jsonl_file, tmp_path):
    data_path = write_jsonl_file([{**row, "response": "Boil it.", "rating": "up"} for row in ROWS])

    main(["score", *checklist_flags, "--reward=checklist", "--quality_floor=false", f"--data={data_path}"])

    rows = read_jsonl(tmp_path / "run/scores.jsonl")
    assert {row["prompt"][0]["content"]: row["criteria"][0]["criterion"] for row in rows} == EXPECTED_CRITERIA


def test_dpo_trains_on_rows_that_have_only_profiles(tiny_dpo_command, write_jsonl_file, tmp_path):
    rows = [
        {"prompt": prompt, "profile": "Use emojis.", "chosen": "Yes 🙂", "rejected": "Yes"}
        for prompt in EXPECTED_CRITERIA
    ]
    flags = [f"--data={write_jsonl_file(rows)}", "--writer=probe", "--pair_sources=votes", "--max_steps=1"]

    main([*tiny_dpo_command, *flags, f"--output_dir={tmp_path / 'run'}"])

    pairs = read_jsonl(tmp_path / "run/pairs.jsonl")
    assert len(pairs) == 2
    assert "Use emojis." in pairs[0]["prompt"][0]["content"]


def test_tool_use_in_a_log_reaches_the_judge_and_the_pairs(
    tiny_flags, create_tiny_model, write_jsonl_file, tmp_path, monkeypatch
):
    judged_queries = []

    def judge_cases(judge, cases):
        judged_queries.extend(case.query for case in cases)
        judge.min_label_mass = 0  # A random model puts little probability on Yes and No.
        return original_judge(judge, cases)

    original_judge = LabelJudge.judge
    monkeypatch.setattr(LabelJudge, "judge", judge_cases)
    answer = {"role": "assistant", "content": "Warm.", "edit": "Cold."}
    messages = [{"role": "user", "content": "Weather?"}, CALL, RESULT, answer]
    data_path = write_jsonl_file(
        [{"user_id": "ana", "messages": messages, "tools": [TOOL], "profile": "Be polite."}]
    )
    flags = [f"--data={data_path}", "--preset=cpu", "--reward=checklist", "--quality_floor=false"]
    flags += [f"--judge={create_tiny_model()}", "--judge_kind=label", "--max_failure_rate=1"]
    flags += [f"--model_name_or_path={create_tiny_model()}", "--max_new_tokens=2", "--num_samples=2"]

    main(["label", *flags, "--pair_sources", "samples", "votes", f"--output_dir={tmp_path / 'run'}"])

    for text in ("Looks up the forecast.", '"city": "Oslo"', "3 degrees"):
        assert any(text in query for query in judged_queries)
    pair = read_jsonl(tmp_path / "run/pairs.jsonl")[-1]
    assert [message["role"] for message in pair["prompt"]] == ["system", "user", "assistant", "tool"]
    assert json.loads(pair["tools"]) == [TOOL]


def test_a_held_out_conversation_takes_its_greeting_and_no_other(write_jsonl_file):
    logs = []
    for subject in ("Tea?", "Rice?", "Eggs?"):
        texts = ["hi", f"Hello, {subject}", subject, f"Boil {subject}"]
        messages = [
            {"role": "assistant", "content": text, "rating": "up"}
            if index % 2
            else {"role": "user", "content": text}
            for index, text in enumerate(texts)
        ]
        logs.append({"user_id": subject, "messages": messages})

    inputs = load_training_inputs(
        DataArguments(data=write_jsonl_file(logs)), None, HeldOutArguments(held_out=1)
    )

    [held_out] = inputs.held_out
    assert held_out.user_id not in {record.user_id for record in [*inputs.feedback, *inputs.train]}
    assert len(inputs.train) == 4
