from pathlib import Path

import pytest
import torch
from torch import nn

from reward.checklist.judges import EntailmentJudge, JudgeInput
from reward.models.int8 import Int8Linear, quantize_linear_layers, should_use_int8
from reward.models.torch_compat import cpu_supports_onednn, prepack_int8_matmul

pytestmark = pytest.mark.skipif(not cpu_supports_onednn(), reason="needs an x86 CPU with AVX2")

RELEASED_JUDGE = Path(__file__).parents[2] / "fixtures/format_1/models/judge"
MAX_SCORE_ERROR = 0.25  # as in docs/speed.md
CRITERIA = ("The response asks a question.", "The response is about tea.")
RESPONSES = ("Which tea do you have?", "No.", "1. Boil the water.\n2. Steep the leaves.\n3. Serve it hot.")


def sample_activations(token_count):
    """Sample inputs with a large constant channel and a high-variance channel, as transformers have."""
    activations = torch.randn(token_count, 256)
    activations[:, 3] += 200
    activations[:, 70] *= 40
    return activations


@pytest.fixture
def linear():
    torch.manual_seed(0)
    linear = nn.Linear(256, 96).requires_grad_(False)
    linear.weight[:, 70] /= 40
    return linear


def test_the_integer_product_is_exact_at_the_extreme_values():
    torch.manual_seed(0)
    weight = torch.randint(2, (8, 64), dtype=torch.int8) * 64 - torch.tensor([[0], [64]] * 4).to(torch.int8)
    inputs = torch.randint(2, (5, 64), dtype=torch.uint8) * 254 + 1
    expected = (inputs.float() - 128) @ weight.float().T / 2
    assert torch.equal(prepack_int8_matmul(weight, torch.full((8,), 0.5), 128)(inputs), expected)


def test_outlier_channels_do_not_increase_the_error(linear):
    inputs = sample_activations(50)
    expected = linear(inputs)
    error = Int8Linear(linear, sample_activations(100))(inputs) - expected
    assert error.std() < 0.03 * expected.std(0).mean()


def test_a_token_has_identical_outputs_in_any_batch(linear):
    layer = Int8Linear(linear, sample_activations(100))
    inputs = sample_activations(300)
    inputs[0] *= 50
    expected = layer(inputs)
    for batch_size in (1, 7, 128):
        assert torch.equal(torch.cat([layer(batch) for batch in inputs.split(batch_size)]), expected)


def test_constant_inputs_and_zero_weights_give_the_bias(linear):
    linear.weight.zero_()
    outputs = Int8Linear(linear, torch.zeros(4, 256))(torch.zeros(2, 3, 256))
    assert torch.allclose(outputs, linear.bias.expand(2, 3, -1))


def test_layers_of_an_unsupported_width_stay_in_float32(linear):
    model = nn.Sequential(linear, nn.Linear(96, 2))
    quantize_linear_layers(model, lambda: model(sample_activations(10)))
    assert [type(layer) for layer in model] == [Int8Linear, nn.Linear]


@pytest.mark.parametrize(
    ("dtype", "device", "hidden_size", "expected"),
    [
        ("int8", "cpu", 768, True),
        (None, "cpu", 768, False),
        ("auto", "cpu", 768, False),
        ("int8", "cuda", 768, False),
        ("int8", "cpu", 32, False),
    ],
)
def test_int8_is_used_only_if_requested_and_fast(dtype, device, hidden_size, expected):
    assert should_use_int8(dtype, torch.device(device), hidden_size) is expected


def test_a_judge_that_cannot_use_int8_reports_it(caplog):
    judge = EntailmentJudge(RELEASED_JUDGE, "int8")
    assert judge.fingerprint == EntailmentJudge(RELEASED_JUDGE).fingerprint
    assert 'dtype="int8" applies only' in caplog.text


def test_nli_scores_are_near_float32_and_independent_of_the_batch(nli_judge):
    judge = EntailmentJudge(nli_judge.checkpoint.name, "int8", "cpu")
    inputs = [JudgeInput("", "", response, CRITERIA) for response in RESPONSES]

    assert judge.fingerprint != nli_judge.fingerprint
    verdicts = judge.judge(inputs)
    for judge_input, verdict, float_verdict in zip(inputs, verdicts, nli_judge.judge(inputs), strict=True):
        assert verdict.scores == pytest.approx(float_verdict.scores, abs=MAX_SCORE_ERROR)
        assert verdict.scores == pytest.approx(judge.judge([judge_input])[0].scores, abs=1e-6)
