"""Conversations as other APIs, LLaMA-Factory and Open WebUI write them, in JSON and in CSV cells."""

import csv
import html
import json

import pytest

from reward.data import Preference, Rating, load_feedback, load_preferences
from reward.errors import InputError
from reward.tool_use import split_tools

QUESTION = {"role": "user", "content": "Weather?"}
FUNCTION = {"name": "get_weather", "arguments": {"city": "Oslo"}}
CALL_TEXT = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}
RESPONSES = {"chosen": "Cold.", "rejected": "Warm."}
SHAREGPT_QUESTION = {"from": "human", "value": "Weather?"}

TOOL_CONVERSATIONS = {
    "responses_api": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "call_id": "c", "output": '{"celsius": 3}'},
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Weather?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "I should look it up.", "thought": True},
                {"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}},
            ],
        },
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "get_weather", "response": {"celsius": 3}}}],
        },
    ],
    "langchain": [
        {"type": "human", "data": {"content": "Weather?"}},
        {
            "type": "ai",
            "data": {"content": "", "tool_calls": [{"name": "get_weather", "args": {"city": "Oslo"}}]},
        },
        {"type": "tool", "data": {"content": '{"celsius": 3}'}},
    ],
    "object_result": [
        QUESTION,
        {"role": "assistant", "tool_calls": [FUNCTION]},
        {"role": "tool", "content": {"celsius": 3}},
    ],
    "llama_factory": [
        SHAREGPT_QUESTION,
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "observation", "value": '{"celsius": 3}'},
    ],
}


def write_csv_file(directory, rows):
    """Write lists and objects as pandas does: as Python literals."""
    path = directory / "rows.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def create_open_webui_record(answer_node, **question_fields):
    nodes = {
        "q": {**QUESTION, "parentId": None, **question_fields},
        "a": {"role": "assistant", "parentId": "q", **answer_node},
    }
    return {
        "user_id": "ana",
        "data": {"rating": -1.0, "reason": "Other"},
        "meta": {"message_id": "a"},
        "snapshot": {"chat": {"chat": {"history": {"messages": nodes}}}},
    }


def list_ratings(rows):
    return [record for record in load_feedback(rows) if isinstance(record, Rating)]


@pytest.mark.parametrize("name", TOOL_CONVERSATIONS)
def test_tool_use_is_read_from_each_api(name, write_jsonl_file):
    [pair] = load_preferences(write_jsonl_file([{"prompt": TOOL_CONVERSATIONS[name], **RESPONSES}]))

    assert [message["role"] for message in pair.prompt] == ["user", "assistant", "tool"]
    assert [message["content"] for message in pair.prompt] == ["Weather?", "", '{"celsius": 3}']
    assert pair.prompt[1]["tool_calls"][0]["function"] == FUNCTION


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [{"name": "get_weather", "input_schema": SCHEMA}]},
        {"tools": [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]},
        {"tools": [{"functionDeclarations": [TOOL["function"]]}]},
        {"functions": [TOOL["function"]]},
    ],
)
def test_tool_definitions_get_the_form_that_chat_templates_read(columns):
    [pair] = load_preferences([{"prompt": "Weather?", **RESPONSES, **columns}])

    assert split_tools(pair.prompt)[1] == [TOOL]


def test_a_refusal_is_the_text_of_its_response():
    refusal = {"role": "assistant", "content": None, "refusal": "I cannot."}

    [pair] = load_preferences([{"prompt": "Weather?", "chosen": "Cold.", "rejected": [refusal]}])

    assert pair.rejected == "I cannot."


