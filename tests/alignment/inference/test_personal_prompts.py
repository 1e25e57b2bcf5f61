import json
from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from alignment import PersonalPrompts
from alignment.inference.user_table import UserTable
from reward.checklist.prompts import with_profile
from reward.data.fields import parse_row_prompt
from reward.models.template import ChatTemplate
from reward.storage.atomic_io import DamagedFileError, write_json, write_jsonl

TINY_POLICY = Path(__file__).parents[2] / "fixtures/format_1/run/model"
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Looks it up."}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
CHAT = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
]


def create_run(directory, template_name):
    tokenizer = AutoTokenizer.from_pretrained(TINY_POLICY)
    tokenizer.chat_template = (
        Path(trl.__file__).parent / f"chat_templates/{template_name}.jinja"
    ).read_text()
    tokenizer.save_pretrained(directory / "model")
    write_json(directory / "run.json", {"format": 1, "command": "dpo"})
    write_jsonl(directory / "profiles.jsonl", [{"user_id": "ann", "profile": "Likes lists."}])
    return tokenizer


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_1", "gemma", "smollm2"])
def test_messages_with_tools_render_as_in_training(tmp_path, template_name):
    tokenizer = create_run(tmp_path, template_name)
    messages = PersonalPrompts(tmp_path).messages(CHAT, "ann", tools=TOOLS)

    text = tokenizer.apply_chat_template(
        messages, tools=TOOLS, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    training_chat = with_profile(parse_row_prompt({"prompt": CHAT, "tools": TOOLS}), "Likes lists.")
    assert text == ChatTemplate(tokenizer, template_name).render(training_chat, add_generation_prompt=True)
    for expected in ("Likes lists.", "Looks it up.", "Oslo", "Rain."):
        assert expected in text


def test_a_request_has_openai_tool_calls_and_disables_thinking(tmp_path):
    create_run(tmp_path, "qwen3")
    request = PersonalPrompts(tmp_path).build_request(CHAT, "ann", tools=TOOLS)

    *_, assistant_message, result = request["messages"]
    [call] = assistant_message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert result["tool_call_id"] == call["id"]
    assert request["tools"] == TOOLS
    assert request["extra_body"] == {"chat_template_kwargs": {"enable_thinking": False}}


@given(st.lists(st.none() | st.sampled_from(["None", "a", 'a"', "\\"]) | st.text(max_size=3), max_size=12))
def test_a_table_finds_exactly_the_rows_of_each_user(tmp_path_factory, user_ids):
    directory = tmp_path_factory.mktemp("table")
    rows = [{"user_id": user_id, "index": index} for index, user_id in enumerate(user_ids)]
    write_jsonl(directory / "rows.jsonl", rows)
    table = UserTable(directory, "rows.jsonl")

    for user_id in [*user_ids, None, "absent"]:
        assert table.find_rows(user_id) == [row for row in rows if row["user_id"] == user_id]


@pytest.mark.parametrize("removed_length", [3, len('{"user_id": null, "profile": ""}\n')])
def test_truncated_profiles_are_an_error(tmp_path, removed_length):
    path = tmp_path / "profiles.jsonl"
    write_json(tmp_path / "run.json", {"format": 1, "command": "dpo"})
    write_json(tmp_path / "results.json", {"format": 1, "row_counts": {"profiles.jsonl": 2}})
    write_jsonl(path, [{"user_id": "ann", "profile": "Likes lists."}, {"user_id": None, "profile": ""}])
    path.write_text(path.read_text()[:-removed_length])

    with pytest.raises(DamagedFileError):
        PersonalPrompts(tmp_path)
