import json

import pytest

from reward.chat import format_transcript
from reward.data import Preference, Rating, Statement, load_feedback, load_preferences, load_queries
from reward.errors import InputError


def create_chat(*contents, roles=("user", "assistant")):
    return [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]


def create_reply(content):
    return [{"role": "assistant", "content": content}]


SYSTEM = [{"role": "system", "content": "Be kind."}]
PROMPT = SYSTEM + create_chat("Tea?", "Yes.", "Translate:\nmilk")
SHAREGPT_PROMPT = [
    {"from": "human", "value": "Tea?"},
    {"from": "gpt", "value": "Yes."},
    {"from": "human", "value": "Translate:\nmilk"},
]
ALPACA_PROMPT = {
    "system": "Be kind.",
    "history": [["Tea?", "Yes."]],
    "instruction": "Translate:",
    "input": "milk",
}
PAIR = {"chosen": "lait", "rejected": "eau"}
PAIR_ROWS = {
    "openai": {
        "input": {"messages": PROMPT, "tools": []},
        "preferred_output": create_reply("lait"),
        "non_preferred_output": create_reply("eau"),
    },
    "sharegpt": {
        "system": "Be kind.",
        "conversations": SHAREGPT_PROMPT,
        "chosen": {"from": "gpt", "value": "lait"},
        "rejected": {"from": "gpt", "value": "eau"},
    },
    "alpaca": {**ALPACA_PROMPT, **PAIR},
    "older alpaca": {**ALPACA_PROMPT, "output": ["lait", "eau"]},
    "swift": {"messages": PROMPT + create_reply("lait"), "rejected_response": "eau"},
    "swift messages": {
        "messages": PROMPT + create_reply("lait"),
        "rejected_messages": PROMPT + create_reply("eau"),
    },
    "swift query": {
        "system": "Be kind.",
        "history": [["Tea?", "Yes."]],
        "query": "Translate:\nmilk",
        "response": "lait",
        "rejected_response": "eau",
    },
    "role spellings": {
        "prompt": SYSTEM + create_chat("Tea?", "Yes.", "Translate:\nmilk", roles=("Human", "AI")),
        **PAIR,
    },
    "json cells": {
        "prompt": json.dumps(PROMPT),
        **{name: json.dumps(create_reply(PAIR[name])) for name in PAIR},
    },
    "numpy cells": {"prompt": repr(PROMPT).replace("}, {", "}\n {"), **PAIR},
}


@pytest.mark.parametrize("layout", PAIR_ROWS)
def test_pair_layouts_load_as_the_same_preference(layout):
    assert load_preferences([{"user_id": "a", **PAIR_ROWS[layout]}]) == [
        Preference("a", PROMPT, "lait", "eau")
    ]


def create_open_webui_row(**feedback):
    nodes = {}
    for index, message in enumerate(PROMPT[1:] + create_reply("eau")):
        nodes[f"m{index}"] = {**message, "id": f"m{index}", "parentId": f"m{index - 1}" if index else None}
    nodes["sibling"] = {"role": "assistant", "content": "lait", "id": "sibling", "parentId": "m2"}
    chat = {"params": {"system": "Be kind."}, "history": {"messages": nodes, "currentId": "sibling"}}
    return {
        "data": {"rating": -1, **feedback},
        "meta": {"message_id": "m3"},
        "snapshot": {"chat": {"chat": chat}},
    }


RATING_ROWS = {
    "trl": {"prompt": PROMPT, "completion": create_reply("eau"), "label": False},
    "alpaca": {**ALPACA_PROMPT, "output": "eau", "kto_tag": False},
    "sharegpt": {
        "system": "Be kind.",
        "conversations": [*SHAREGPT_PROMPT, {"from": "gpt", "value": "eau"}],
        "kto_tag": False,
    },
    "swift": {"messages": PROMPT + create_reply("eau"), "label": False},
    "swift turns": {
        "system": "Be kind.",
        "conversation": [
            {"human": "Tea?", "assistant": "Yes."},
            {"human": "Translate:\nmilk", "assistant": "eau"},
        ],
        "label": False,
    },
    "open webui": create_open_webui_row(),
    "mixed table": {"prompt": PROMPT, "chosen": None, "rejected": None, "response": "eau", "rating": "👎🏽"},
}


@pytest.mark.parametrize("layout", RATING_ROWS)
def test_rating_layouts_load_as_the_same_rating(write_jsonl_file, layout):
    feedback = load_feedback(write_jsonl_file([{"user_id": "a", **RATING_ROWS[layout]}]))
    assert [record for record in feedback if isinstance(record, Rating)] == [Rating("a", PROMPT, "eau", 0.0)]


def test_open_webui_reason_and_comment_are_one_statement():
    feedback = load_feedback([create_open_webui_row(reason="too_verbose", comment="One word only")])
    assert Statement(None, PROMPT, "too verbose. One word only", "comment", "eau") in feedback


@pytest.mark.parametrize("history", ["User: Tea?\nAssistant: Yes.", json.dumps(create_chat("Tea?", "Yes."))])
def test_bespoke_history_is_a_conversation(history):
    feedback = load_feedback([{"user": "a", "id": "1", "history": history}])
    assert feedback == [Statement("a", create_chat("Tea?"), "Tea?", "conversation")]


