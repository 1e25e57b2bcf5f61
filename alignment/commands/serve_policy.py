"""`personal-align serve-policy`: an OpenAI-compatible endpoint that adds each user's profile."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from alignment.commands.serve import ServerArguments
from alignment.config.arguments import define_option
from alignment.config.parser import parse_command
from alignment.export.source import list_failed_gates
from alignment.report.console import print_text
from alignment.serving.server import RequestLimits, create_app
from alignment.serving.upstream import Upstream
from reward.errors import InputError
from reward.serving.base_server import read_token, run_app


@dataclass
class ServedPolicyArguments:
    """The run whose users are served, and the server that has its policy."""

    run: str = define_option("", "Output directory of `dpo` or `grpo`. Posted feedback is stored in it.")
    upstream: str = define_option(
        "", "URL of the OpenAI-compatible server with the policy. #MODEL at its end selects the model."
    )
    upstream_timeout: PositiveFloat = define_option(
        600.0, "Maximum seconds without data from the upstream; HTTP 504 after it."
    )
    max_candidates: PositiveInt = define_option(
        RequestLimits.max_candidates, "Maximum completions that one best-of-N or refinement request samples."
    )
    trust_expert_code: bool = define_option(
        False, "Let the run's reward run its own code: a fusion expert's, or a custom reward function."
    )


@dataclass
class PolicyServerArguments(ServerArguments):
    """The address and the request limits of the server."""

    port: Annotated[int, Field(ge=1, le=65535)] = define_option(8766, "Port to bind.")
    max_field_characters: PositiveInt = define_option(
        RequestLimits.max_field_characters,
        "Maximum length of a message or feedback field; HTTP 422 above it.",
    )


@dataclass(frozen=True)
class ServePolicyOptions:
    """The argument groups of `serve-policy`."""

    policy: ServedPolicyArguments
    server: PolicyServerArguments


def run(argv: Sequence[str]) -> None:
    """Serve the run's users until the process is stopped.

    Args:
        argv: The command's flags.

    Raises:
        InputError: If `--run` has no profiles, `--upstream` is not a URL, or `--host` requires a token that
            is not set.
    """
    options = parse_command("serve-policy", ServePolicyOptions, argv).options
    policy_args = options.policy
    server_args = options.server
    if not policy_args.run or not policy_args.upstream:
        raise InputError("--run and --upstream are required: the training run, and its policy's server.")
    token = read_token(server_args.host)
    upstream = Upstream(policy_args.upstream, policy_args.upstream_timeout)
    limits = RequestLimits(
        max_body_bytes=server_args.max_body_mib * 2**20,
        max_queued_rows=server_args.max_queued_rows,
        max_field_characters=server_args.max_field_characters,
        max_candidates=policy_args.max_candidates,
    )
    app = create_app(Path(policy_args.run), upstream, token, limits, policy_args.trust_expert_code)
    for failed_gate in list_failed_gates(Path(policy_args.run)):
        print_text(f"Warning: this run's policy failed a release gate. {failed_gate}")
    print_text(f"Serving on http://{server_args.host}:{server_args.port}/v1, in front of {upstream.url}")
    gc.freeze()  # A full collection of the imported libraries' objects would stall every stream.
    run_app(app, server_args.host, server_args.port)
