import gc
import weakref

import pytest
import torch
from torch import nn

from reward.models import packed_linear
from reward.models.packed_linear import use_packed_weights
from reward.models.torch_compat import cpu_supports_onednn

pytestmark = pytest.mark.skipif(not cpu_supports_onednn(), reason="needs an x86 CPU with AVX2")


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 7, bias=False)).requires_grad_(False)


def list_operators(network, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(inputs)
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("shape", [(1, 24), (1, 5, 24), (3, 70, 24), (0, 24)])
def test_outputs_equal_those_of_the_plain_layers(shape):
    network = create_network()
    inputs = torch.randn(*shape[:-1], 48)[..., ::2]
    expected_outputs = network(inputs)

    with torch.inference_mode(), use_packed_weights(network):
        torch.testing.assert_close(network(inputs), expected_outputs)


def test_packed_weights_are_used_only_inside_the_block():
    network = create_network()
    inputs = torch.randn(2, 24)

    with use_packed_weights(network):
        assert list_operators(network, inputs).count("mkldnn::_linear_pointwise") == 2
    assert "mkldnn::_linear_pointwise" not in list_operators(network, inputs)


def test_weights_that_exceed_the_memory_limit_are_not_copied(monkeypatch):
    monkeypatch.setattr(packed_linear, "MAX_MEMORY_FRACTION", 1e-12)
    network = create_network()

    with use_packed_weights(network):
        assert "mkldnn::_linear_pointwise" not in list_operators(network, torch.randn(2, 24))


def test_the_copies_are_freed_with_the_model():
    network = create_network()
    with use_packed_weights(network):
        packed_forward = weakref.ref(network[0].forward)

    del network
    gc.collect()

    assert packed_forward() is None
