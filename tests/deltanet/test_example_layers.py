"""The example's layers against their definition, written out with matrices in float64."""

import copy
import itertools
import re

import pytest
import torch
import torch.nn.functional as F

from examples import gated_deltanet as example
from tests.compat.support import assert_same_results

HIDDEN, KEY_HEADS, VALUE_HEADS, K, V, TAPS = 10, 2, 4, 6, 5, 3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VARIANTS = [example.GDN, example.GDN2]


def layer_and_input(variant):
    torch.manual_seed(0)
    layer = variant(HIDDEN, KEY_HEADS, VALUE_HEADS, K, V, TAPS)
    with torch.no_grad():
        layer.norm_weight.uniform_(0.5, 1.5)
    return layer, torch.randn(2, 7, HIDDEN)


def by_definition(layer, x):
    keys, values = KEY_HEADS * K, VALUE_HEADS * V
    projected = x @ layer.in_proj.weight.T
    padded = F.pad(projected[..., : 2 * keys + values].mT, (TAPS - 1, 0))
    q, k, v = F.silu(F.conv1d(padded, layer.conv_weight[:, None], groups=padded.shape[1])).mT.split(
        (keys, keys, values), -1
    )
    z, gates = projected[..., 2 * keys + values :].tensor_split([values], -1)
    if isinstance(layer, example.GDN2):
        decay, b, w = gates.split((VALUE_HEADS * K, VALUE_HEADS * K, values), -1)
    else:
        decay, b = gates.chunk(2, -1)
        w = b
    q, k = (array.unflatten(-1, (KEY_HEADS, K)) for array in (q, k))
    q, k = (array / (array.square().sum(-1, keepdim=True) + 1e-6).sqrt() for array in (q, k))
    per_head = (v, z, F.softplus(decay + layer.dt_bias), b.sigmoid(), w.sigmoid())
    v, z, step, b, w = (array.unflatten(-1, (VALUE_HEADS, -1)) for array in per_head)

    y = torch.zeros_like(v)
    for sequence, head in itertools.product(range(len(x)), range(VALUE_HEADS)):
        memory = x.new_zeros(K, V)
        for t in range(x.shape[1]):
            at, key_at = (sequence, t, head), (sequence, t, head * KEY_HEADS // VALUE_HEADS)
            decays = torch.diag(torch.exp(-layer.a_log[head].exp() * step[at]).expand(K))
            erase = torch.eye(K) - torch.outer(k[key_at], b[at] * k[key_at])
            memory = erase @ decays @ memory + torch.outer(k[key_at], w[at] * v[at])
            read = memory.T @ q[key_at] / K**0.5
            y[at] = layer.norm_weight * read / (read.square().mean() + 1e-6).sqrt() * F.silu(z[at])
    return y.flatten(2) @ layer.out_proj.weight.T


def output_and_gradients(forward, layer, x):
    leaves = {"x": x.requires_grad_(), **dict(layer.named_parameters())}
    y = forward(layer, x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    results = {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}
    return {name: result.detach().double().cpu() for name, result in results.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "share"), [(torch.float64, 1e-11), (torch.float32, 1e-4)], ids=["f64", "f32"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_output_and_gradients_follow_the_definition(variant, dtype, share, device):
    layer, x = layer_and_input(variant)
    expected = output_and_gradients(by_definition, copy.deepcopy(layer).double(), x.double())
    got = output_and_gradients(lambda layer, x: layer(x)[0], layer.to(device, dtype), x.to(device, dtype))
    assert_same_results(got, expected, share)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_sequence_in_pieces_gives_the_same_output(variant, device):
    layer, x = (each.to(device, torch.float64) for each in layer_and_input(variant))
    whole, _ = layer(x)
    start, state = layer(x[:, :4])
    rest, _ = layer(x[:, 4:], state)
    torch.testing.assert_close(torch.cat((start, rest), 1), whole, rtol=0, atol=1e-12)
    torch.testing.assert_close(example.decode(layer, x), whole, rtol=0, atol=1e-12)


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="value_heads must be a multiple of key_heads, got 3 and 2"):
        example.GDN(HIDDEN, 2, 3, K, V)


@pytest.mark.bridge
def test_the_example_learns_and_decodes(capsys):
    example.main()
    lines = re.findall(r"(\w+): loss (\S+) -> (\S+); decoding differs by (\S+)", capsys.readouterr().out)
    assert [name for name, *_ in lines] == ["GDN", "GDN2"]
    for _, first, last, gap in lines:
        assert float(last) < float(first) / 4
        assert float(gap) < 1e-4
