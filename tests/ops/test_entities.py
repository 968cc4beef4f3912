"""The kernels for lists, against their modules in float64, which no kernel takes."""

import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from recurl.networks.entities import Pointer, SetEncoder

ROWS = st.sampled_from([32, 33, 150])
MOST, NUMBERS = st.sampled_from([1, 2, 7, 70]), st.sampled_from([1, 3, 15, 16, 40])
FULLNESS = st.sampled_from([0.0, 0.1, 0.6, 1.0])


def lists(count, most, numbers, fullness):
    """With gaps, and with NaN where no element is."""
    rows = torch.randn(count, most, 1 + numbers)
    rows[..., 0] = torch.rand(count, most) < fullness
    rows[..., 1:][rows[..., 0] == 0] = torch.nan
    return rows


def shaken(module):
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def is_kernels(output):
    return type(output.grad_fn).__name__ == "_WithGradientBackward"


def assert_same(module, call, *inputs, order=1):
    results = []
    for one, dtype in (module, torch.float32), (copy.deepcopy(module).double(), torch.float64):
        own = [x.to(dtype, copy=True).requires_grad_(x.requires_grad) for x in inputs]
        leaves = [x for x in (*own, *one.parameters()) if x.requires_grad]
        output = call(one, *own)
        assert is_kernels(output) == (one is module)
        loss = (output + torch.arange(output.numel()).sin().view_as(output)).square().mean()
        found = torch.autograd.grad(loss, leaves, create_graph=order == 2)
        if order == 2:
            found = torch.autograd.grad(sum(x.square().sum() for x in found), leaves)
        results.append([output.float(), *(x.float() * len(inputs[-1]) for x in found)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=2e-3)


def pointing(head, memory, rows):
    return head(memory, {"list": rows})


@given(ROWS, MOST, NUMBERS, FULLNESS, st.booleans())
def test_a_set_encoder(count, most, numbers, fullness, to_the_list):
    torch.manual_seed(0)
    rows = lists(count, most, numbers, fullness).requires_grad_(to_the_list)
    assert_same(shaken(SetEncoder(1 + numbers)), nn.Module.__call__, rows)


@given(ROWS, MOST, NUMBERS, FULLNESS, MOST, st.sampled_from(["relu", "tanh", "elu"]), st.booleans())
@example(32, 7, 3, 0.6, 2, "relu", True)
@example(32, 2, 3, 0.6, 7, "relu", True)
def test_a_pointer(count, most, numbers, fullness, actions, activation, to_the_inputs):
    torch.manual_seed(0)
    head = shaken(Pointer("list", 1 + numbers, 5, actions, activation))
    inputs = torch.randn(1, count, 5), lists(count, most, numbers, fullness)
    assert_same(head, pointing, *(x.requires_grad_(to_the_inputs) for x in inputs))


def test_second_derivatives():
    rows, memory = lists(32, 4, 3, 0.6).requires_grad_(), torch.randn(1, 32, 5, requires_grad=True)
    assert_same(shaken(SetEncoder(4)), nn.Module.__call__, rows, order=2)
    assert_same(shaken(Pointer("list", 4, 5, 6, "tanh")), pointing, memory, rows, order=2)


def test_a_pool_by_hand():
    encoder = SetEncoder(2)
    for layer in encoder.mlp[0], encoder.mlp[2]:  # each of the 32 codes is relu(x)
        nn.init.constant_(layer.weight, 1 / layer.in_features)
    rows = torch.tensor([[[1.0, 7], [0, 9], [1, -5], [1, 7]], [[0, 1]] * 4]).repeat(16, 1, 1)
    output = encoder(rows.requires_grad_())
    assert is_kernels(output)
    assert output[0].tolist() == pytest.approx([14 / 3] * 32 + [7] * 32 + [1.386294])
    assert not output[1].any()
    output[0, 32].backward()  # a maximum, for which two elements tie
    assert rows.grad[0, :, 1].tolist() == pytest.approx([0.5, 0, 0, 0.5])


@pytest.mark.parametrize(
    "change",
    [
        lambda head: head.of_row.register_forward_hook(lambda *_: None),
        lambda head: head.score.register_forward_hook(lambda *_: None),
        lambda head: head.score.append(nn.Tanh()),
        lambda head: setattr(head, "activation", nn.Tanh()),
    ],
)
def test_a_changed_pointer_is_not_run_by_its_kernel(change):
    head, inputs = Pointer("list", 4, 5, 3, "relu"), (torch.randn(1, 32, 5), lists(32, 3, 3, 0.6))
    assert is_kernels(pointing(head, *inputs))
    change(head)
    assert not is_kernels(pointing(head, *inputs))
