"""The requests here are those of OpenRLHF 0.11 and the calls those of verl 0.10."""

import ast
import json
import runpy
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import trl
from transformers.utils.chat_template_utils import render_jinja_template

from reward import ChecklistReward
from reward.checklist.prompts import with_profile
from reward.serving.templated_text import extract_completion, extract_profile, parse_templated_prompt

VERL_PATH = Path(__file__).parents[3] / "recipes/verl_reward.py"
CHAT = [
    {"role": "user", "content": "How do I make tea?"},
    {"role": "assistant", "content": "Which kind?"},
    {"role": "user", "content": "Green tea, for two people."},
]
COMPLETIONS = ["1. Boil.\n2. Steep.\n3. Pour.", "Which tea do you have?"]
USER_IDS = ["likes-lists", "likes-questions"]
TEMPLATE_NAMES = """qwen3 qwen2_5 smollm2 llama3_1 gemma3 gemma4 gptoss phi3 phi4 glm4moe deepseekv3
    deepseek_r1_distill mistral_7b_v0_3 mistral_nemo olmo3_instruct""".split()  # noqa: SIM905
compute_score = runpy.run_path(str(VERL_PATH))["compute_score"]


def render_prompt(chat, template_name="qwen3"):
    template = (Path(trl.__file__).parent / f"chat_templates/{template_name}.jinja").read_text()
    [text], _ = render_jinja_template(
        [chat], chat_template=template, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
    )
    return text


def post_rollout(url, completion, label, profile="", **options):
    prompt = render_prompt(with_profile(CHAT, profile))
    body = {"query": [f"{prompt}{completion}<|im_end|>"], "prompts": [prompt], "labels": [label]}
    return httpx.post(f"{url}/get_reward", json=body, timeout=60, **options)


def fail_judgments(prompts, completions, **_):
    return [None] * len(prompts)


@pytest.fixture
def reward(tiny_judge, votes):
    return ChecklistReward(tiny_judge, "probe", history=votes[:8] + votes[12:20], quality_floor=False)


def test_both_trainers_get_the_reward_of_each_user(server, reward):
    server.start(reward)
    for user_id in USER_IDS:
        expected_rewards = reward([CHAT] * 2, COMPLETIONS, user_id=[user_id] * 2)
        assert np.argmax(expected_rewards) == USER_IDS.index(user_id)

        for completion, expected in zip(COMPLETIONS, expected_rewards, strict=True):
            for label in (user_id, json.dumps({"user_id": user_id, "prompt": CHAT})):
                body = post_rollout(server.url, completion, label, profile="Likes tea.").json()
                assert body["rewards"] == body["scores"] == [pytest.approx(expected, abs=1e-5)]
                assert body["extra_logs"] == {"is_personal": [1], "judgment_failed": [0]}

            extra_info = {"user_id": user_id, "prompt": np.array(CHAT), "num_turns": np.int32(2)}
            result = compute_score(
                data_source="chats",
                solution_str=completion,
                ground_truth="",
                extra_info=extra_info,
                url=server.url,
                reward_router_address=None,
            )
            assert result == {
                "score": pytest.approx(expected, abs=1e-5),
                "is_personal": 1,
                "judgment_failed": 0,
            }

    assert post_rollout(server.url, "Boil.", "unknown").json()["extra_logs"]["is_personal"] == [0]


def test_without_a_label_the_profile_in_the_prompt_identifies_the_user(server):
    calls = []

    def record_call(prompts, completions, **columns):
        calls.append((prompts, completions, columns))
        return [1.0]

    server.start(record_call)
    post_rollout(server.url, "Boil.", "", profile="Likes tea.")

    assert calls == [([CHAT], ["Boil."], {"user_id": [None], "profile": ["Likes tea."]})]


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_messages_are_recovered_from_real_chat_templates(template_name):
    text = render_prompt(with_profile(CHAT, "Likes tea."), template_name)
    chat, profile = extract_profile(parse_templated_prompt(text))

    assert profile == "Likes tea."
    assert [message for message in chat if message["role"] == "user"] == [CHAT[0], CHAT[2]]
    assert chat[-1] == CHAT[-1]


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("{prompt}Boil it.<|im_end|><|endoftext|>", "Boil it."),
        ("{truncated}Boil it.", "Boil it."),
        ("\ufffd{respaced}Boil it.", "Boil it."),
        ("{prompt}No.<|im_start|>assistant\nYes.", "No.<|im_start|>assistant\nYes."),
    ],
)
def test_the_completion_is_what_follows_the_prompt(sequence, expected):
    prompt = render_prompt(CHAT)
    sequence = sequence.format(prompt=prompt, truncated=prompt[40:], respaced=prompt.replace("\n", " \n"))

    assert extract_completion(sequence, prompt) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"query": ["Tea? Boil."], "prompts": []}, "equal lengths"),
        ({"query": ["Rice? Boil."], "prompts": ["Tea?"]}, "Row 1: `query` does not start with its prompt"),
        ({"query": ["<|HUMAN|>Tea?A."], "prompts": ["<|HUMAN|>Tea?"]}, "chat template is unknown"),
        ({"query": ["Tea? Boil."], "prompts": ["Tea?"], "labels": ["{'a'}"]}, "not valid JSON"),
    ],
)
def test_an_unreadable_rollout_is_rejected(server, body, cause):
    server.start(fail_judgments)
    response = httpx.post(f"{server.url}/get_reward", json=body)

    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_a_failed_judgment_has_a_reward_only_if_one_is_configured(server):
    server.start(fail_judgments)
    arguments = ("chats", "Boil.", "", {"user_id": "ann", "question": "Tea?"}, server.url)

    assert post_rollout(server.url, "Boil.", "ann").status_code == 503
    with pytest.raises(RuntimeError, match="A judgment failed"):
        compute_score(*arguments)

    body = post_rollout(server.url, "Boil.", "ann", params={"failure_reward": -1}).json()
    assert body["rewards"] == [-1]
    assert body["extra_logs"]["judgment_failed"] == [1]
    assert compute_score(*arguments, failure_reward=-1) == {
        "score": -1,
        "is_personal": 0,
        "judgment_failed": 1,
    }


def test_each_trainer_can_send_the_token(server, monkeypatch):
    server.start(lambda prompts, completions, **_: [0.5], token="secret-token")
    arguments = ("chats", "Boil.", "", {"user_id": "ann", "prompt": "Tea?"}, server.url)

    assert post_rollout(server.url, "Boil.", "ann", auth=("any", "wrong")).status_code == 401
    assert post_rollout(server.url, "Boil.", "ann", auth=("any", "secret-token")).json()["rewards"] == [0.5]
    monkeypatch.setenv("PERSONAL_ALIGN_TOKEN", "wrong")
    with pytest.raises(RuntimeError, match="answered 401"):
        compute_score(*arguments)
    monkeypatch.setenv("PERSONAL_ALIGN_TOKEN", "secret-token")
    assert compute_score(*arguments)["score"] == 0.5


def test_verl_rows_must_name_their_user(server):
    with pytest.raises(ValueError, match="must have `prompt` and `user_id`"):
        compute_score("chats", "Boil.", "", {"prompt": "Tea?", "index": 0}, server.url)


def test_the_verl_file_needs_only_python_3_10():
    tree = ast.parse(VERL_PATH.read_text(), feature_version=(3, 10))
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [node.names[0].name for node in ast.walk(tree) if isinstance(node, ast.Import)]

    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names