def test_a_message_with_an_image_is_not_read_as_text():
    with pytest.raises(InputError, match="images"):
        load_preferences([{"prompt": [{**QUESTION, "images": ["aGk="]}], **RESPONSES}])


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [SHAREGPT_QUESTION],
            "chosen": {"from": "function_call", "value": json.dumps(FUNCTION)},
            "rejected": {"from": "gpt", "value": "Warm."},
            "tools": [TOOL],
        },
        {
            "input": {"messages": [QUESTION], "tools": [TOOL], "parallel_tool_calls": True},
            "preferred_output": [{"role": "assistant", "tool_calls": [FUNCTION]}],
            "non_preferred_output": [{"role": "assistant", "content": "Warm."}],
        },
        {
            "input": {"messages": [QUESTION], "tools": [TOOL]},
            "preferred_completion": [{"role": "assistant", "tool_calls": [FUNCTION]}],
            "non_preferred_completion": [{"role": "assistant", "content": "Warm."}],
        },
    ],
)
def test_a_layout_gives_the_same_pair_from_a_csv_export(row, tmp_path):
    expected = [Preference(None, [{**QUESTION, "tools": [TOOL]}], CALL_TEXT, "Warm.")]

    assert load_preferences([row]) == expected
    assert load_preferences(write_csv_file(tmp_path, [row])) == expected


def test_reactions_in_csv_cells_are_not_literal_text(tmp_path):
    turn = {"user_id": "ana", "response": "Cold.", "system": "NA", "tools": "nan"}
    rows = [
        {**turn, "prompt": "Oslo?", "regenerations": ["Warm."], "feedback": ""},
        {**turn, "prompt": "Weather?", "regenerations": 2, "feedback": {"rating": "down"}},
    ]

    assert load_feedback(write_csv_file(tmp_path, rows)) == [
        Preference("ana", [{"role": "user", "content": "Oslo?"}], "Cold.", "Warm."),
        Rating("ana", [QUESTION], "Cold.", 0),
    ]


def test_a_sharegpt_system_message_overrides_the_column():
    conversation = [{"from": "system", "value": "Be brief."}, SHAREGPT_QUESTION]

    [pair] = load_preferences([{"conversations": conversation, "system": "Be long.", **RESPONSES}])

    assert pair.prompt[0] == {"role": "system", "content": "Be brief."}


def test_messages_that_continue_a_prompt_follow_it():
    row = {"prompt": "Weather?", "messages": [{"role": "assistant", "content": "Cold.", "rating": "up"}]}

    assert list_ratings([row]) == [Rating(None, [QUESTION], "Cold.", 1)]


def test_a_history_of_text_is_the_earlier_turns_or_an_error():
    row = {"prompt": "Weather?", **RESPONSES}

    [pair] = load_preferences([{**row, "history": "User: I am in Oslo.\nAssistant: Noted."}])

    assert [message["content"] for message in pair.prompt] == ["I am in Oslo.", "Noted.", "Weather?"]
    with pytest.raises(InputError, match="`history` must be a list"):
        load_preferences([{**row, "history": "I am in Oslo."}])


def test_a_rated_response_with_a_chat_template_applied_is_an_error():
    with pytest.raises(InputError, match="`response` already has a chat template"):
        load_feedback([{"prompt": "Weather?", "completion": "Cold.<|im_end|>", "label": True}])


def test_open_webui_reasoning_is_removed_and_its_tool_use_is_converted():
    arguments = html.escape(json.dumps(json.dumps(FUNCTION["arguments"])))
    content = (
        '<details type="reasoning" done="true" duration="2">\n<summary>Thought</summary>\n> Hm.\n</details>\n'
        f'<details type="tool_calls" done="true" id="c" name="get_weather" arguments="{arguments}" '
        'result="&quot;3 C&quot;">\n<summary>Tool Executed</summary>\n</details>\nCold.'
    )

    [rating] = list_ratings([create_open_webui_record({"content": content})])

    assert rating.response == "Cold."
    assert [message["content"] for message in rating.prompt] == ["Weather?", "", "3 C"]
    assert rating.prompt[1]["tool_calls"][0]["function"] == FUNCTION


def test_open_webui_record_with_an_image_is_skipped_and_counted():
    text_record = create_open_webui_record({"content": "Cold."})
    image_record = create_open_webui_record(
        {"content": "A cloud."}, files=[{"type": "image", "url": "a.png"}]
    )

    feedback = load_feedback([text_record, image_record])

    assert [record.response for record in feedback if isinstance(record, Rating)] == ["Cold."]
    assert feedback.skipped == {"not only text": 1}
