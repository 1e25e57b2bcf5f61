"""The deviations of hosted APIs from OpenAI's, each on a mock that follows the provider's public reports."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tenacity import wait_none

from reward.chat import parse_chat
from reward.checklist.json_replies import extract_json_text
from reward.checklist.judges import JudgeInput, LabelJudge, OneCallJudge, load_judge
from reward.checklist.writers.prompted import PromptedWriter
from reward.checklist.writers.protocol import ChecklistRequest, UserContext
from reward.errors import InputError
from reward.models.backends.server_errors import describe_server_error
from reward.models.loading import load_model
from reward.models.protocol import GenerationRequest, SamplingParams
from reward.storage.cache import ResultCache

JUDGE_INPUT = JudgeInput("Likes lists.", "Tea?", "1. Boil.", ("The response is a list.",))
CRITERION = {"evidence": "lists", "criterion": "The response is a list.", "label": "Essential"}
TOP_LOGPROBS = {"Yes": -0.2231435513, "No": -1.6094379124}  # probabilities 0.8 and 0.2
OPENAI_PARAMETERS = {
    "model",
    "messages",
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "seed",
}
OPENAI_PARAMETERS |= {"logprobs", "top_logprobs", "response_format", "reasoning_effort"}
REASONING_TOKENS = 300


class RejectedError(Exception):
    def __init__(self, message, status_code=400):
        self.status_code = status_code
        self.body = {"error": {"message": message}}


def reject_unknown(body, known_names):
    for name in body.keys() - known_names:
        raise RejectedError(f"Unknown parameter: {name!r}.")


def build_choice(body):
    """Answer as a compliant server does."""
    prompt = body["messages"][-1]["content"]
    content = "Yes"
    if "Score how well" in prompt:
        content = '{"1": 10}'
    elif "You write checklists" in prompt:
        content = json.dumps({"criteria": [CRITERION]})
    choice = {"message": {"content": content}, "finish_reason": "stop"}
    if body.get("logprobs"):
        top_logprobs = [{"token": token, "logprob": value} for token, value in TOP_LOGPROBS.items()]
        choice["logprobs"] = {"content": [{"top_logprobs": top_logprobs}]}
    return choice


def answer_as_sglang(body):
    if body.get("top_k") == 0:
        raise RejectedError("top_k must be -1 (disable) or at least 1, got 0.")
    return build_choice(body)


def answer_as_gemini(body):
    reject_unknown(body, OPENAI_PARAMETERS - {"seed", "logprobs", "top_logprobs"})
    if {"max_tokens", "max_completion_tokens"} <= body.keys():
        raise RejectedError("max_tokens and max_completion_tokens cannot both be set")
    return build_choice(body)


def answer_as_together(body):
    logprobs = {"tokens": ["Yes"], "top_logprobs": [TOP_LOGPROBS]} if body.get("logprobs") else None
    return build_choice(body) | {"finish_reason": "eos", "logprobs": logprobs}


def answer_as_ollama(body):
    assert "max_tokens" in body
    if body.get("reasoning_effort") != "none":
        return {"message": {"content": "", "reasoning": "Hm"}, "finish_reason": "length"}
    return build_choice(body)


def answer_as_openai_reasoning_model(body):
    reject_unknown(body, OPENAI_PARAMETERS - {"max_tokens", "top_p"})
    if body.get("temperature", 1) != 1:
        raise RejectedError("'temperature' does not support this value. Only the default (1) is supported.")
    if body.get("reasoning_effort") == "none":
        raise RejectedError("'reasoning_effort' does not support 'none' with this model.")
    if body.get("logprobs"):
        raise RejectedError("You are not allowed to request logprobs from this model", 403)
    if body["max_completion_tokens"] < REASONING_TOKENS:
        raise RejectedError("Could not finish the message because the output limit was reached.")
    return build_choice(body)


def answer_with_inline_reasoning(body):
    if body["max_tokens"] < REASONING_TOKENS:
        return build_choice(body) | {"message": {"content": "<think>"}, "finish_reason": "length"}
    choice = build_choice(body)
    choice["message"]["content"] = f"<think>Hm.</think>\n{choice['message']['content']}"
    return choice


def answer_with_few_logprobs(body):
    if body.get("top_logprobs", 0) > 5 or body["max_tokens"] < 16 or body.get("temperature") == 0:
        raise RejectedError("A value is out of range.", 422)
    return build_choice(body)


def answer_without_logprobs(body):
    if body.get("logprobs"):
        raise RejectedError("You are not allowed to request logprobs from this model", 403)
    return build_choice(body)


def answer_without_structured_output(body):
    if "response_format" in body:
        raise RejectedError("This response_format type is unavailable.")
    choice = build_choice(body) | {"logprobs": None}
    if choice["message"]["content"].startswith("{"):
        choice["message"]["content"] = f"Here it is:\n```json\n{choice['message']['content']}\n```\nDone."
    return choice


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_json(*self.server.model_list)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        try:
            self.send_json(200, {"choices": [self.server.answer(body)]})
        except RejectedError as error:
            self.send_json(error.status_code, error.body)

    def send_json(self, status_code, value):
        self.send_response(status_code)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("reward.network.wait_random_exponential", lambda *_, **__: wait_none())
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.model_list = (200, {"data": [{"id": "mock"}]})
        server.answer = build_choice
        server.bodies = []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def write_checklist(model, max_criteria=6):
    request = ChecklistRequest(UserContext(profile="Likes lists."), "Tea?")
    [checklist] = PromptedWriter(model, max_criteria).write([request], ResultCache())
    return checklist


@pytest.mark.parametrize(
    ("answer", "judge_class", "expected_warning"),
    [
        (build_choice, LabelJudge, ""),
        (answer_as_sglang, LabelJudge, ""),
        (answer_as_together, LabelJudge, ""),
        (answer_as_ollama, LabelJudge, ""),
        (answer_with_few_logprobs, LabelJudge, ""),
        (answer_as_gemini, OneCallJudge, "rejects `seed` (status 400: Unknown parameter: 'seed'.)"),
        (answer_as_openai_reasoning_model, OneCallJudge, "Only the default (1) is supported"),
        (answer_with_inline_reasoning, OneCallJudge, "reasons before it answers"),
        (answer_without_logprobs, OneCallJudge, "status 403: You are not allowed to request logprobs"),
        (answer_without_structured_output, OneCallJudge, "constrained by the prompt alone"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_server_samples_writes_and_judges(server, caplog, answer, judge_class, expected_warning):
    server.answer = answer

    model = load_model(server.url)
    judge = load_judge(model)
    [verdict] = judge.judge([JUDGE_INPUT])
    [samples] = model.generate([GenerationRequest(parse_chat("Tea?"), n=2)], SamplingParams(8, 0.8, 0))
    checklist = write_checklist(model)

    assert isinstance(judge, judge_class)
    assert verdict.scores == pytest.approx([0.8 if judge_class is LabelJudge else 1.0])
    assert [(sample.text, sample.finished) for sample in samples] == [("Yes", True)] * 2
    assert [item.criterion for item in checklist.criteria] == [CRITERION["criterion"]]
    assert expected_warning in caplog.text
    assert any(record.levelno >= logging.WARNING for record in caplog.records) == bool(expected_warning)


def test_a_compliant_server_is_probed_twice_and_gets_every_setting(server):
    model = load_model(server.url)
    assert len(server.bodies) == 2

    model.generate([GenerationRequest(parse_chat("Tea?"), n=2)], SamplingParams(8, 0.7, 40))

    first_body, second_body = server.bodies[2:]
    assert (first_body["max_tokens"], first_body["temperature"], first_body["top_k"]) == (8, 0.7, 40)
    assert first_body["seed"] != second_body["seed"]


def test_one_rejected_parameter_does_not_remove_the_others(server):
    def answer(body):
        if "min_p" in body or body.get("top_k", 1) < 1:
            raise RejectedError("Unsupported.")
        return build_choice(body)

    server.answer = answer
    model = load_model(server.url)
    model.generate([GenerationRequest(parse_chat("Tea?"))], SamplingParams(8, 0.7, 40))

    assert model.has_logprobs
    assert server.bodies[-1]["top_k"] == 40
    assert server.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize("status_code", [400, 500])
def test_a_schema_loses_only_its_bounds_and_the_writer_enforces_them(server, status_code):
    items = [CRITERION | {"criterion": f"The response has {count} items."} for count in range(4)]

    def answer(body):
        if "pattern" in json.dumps(body.get("response_format")):
            raise RejectedError("'pattern' is not permitted.", status_code)
        return build_choice(body) | {"message": {"content": json.dumps({"criteria": items})}}

    server.answer = answer
    checklist = write_checklist(load_model(server.url), max_criteria=2)

    assert server.bodies[-1]["response_format"]["json_schema"]["schema"]["required"] == ["criteria"]
    assert len(checklist.criteria) == 2
    assert checklist.cuts == ("checklist",)


@pytest.mark.parametrize(
    ("model_list", "expected_context_length"),
    [
        ((200, [{"id": "mock", "context_length": 32768}, {"id": "other"}]), 32768),
        ((200, {"data": [{"id": "models/mock"}]}), 8192),
        ((200, {"data": [{"id": "mock:latest"}]}), 8192),
        ((404, {"error": "Not found"}), 8192),
    ],
)
def test_a_named_model_is_found_in_every_form_of_list(server, model_list, expected_context_length):
    server.model_list = model_list

    model = load_model(f"{server.url}#mock")

    assert server.bodies[-1]["model"] == "mock"
    assert model.context_length == expected_context_length


@pytest.mark.parametrize(
    ("status_code", "expected"), [(402, "minimal chat request"), (403, "rejected the API key")]
)
def test_an_unusable_server_is_reported_at_once_with_its_reason(server, status_code, expected):
    def answer(_):
        raise RejectedError("Insufficient balance.", status_code)

    server.answer = answer
    with pytest.raises(InputError, match=rf"{expected} \(status {status_code}: Insufficient balance"):
        load_model(server.url)


@pytest.mark.parametrize("status_code", [400, 403, 500])
def test_a_rejected_prompt_is_logged_without_its_text_or_the_key(server, caplog, monkeypatch, status_code):
    def answer(body):
        if "Zoë" in body["messages"][0]["content"]:
            raise RejectedError(f"Flagged by moderation: {body['messages']} for key sk-9fQ", status_code)
        return build_choice(body)

    monkeypatch.setenv("PERSONAL_ALIGN_API_KEY", "sk-9fQx7")
    server.answer = answer
    requests = [GenerationRequest(parse_chat(prompt)) for prompt in ("Zoë has\ndiabetes, 555-0100", "Tea?")]

    [rejected], [accepted] = load_model(server.url).generate(requests, SamplingParams(8))

    assert rejected.failure
    assert accepted.text == "Yes"
    assert f"status {status_code}: Flagged by moderation" in caplog.text
    assert not any(text in caplog.text for text in ("Zo", "diabetes", "0100", "9fQ"))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(), st.sampled_from([str, repr, ascii, json.dumps]), st.integers(0, 6))
def test_no_quotation_of_a_request_survives_in_a_reason(text, quote, start):
    prompt = f"{text}Qzjx{text}Qzjx王"
    body = json.dumps([{"error": {"message": f"Bad value: {quote(prompt[start:])}"}}])

    reason = describe_server_error(body, [prompt])

    assert "zjx" not in reason
    assert "王" not in reason


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('```JSON\n{"1": 3}\n```', '{"1": 3}'),
        ('Scores:\n```\n{"1": 3}```\nDone.', '{"1": 3}'),
        ('```json\n{"a": "Use ```py fences."}\n```', '{"a": "Use ```py fences."}'),
        ('```json\n{"1": ', '{"1":'),
    ],
)
def test_json_is_extracted_from_its_code_fence(reply, expected):
    assert extract_json_text(reply).strip() == expected


def test_a_reply_with_two_code_fences_is_not_read_as_scores():
    reply = 'It says\n```json\n{"1": 10}\n```\nbut I give\n```json\n{"1": 1}\n```'
    assert extract_json_text(reply) == reply