def test_prompt_precedes_multi_turn_continuations():
    chosen = create_chat("Which?", "Green.", "Steep it.", roles=("assistant", "user"))
    [pair] = load_preferences(
        [{"prompt": create_chat("Tea?"), "chosen": chosen, "rejected": create_reply("No.")}]
    )
    assert pair == Preference(
        None, create_chat("Tea?"), "Which?\n\nUser: Green.\n\nAssistant: Steep it.", "No."
    )


def test_implicit_prompt_without_spaces_ends_at_the_last_common_sentence():
    [pair] = load_preferences(
        [{"chosen": "请说草的颜色。它是绿色。", "rejected": "请说草的颜色。它是蓝色。"}]
    )
    assert pair == Preference(None, create_chat("请说草的颜色。"), "它是绿色。", "它是蓝色。")


def test_prism_empty_string_is_not_a_response():
    entries = [{"turn": 0, "role": "user", "content": "Tea?"}]
    for content, score in [("Yes.", 90), ("No.", 20), ("EMPTY STRING", 1)]:
        entries.append(
            {"turn": 0, "role": "model", "content": content, "score": score, "if_chosen": score == 90}
        )
    pairs = load_preferences([{"user_id": "a", "conversation_history": entries}])
    assert [pair.rejected for pair in pairs] == ["No."]
    assert pairs.skipped == {"missing text": 1}


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"prompt": "<|im_start|>user\nTea?<|im_end|>\n<|im_start|>assistant\n"}, "chat template"),
        ({"prompt": "<s>[INST] Tea? [/INST]"}, "chat template"),
        ({"chosen": "a<|eot_id|>", "rejected": "b<|eot_id|>"}, "chat template"),
        ({"prompt": "[{'role': 'user', 'content': ...cut]"}, "list or an object as text"),
        ({"prompt": [{"role": "narrator", "content": "Tea?"}]}, "unknown `role`"),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": 5}]}]}, "must be a string"),
        (
            {"chosen": create_chat("Coffee?", "a"), "rejected": create_chat("Coffee?", "b")},
            "does not contain",
        ),
    ],
)
def test_row_that_would_be_misread_is_rejected(columns, cause):
    with pytest.raises(InputError, match=cause):
        load_preferences([{"prompt": "Tea?", **PAIR, **columns}])


def test_question_about_a_template_token_is_text():
    [pair] = load_preferences([{"prompt": "What is <|im_start|>user for?", **PAIR}])
    assert pair.prompt == create_chat("What is <|im_start|>user for?")


@pytest.mark.parametrize("load_records", [load_preferences, load_feedback, load_queries])
def test_column_mapping_that_matches_nothing_is_rejected(load_records):
    with pytest.raises(InputError, match="user_id=uuid matches no column"):
        load_records([{"uid": "a", "prompt": "Tea?", **PAIR}], {"user_id": "uuid"})


TOOL = {"name": "brew", "parameters": {"properties": {"minutes": {"type": "integer", "maximum": 9}}}}
CALL = {"name": "brew", "arguments": {"minutes": 3}}
TOOL_EXCHANGES = {
    "openai": [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {**CALL, "arguments": '{"minutes": 3}'}}],
        },
        {"role": "tool", "content": "done"},
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "name": "brew", "input": {"minutes": 3}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": "done"}]},
    ],
    "sharegpt": [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "done"},
    ],
    "swift": [
        {"role": "tool_call", "content": json.dumps(CALL)},
        {"role": "tool_response", "content": "done"},
    ],
}
CALL_TEXT = '<tool_call>\n{"name": "brew", "arguments": {"minutes": 3}}\n</tool_call>'


@pytest.mark.parametrize("layout", TOOL_EXCHANGES)
def test_tool_use_in_a_prompt_reaches_the_transcript(write_jsonl_file, layout):
    row = {"prompt": create_chat("Tea?") + TOOL_EXCHANGES[layout], "tools": [TOOL], **PAIR}
    [pair] = load_preferences(write_jsonl_file([row]))
    definitions = json.dumps([{"type": "function", "function": TOOL}])
    expected = f"Available tools: {definitions}\n\nUser: Tea?\n\nAssistant: {CALL_TEXT}\n\nTool: done"
    assert format_transcript(pair.prompt) == expected
    assert load_preferences(write_jsonl_file([pair.to_dict()])) == [pair]


@pytest.mark.parametrize("layout", TOOL_EXCHANGES)
def test_response_may_be_a_tool_call(layout):
    [pair] = load_preferences([{"prompt": "Tea?", "chosen": TOOL_EXCHANGES[layout][:1], "rejected": "No."}])
    assert pair.chosen == CALL_TEXT


def test_a_profile_and_custom_instructions_are_both_read():
    row = {"user_id": "u", "profile": "I am a nurse.", "custom_instructions": "Use metric units."}

    assert [statement.text for statement in load_feedback([row])] == ["I am a nurse.\nUse metric units."]
