"""The functions of the `causal-conv1d` package, against PyTorch's own convolution."""

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from cupy_act.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

close = torch.testing.assert_close


def random(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator).to(device) for shape in shapes]


def after(states, x, weight, bias):
    """y without an activation, and the new states."""
    line = torch.cat([states, x], -1)
    return F.conv1d(line, weight[:, None], bias, groups=len(weight))[..., -x.shape[-1] :], line[..., x.shape[-1] :]


@pytest.mark.parametrize("has_buffer", [False, True])
@pytest.mark.parametrize("tokens", [2, 19])
def test_states_carry_gradients(device, tokens, has_buffer):
    *inputs, dy, dstates = random(device, (2, 5, 3), (2, 5, tokens), (5, 4), (5,), (2, 5, tokens), (2, 5, 3))
    states, x, weight, bias = (tensor.requires_grad_() for tensor in inputs)
    buffer = torch.empty_like(dstates) if has_buffer else None
    ours = causal_conv1d_fn(x, weight, bias, None, states, True, buffer, "swish")
    z, final = after(*inputs)
    close(ours, (F.silu(z), final))
    close(*(torch.autograd.grad(results, inputs, (dy, dstates)) for results in (ours, (F.silu(z), final))))
    assert ours[0].is_contiguous()
    assert (ours[1] is buffer) == has_buffer


def test_seq_idx_parts_the_sequences_and_channels_stay_last(device):
    x, weight = random(device, (1, 9, 5), (5, 4))
    ids = torch.tensor([[0] * 4 + [1] * 5], dtype=torch.int32, device=device)
    y = causal_conv1d_fn(x.mT, weight, seq_idx=ids)
    close(y, torch.cat([after(x.new_zeros(1, 5, 3), part, weight, None)[0] for part in x.mT.split([4, 5], -1)], -1))
    assert y.mT.is_contiguous()


@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 2)])
def test_update(device, shape):
    x, pool, weight, bias = random(device, shape, (6, 5, 4), (5, 4), (5,))
    indices, expected = torch.tensor([4, -1, 1], dtype=torch.int32, device=device), pool.clone()
    z, states = after(pool[indices], x.reshape(3, 5, -1), weight, bias)
    own = pool[indices]
    close(causal_conv1d_update(x, own, weight, bias), z.reshape(shape))
    close(own, states)
    z[1], expected[[4, 1]] = 0, states[[0, 2]]
    close(causal_conv1d_update(x, pool, weight, bias, "silu", conv_state_indices=indices), F.silu(z).reshape(shape))
    close(pool, expected)


def test_what_is_refused():
    x, state, weight = random("cpu", (2, 5, 1), (2, 5, 3), (5, 4))
    with pytest.raises(ValueError, match="causal_conv1d_update: cache_seqlens, the circular state, is not supported"):
        causal_conv1d_update(x, state, weight, cache_seqlens=torch.zeros(2, dtype=torch.int32))
    with pytest.raises(ValueError, match="causal_conv1d_fn: activation must be None, 'silu' or 'swish'"):
        causal_conv1d_fn(x, weight, activation="gelu")
    with pytest.raises(ValueError, match=r"causal_conv1d_fn: x must have shape \[batch, dim, length\]"):
        causal_conv1d_fn(x[0], weight)
    with pytest.raises(ValueError, match=r"causal_conv1d_fn: final_states_out must have shape \(2, 5, 3\)"):
        causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=x)
    with pytest.raises(TypeError, match=r"causal_conv1d_fn: final_states_out must have dtype torch\.float64"):
        causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=state.int())
    x, state, weight = (jnp.array(array.float().numpy()) for array in (x, state, weight))
    with pytest.raises(TypeError, match="causal_conv1d_fn: final_states_out cannot be used with JAX arrays"):
        causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=state)
