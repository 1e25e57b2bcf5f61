"""A policy server in front of a real llama.cpp. The weights are random, so a grammar fixes the answers."""

import asyncio
import json
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from alignment.cli import main
from alignment.serving.server import RequestLimits, create_app
from alignment.serving.upstream import Upstream
from reward.models.checkpoints import Checkpoint
from tests.reward.models.backends.conftest import LlamaServer, write_gguf

TINY_JUDGE = Path(__file__).parents[2] / "fixtures/format_1/models/judge"


@contextmanager
def serve_app(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="critical", timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    while not server.started:
        assert thread.is_alive()
        time.sleep(0.01)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


class RecordingUpstream:
    """Records chat requests, and forwards them to llama.cpp unless `respond(body)` returns a response."""

    def __init__(self, llama_url):
        self.llama = httpx.Client(base_url=llama_url, timeout=60, trust_env=False)
        self.bodies = []
        self.headers = []
        self.respond = lambda body: None
        self.app = FastAPI()
        self.app.add_api_route("/v1/chat/completions", self.create_completion, methods=["POST"])
        self.app.add_api_route("/v1/models", lambda: self.llama.get("/v1/models").json())

    async def create_completion(self, request: Request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        if response := self.respond(body):
            return response
        reply = await asyncio.to_thread(self.llama.post, "/v1/chat/completions", json=body)
        return Response(reply.content, reply.status_code, media_type=reply.headers["content-type"])

    def respond_with_stream(self, generate_chunks):
        self.respond = lambda body: StreamingResponse(generate_chunks(), media_type="text/event-stream")

    def render_last_prompt(self):
        """Return the text that llama.cpp tokenizes for the last request."""
        return self.llama.post("/apply-template", json=self.bodies[-1]).json()["prompt"]


class PolicyServer:
    """A running policy server, with the official client and a plain one."""

    def __init__(self, url, token):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=token or "none", max_retries=0)
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def create_completion(self, user, messages="Tea?", answers=("Boil.",), extra_body=None, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        grammar = "root ::= " + " | ".join(map(json.dumps, answers))
        extra_body = {"grammar": grammar, **(extra_body or {})}
        return self.client.chat.completions.create(
            model="smol", messages=messages, user=user, max_tokens=96, extra_body=extra_body, **options
        )

    def post_votes(self, *rows):
        response = self.http.post("/votes", json={"rows": rows})
        assert response.status_code == 200, response.text
        return response.json()

    def get_profile(self, user_id):
        return self.http.get(f"/users/{user_id}").json()["profile"]


@pytest.fixture(scope="session")
def trained_run(data_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served-run")
    flags = ["--writer=probe", f"--judge={TINY_JUDGE}", "--reward=checklist", "--pair_sources=votes"]
    flags += ["--max_new_tokens=2", "--held_out=1", "--eval_samples=1", "--max_steps=1"]
    main(["dpo", *data_flags, *flags, f"--output_dir={directory}"])
    return directory


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))


@pytest.fixture(scope="session")
def tiny_llama_server(create_tiny_model, tmp_path_factory, find_free_port, start_server):
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server is not on the PATH; .ci/run installs it")
    model_path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    write_gguf(Checkpoint(create_tiny_model(), "float32"), model_path)
    return LlamaServer(model_path, find_free_port(), start_server)


@pytest.fixture
def upstream(tiny_llama_server):
    recorder = RecordingUpstream(tiny_llama_server.url)
    with serve_app(recorder.app) as recorder.url:
        yield recorder


@pytest.fixture
def start_policy_server(run, upstream):
    """A function that starts another server on the same run."""
    with ExitStack() as stack:

        def start(token=None, upstream_url=upstream.url, timeout=60, **limits):
            app = create_app(run, Upstream(upstream_url, timeout), token, RequestLimits(**limits))
            return PolicyServer(stack.enter_context(serve_app(app)), token)

        yield start


@pytest.fixture
def server(start_policy_server):
    return start_policy_server()
