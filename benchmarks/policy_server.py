"""Measures `serve-policy` against its bare upstream, with 32 clients, for several numbers of users.

Without `--upstream`, the upstream is simulated: it streams at a fixed rate and uses little CPU, as a server
on a GPU does. It echoes the system message, so that every response also verifies the user's profile.
"""

import argparse
import asyncio
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import Process
from pathlib import Path

import aiohttp
import httpx
import psutil
from aiohttp import web

from alignment.storage.output_directory import FEEDBACK_FILE, PROFILES_FILE, RESULTS_FILE
from benchmarks.servers import wait_for_server
from reward.checklist.prompts import format_profile_message, with_profile
from reward.storage.atomic_io import write_jsonl

CLIENT_COUNT = 32
PROMPT = [{"role": "user", "content": "How do I make tea?"}]
VOTE = {"prompt": PROMPT, "chosen": "1. Boil.\n2. Steep.", "rejected": "Which tea?"}
COMMENT_COUNT = 20


@dataclass(frozen=True)
class Target:
    """A server to send requests to. A proxy gets a user's ID, and the bare upstream their profile."""

    url: str
    user_count: int
    process: psutil.Process | None = None


def describe_user(index: int) -> str:
    """Return the synthetic profile of the user with this index."""
    return f"Likes: numbered lists. Dislikes: exclamations. Has sent {index} messages."


def create_run(source: Path, directory: Path, user_count: int) -> None:
    """Copy a run, with synthetic users in place of its own."""
    ignored_names = shutil.ignore_patterns("stages", "checkpoints", RESULTS_FILE, FEEDBACK_FILE)
    shutil.copytree(source, directory, ignore=ignored_names)
    rows = []
    for index in range(user_count):
        profile = describe_user(index)
        rows.append(
            {"user_id": f"user-{index}", "profile": profile, "system": format_profile_message(profile)}
        )
    write_jsonl(directory / PROFILES_FILE, rows)
    write_jsonl(directory / FEEDBACK_FILE, ({"user_id": row["user_id"], **VOTE} for row in rows))


