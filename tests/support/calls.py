"""One small float64 call of each kind, as an op, its arrays and its options."""

import numpy as np
import torch

import cupy_act as ca
from tests.routing.cases import COMBINE, PERMUTE

_random = np.random.default_rng(0)
_BLEND = ca.define("blend", lambda x, up, t: ca.math.tanh(x * up) + t * x, t=0.5)
_ROUTING = {"rows": np.array([[1, 0], [-1, 2]]), "choices": np.array([1, 0, 3, -1])}


def _floats(**shapes):
    return {name: _random.standard_normal(shape) for name, shape in shapes.items()}


CALLS = {
    "unary": (ca.gelu, _floats(x=(2, 3), bias=(3,), row_scale=()), {}),
    "separate": (ca.geglu_tanh, _floats(x=(2, 2), up=(2, 2), up_bias=(2,)), {"limit": 0.7, "clamp_at": "before_bias"}),
    "interleaved": (ca.swiglu_oai, _floats(x=(2, 4), bias=(4,)), {"interleave": 1, "gate_first": False, "limit": 0.8}),
    "masked": (ca.situ_glu, _floats(x=(3, 4), bias=(4,), row_scale=(3, 1)) | {"row_mask": np.array([1, 0, 2])}, {}),
    "groups": (ca.swiglu, _floats(x=(4, 4), bias=(3, 4), row_scale=(4,)) | {"group_sizes": np.array([2, 0, 1])}, {}),
    "slabs": (ca.mish, _floats(x=(2, 2, 2), bias=(2, 2)) | {"row_counts": np.array([1, 2], np.int32)}, {}),
    "parameters": (
        ca.snake,
        _floats(x=(3, 2), alpha=(2, 2)) | {"beta": np.array([1.5]), "group_sizes": np.array([1, 1])},
        {},
    ),
    "caps": (ca.situ_glu, _floats(x=(2, 4)) | {"gate_cap": np.array([1.0, 2.0]), "up_cap": np.array(0.7)}, {}),
    "two inputs": (_BLEND, _floats(x=(2, 4), bias=(4,), t=(2,)), {"limit": 1.1, "offset": 0.3}),
    "convolution": (
        ca.causal_conv1d,
        _floats(x=(2, 3, 2), weight=(2, 3), bias=(2,), history=(2, 3, 2)),
        {"activation": "silu"},
    ),
    "packed convolution": (
        ca.causal_conv1d,
        _floats(x=(1, 6, 2), weight=(2, 1, 3), history=(3, 2, 2)) | {"cu_seqlens": np.array([0, 1, 1, 5])},
        {"activation": "silu"},
    ),
    "resumed convolution": (
        ca.causal_conv1d,
        _floats(x=(2, 2, 1), weight=(1, 3), history=(2, 3, 1))
        | {"has_history": np.array([True, False]), "rewind": np.array([1, 0])},
        {"activation": "silu"},
    ),
    "convolution with ids": (
        ca.causal_conv1d,
        _floats(x=(1, 5, 1), weight=(1, 3)) | {"sequence_ids": np.array([[0, 1, 0, -1, 0]])},
        {"activation": "silu"},
    ),
    "l2 norm": (ca.l2_norm, _floats(x=(2, 3)), {}),
    "gated norm": (ca.gated_rms_norm, _floats(x=(2, 3), gate=(2, 3), weight=(3,)), {"weight_offset": 1}),
    "rms norm": (ca.rms_norm, _floats(x=(2, 3), weight=(3,)), {"weight_offset": 1}),
    "gate before a grouped norm": (
        ca.gated_rms_norm,
        _floats(x=(2, 2, 3), gate=(2, 2, 3), weight=(2, 3)),
        {"gate_before_norm": True},
    ),
    "decay gate": (ca.decay_gate, _floats(x=(2, 4), a_log=(2,), dt_bias=(4,)), {}),
    "permute": (PERMUTE, _floats(x=(2, 2)) | _ROUTING, {}),
    "combine": (COMBINE, _floats(x=(4, 2), probs=(2, 2)) | _ROUTING, {}),
}


def tensors_of(arrays, device):
    return {name: torch.tensor(array).to(device) for name, array in arrays.items()}
