from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from reward.checklist.judges import JudgeInput, LabelJudge
from reward.models.prefix_sharing.compilation import (
    CompilationPolicy,
    get_compilation_threshold,
    get_compiled_forward,
)
from reward.models.transformers_model import TransformersModel

CRITERIA = ("It is short.", "It is polite.")
INPUTS = [JudgeInput("", "Tea?", response, CRITERIA) for response in ("No.", "Yes, gladly.", "Maybe later.")]


@pytest.fixture
def use_backend(monkeypatch):
    """A function that replaces Inductor, which needs a minute and a C++ compiler on a CPU."""
    get_compiled_forward.cache_clear()
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    get_compiled_forward.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def judge(create_tiny_model):
    return LabelJudge(TransformersModel(create_tiny_model(), "float32"), min_label_mass=0)


def compute_scores(judge, inputs):
    return [score for verdict in judge.judge(inputs) for score in verdict.scores]


def test_calls_run_compiled_from_the_threshold_on():
    policy = CompilationPolicy(threshold_tokens=100)
    assert [policy.run_call(lambda is_compiled: is_compiled, 40) for _ in range(4)] == [
        False,
        False,
        True,
        True,
    ]


def test_only_cuda_compiles_and_pytorchs_switch_disables_it(monkeypatch):
    assert get_compilation_threshold(torch.device("cpu")) is None
    assert get_compilation_threshold(torch.device("cuda")) > 0
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert get_compilation_threshold(torch.device("cuda")) is None


def test_compiled_layers_give_the_same_scores_for_any_token_count(judge, use_backend):
    expected = compute_scores(judge, INPUTS)
    counter = CompileCounter()
    use_backend(counter)
    judge.model.compilation = CompilationPolicy(threshold_tokens=0)

    assert compute_scores(judge, INPUTS[:1]) == pytest.approx(expected[:2], abs=1e-5)
    assert counter.frame_count == 0  # ranks must agree on a single response

    assert compute_scores(judge, INPUTS) == pytest.approx(expected, abs=1e-5)
    assert compute_scores(judge, INPUTS[:2]) == pytest.approx(expected[:4], abs=1e-5)
    graph_count = counter.frame_count
    assert graph_count > 0
    assert compute_scores(judge, INPUTS[1:]) == pytest.approx(expected[2:], abs=1e-5)
    assert counter.frame_count == graph_count


def test_a_compiler_failure_is_reported_once_and_changes_no_score(judge, use_backend, caplog):
    def fail_compilation(graph, inputs):
        raise FileNotFoundError("no C compiler")

    expected = compute_scores(judge, INPUTS)
    use_backend(fail_compilation)
    judge.model.compilation = CompilationPolicy(threshold_tokens=0)
    for _ in range(2):
        assert compute_scores(judge, INPUTS) == pytest.approx(expected, abs=1e-6)
    assert caplog.text.count("torch.compile failed") == 1