def simulate_upstream(port: int, seconds_per_token: float) -> None:
    """Serve completions that have the request's system message as their first token."""

    async def create_completion(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        start_time = time.monotonic()
        for index in range(body["max_tokens"]):
            await asyncio.sleep(start_time + (index + 1) * seconds_per_token - time.monotonic())
            content = " tea" if index else body["messages"][0]["content"]
            await response.write(
                f"data: {json.dumps({'choices': [{'delta': {'content': content}}]})}\n\n".encode()
            )
        await response.write(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", create_completion)
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def find_free_port() -> int:
    """Return an unused loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        return server_socket.getsockname()[1]


@contextmanager
def start_proxy(source: Path, upstream_url: str, user_count: int) -> Iterator[Target]:
    """Run `serve-policy` on a copy of a run with `user_count` users, and print the cost of its startup."""
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory) / "run"
        create_run(source, run, user_count)
        port = find_free_port()
        flags = [f"--run={run}", f"--upstream={upstream_url}", f"--port={port}"]
        with subprocess.Popen([sys.executable, "-m", "alignment", "serve-policy", *flags]) as process:
            try:
                wait_for_server(f"http://127.0.0.1:{port}")
                target = Target(f"http://127.0.0.1:{port}/v1", user_count, psutil.Process(process.pid))
                asyncio.run(send_requests(target, 1, 1, token_count=1, verify=False))
                memory_mib = psutil.Process(process.pid).memory_info().rss / 2**20
                cpu_seconds = get_cpu_seconds(target)
                print(f"{user_count:,} users: {cpu_seconds:.2f} CPU s to start, {memory_mib:.0f} MiB")
                yield target
            finally:
                process.terminate()


def get_cpu_seconds(target: Target) -> float:
    """Return the CPU time of a proxy so far, or 0 for the upstream."""
    return sum(target.process.cpu_times()[:2]) if target.process else 0.0


async def send_requests(
    target: Target, client_count: int, request_count: int, token_count: int, verify: bool
) -> list[float]:
    """Stream `request_count` completions for random users from each client, and return their latencies."""
    latencies = []

    async def run_client(session: aiohttp.ClientSession) -> None:
        for _ in range(request_count):
            user_index = random.randrange(target.user_count)
            chat = with_profile(PROMPT, describe_user(user_index))
            body = (
                {"user": f"user-{user_index}", "messages": PROMPT} if target.process else {"messages": chat}
            )
            options = {"stream": True, "max_tokens": token_count, "ignore_eos": True}
            start_time = time.perf_counter()
            async with session.post(f"{target.url}/chat/completions", json={**body, **options}) as response:
                text = await response.text()
            latencies.append(time.perf_counter() - start_time)
            if "[DONE]" not in text or (verify and json.dumps(chat[0]["content"]) not in text):
                raise RuntimeError(f"{target.url} gave an incomplete answer, or another user's profile.")

    # llama.cpp closes a connection after a stream, so no client reuses one.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
    return latencies


def compare_targets(targets: Sequence[Target], args: argparse.Namespace) -> None:
    """Time the targets in interleaved rounds, and print each one's medians. The first is the upstream."""
    request_count = CLIENT_COUNT * args.requests
    rates: dict[Target, list[float]] = {target: [] for target in targets}
    latencies: dict[Target, list[float]] = {target: [] for target in targets}
    start_cpu_seconds = {target: get_cpu_seconds(target) for target in targets}
    for _ in range(args.rounds):
        for target in random.sample(targets, len(targets)):
            start_time = time.perf_counter()
            round_requests = send_requests(
                target, CLIENT_COUNT, args.requests, args.tokens, not args.upstream
            )
            latencies[target] += asyncio.run(round_requests)
            rates[target].append(request_count / (time.perf_counter() - start_time))

    for target in targets:
        ratios = [rate / bare_rate for rate, bare_rate in zip(rates[target], rates[targets[0]], strict=True)]
        cpu_seconds = (get_cpu_seconds(target) - start_cpu_seconds[target]) / len(latencies[target])
        name = f"{target.user_count:,} users" if target.process else "bare upstream"
        print(
            f"{name}: {statistics.median(rates[target]):.1f} requests/s, "
            f"{statistics.median(ratios):.1%} of bare ({min(ratios):.1%} to {max(ratios):.1%}), "
            f"latency {1000 * statistics.median(latencies[target]):.0f} ms, "
            f"proxy CPU {1000 * cpu_seconds:.2f} ms per request"
        )


def time_feedback(target: Target) -> None:
    """Print the CPU time of the first comment, which loads the writer, and the mean of the later ones."""
    cpu_seconds = [get_cpu_seconds(target)]
    for index in range(1 + COMMENT_COUNT):
        row = {"user_id": f"user-{index}", "prompt": PROMPT, "response": "Boil.", "feedback": "Too short."}
        httpx.post(f"{target.url}/votes", json={"rows": [row]}, timeout=None).raise_for_status()
        cpu_seconds.append(get_cpu_seconds(target))
    first_seconds = cpu_seconds[1] - cpu_seconds[0]
    mean_ms = 1000 * (cpu_seconds[-1] - cpu_seconds[1]) / COMMENT_COUNT
    print(
        f"{target.user_count:,} users: first comment {first_seconds:.2f} CPU s, later ones {mean_ms:.0f} ms"
    )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True, help="Output directory of a dpo or grpo run.")
    parser.add_argument("--upstream", help="URL of a real server, ending in /v1.")
    parser.add_argument("--users", type=int, nargs="+", default=[100, 100_000])
    parser.add_argument("--tokens", type=int, default=32, help="Tokens per completion.")
    parser.add_argument("--token_ms", type=float, default=20, help="Milliseconds per simulated token.")
    parser.add_argument("--requests", type=int, default=4, help="Requests per client and round.")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    random.seed(0)

    with ExitStack() as stack:
        upstream_url = args.upstream
        if not upstream_url:
            port = find_free_port()
            upstream_url = f"http://127.0.0.1:{port}/v1"
            simulator = Process(target=simulate_upstream, args=(port, args.token_ms / 1000))
            simulator.start()
            stack.callback(simulator.terminate)
        proxies = [stack.enter_context(start_proxy(args.run, upstream_url, count)) for count in args.users]
        compare_targets([Target(upstream_url, max(args.users)), *proxies], args)
        for proxy in proxies:
            time_feedback(proxy)


if __name__ == "__main__":
    main()
