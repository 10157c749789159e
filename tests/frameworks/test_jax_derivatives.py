"""Forward mode and higher orders, on JAX's default device, against JAX's derivatives of plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import cupy_act as ca
from cupy_act._frameworks import run
from tests.frameworks.test_jax import counts, kernel_calls
from tests.support.cases import BF16, F64, normal
from tests.support.compare import assert_within, ulp

pytestmark = pytest.mark.bridge


@pytest.fixture(autouse=True)
def in_float64():
    """On the CPU, optimising these tiny programs would take most of the time."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    with jax.enable_x64(True):
        yield
    jax.config.update("jax_disable_most_optimizations", False)


def silu(a):
    return a / (1 + jnp.exp(-a))


MASK, SIZES, COUNTS, OFFSETS = np.array([1, 0, 1, 1], bool), counts(2, 0, 1), counts(3, 1), counts(0, 1, 1, 5)


def plain_clamped(x, bias, row_scale):
    a, u = jnp.split(x + bias, 2, -1)
    return silu(jnp.minimum(a, 1)) * jnp.clip(u, -1, 1) * (row_scale * MASK)[:, None]


def plain_experts(x, up, bias):
    a = x[:3] + bias[np.array([0, 0, 2])]
    return jnp.pad(a * jax.scipy.stats.norm.cdf(a) * up[:3], ((0, 1), (0, 0)))


def with_alpha(x, alpha):
    return run(ca.silu._plain_call, {"x": x, "parameter alpha": alpha, "row_counts": COUNTS}, {})["y"]


def plain_alpha(x, alpha):
    return x / (1 + jnp.exp(-alpha[:, None] * x)) * (np.arange(3) < COUNTS[:, None])[..., None]


def plain_conv(x, weight, bias, history):
    window = jnp.concatenate([history, x], 1)
    return silu(bias + sum(window[:, k : k + x.shape[1]] * weight[:, k] for k in range(3)))


def plain_packed(x, weight, bias, history):
    first, last = plain_conv(x[:, :1], weight, bias, history[:1]), plain_conv(x[:, 1:5], weight, bias, history[2:])
    return jnp.concatenate([first, last, 0 * x[:, 5:]], 1)


def plain_rms(x, weight):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


# The op, its formula, its arrays' shapes, and the padding of the arrays that are shaped like x.
CASES = {
    "clamped": (
        lambda **arrays: ca.swiglu(**arrays, row_mask=MASK, limit=1),
        plain_clamped,
        {"x": (4, 6), "bias": (6,), "row_scale": (4,)},
        np.s_[1],
    ),
    "experts": (
        lambda **arrays: ca.geglu(**arrays, group_sizes=SIZES),
        plain_experts,
        {"x": (4, 3), "up": (4, 3), "bias": (3, 3)},
        np.s_[3],
    ),
    "parameter": (with_alpha, plain_alpha, {"x": (2, 3, 4), "alpha": (2, 4)}, np.s_[1, 1:]),
    "conv": (
        lambda **arrays: ca.causal_conv1d(**arrays, return_history=True)[0],
        plain_conv,
        {"x": (2, 4, 3), "weight": (3, 3), "bias": (3,), "history": (2, 2, 3)},
        np.s_[:0],
    ),
    "packed_conv": (
        lambda **arrays: ca.causal_conv1d(**arrays, cu_seqlens=OFFSETS),
        plain_packed,
        {"x": (1, 6, 2), "weight": (2, 3), "bias": (2,), "history": (3, 2, 2)},
        np.s_[:, 5:],
    ),
    "l2_norm": (ca.l2_norm, lambda x: x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), {"x": (3, 4)}, np.s_[:0]),
    "gated_rms_norm": (
        ca.gated_rms_norm,
        lambda x, gate, weight: plain_rms(x, weight) * silu(gate),
        {"x": (3, 4), "gate": (3, 4), "weight": (4,)},
        np.s_[:0],
    ),
    "gate_before_a_grouped_norm": (
        lambda **arrays: ca.gated_rms_norm(**arrays, gate_before_norm=True),
        lambda x, gate, weight: plain_rms(x * silu(gate), weight),
        {"x": (2, 3, 4), "gate": (2, 3, 4), "weight": (3, 4)},
        np.s_[:0],
    ),
    "rms_norm": (ca.rms_norm, plain_rms, {"x": (3, 4), "weight": (4,)}, np.s_[:0]),
    "decay_gate": (
        ca.decay_gate,
        lambda x, a_log, dt_bias: -jnp.exp(a_log).repeat(2) * jnp.log1p(jnp.exp(x + dt_bias)),
        {"x": (3, 4), "a_log": (2,), "dt_bias": (4,)},
        np.s_[:0],
    ),
}


def arrays_of(case, seed=0, padding=None):
    _, _, shapes, where = CASES[case]
    arrays = {name: normal(shape, F64, seed + i) for i, (name, shape) in enumerate(shapes.items())}
    for name in arrays.keys() & {"x", "up", "row_scale"} if padding is not None else ():
        arrays[name][where] = padding
    return arrays


def assert_close(got, expected):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-10, atol=1e-11, equal_nan=False)


def loss_of(op):
    return lambda arrays: jnp.sin(op(**arrays)).sum()


def gradient_of_penalty(loss):
    return jax.grad(lambda arrays: sum((g * g).sum() for g in jax.tree.leaves(jax.grad(loss)(arrays))))


@pytest.mark.parametrize("case", ["clamped", "conv", "gated_rms_norm", "decay_gate"])
@pytest.mark.thorough(unless={"case": ["decay_gate"]})
def test_finite_differences_of_every_family(case):
    check_grads(jax.jit(lambda arrays: CASES[case][0](**arrays)), (arrays_of(case),), order=2, modes=("fwd", "rev"))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough(one_in=2)
def test_both_modes_with_nan_in_the_padding(case):
    def derivatives(op, arrays, tangents):
        return jax.jvp(lambda arrays: op(**arrays), (arrays,), (tangents,)), gradient_of_penalty(loss_of(op))(arrays)

    op, plain, *_ = CASES[case]
    jitted = jax.jit(derivatives, static_argnums=0)
    got = jitted(op, arrays_of(case, 0, np.nan), arrays_of(case, 10, np.nan))
    assert_close(got, jitted(plain, arrays_of(case), arrays_of(case, 10)))


def scanned(op):
    """The bias is the same in every step, and x passes from each step to the next."""
    return lambda x, bias: jax.lax.scan(lambda x, _: (op(x, bias) + op(bias, bias), None), x, length=2)[0]


def second(function):
    return jax.grad(lambda x, bias: (jax.grad(lambda x: jnp.sin(function(x, bias)).sum())(x) ** 2).sum(), (0, 1))


def transposed_linearization(op):
    return lambda x, bias: jax.linear_transpose(push := jax.linearize(op, x, bias)[1], x, bias)(push(bias + x, bias))


TRANSFORMS = {
    "jacfwd": lambda op: jax.jacfwd(op, (0, 1)),
    "hessian": lambda op: jax.hessian(op, (0, 1)),
    "reverse_of_forward": lambda op: jax.jacrev(jax.jacfwd(op), 1),
    "third": lambda op: jax.jacfwd(second(op)),
    "linearize": transposed_linearization,
    "vmap_inside": lambda op: second(jax.vmap(op, (1, 0), 1)),
    "vmap_outside": lambda op: jax.vmap(second(op), (0, None)),
    "scan": lambda op: second(scanned(op)),
    "checkpoint": lambda op: second(jax.checkpoint(op)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    x, bias = normal((2, 3), F64), normal(3, F64, 1)
    ours = TRANSFORMS[name](lambda x, bias: ca.silu(x, bias=bias if bias.ndim else bias + jnp.zeros(2)))
    assert_close(jax.jit(ours)(x, bias), jax.jit(TRANSFORMS[name](lambda x, bias: silu(x + bias)))(x, bias))


@pytest.mark.parametrize("disable_jit", [False, True])
def test_outside_jit(disable_jit):
    with jax.disable_jit(disable_jit):
        assert_close(jax.jvp(ca.sigmoid, (jnp.zeros(()),), (jnp.ones(()),)), (0.5, 0.25))


def test_a_backward_call_has_derivatives_in_all_its_results():
    def ours(dy, x, bias):
        grads = ca.silu.backward(dy, x, bias=bias, return_output=True)
        return grads.y, (grads.x, grads.bias)

    def plain(dy, x, bias):
        y, pull_back = jax.vjp(lambda x, bias: silu(x + bias), x, bias)
        return y, pull_back(dy)

    arrays = normal((2, 3), F64), normal((2, 3), F64, 1), normal(3, F64, 2)
    assert_close(*(jax.jit(jax.jacrev(function, (0, 1, 2)))(*arrays) for function in (ours, plain)))


@pytest.mark.parametrize(
    ("name", "slope", "curvature"),
    [
        ("silu", 0.5, 0.5),
        ("softplus", 0.5, 0.25),
        ("gelu", 0.5, (2 / np.pi) ** 0.5),
        ("mish", 0.6, 0.64),
        ("relu", 0, 0),
    ],
)
def test_at_zero_and_far_from_it(name, slope, curvature):
    def derivatives(x):
        op = ca.get(name)
        return jax.jacfwd(op)(x), jax.jacfwd(jax.jacfwd(op))(x), jax.grad(jax.grad(op))(x)

    got = jax.jit(jax.vmap(derivatives))(jnp.array([-800.0, 0, 800]))
    assert_close(got, (np.array([0, slope, 1]), *[np.array([0, curvature, 0])] * 2))


def test_a_tangent_is_rounded_once():
    x, tangent = normal(64, BF16, 0, spread=2), normal(64, BF16, 1)
    got = np.asarray(jax.jit(lambda x, t: jax.jvp(ca.silu, (x,), (t,))[1])(x, tangent))
    exact = np.asarray(jax.jit(lambda x, t: jax.jvp(silu, (x,), (t,))[1])(x.astype(F64), tangent.astype(F64)))
    assert got.dtype == BF16
    assert_within(got, exact, ulp(exact, BF16) / 2 + 2e-6)


def test_the_returned_history_has_no_tangent():
    arrays = arrays_of("conv")
    step = jax.jit(lambda a: jax.jvp(lambda a: ca.causal_conv1d(**a, return_history=True)[1], (a,), (a,)))
    history, tangent = step(arrays)
    assert_close((history, tangent), (arrays["x"][:, 2:], np.zeros((2, 2, 3))))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.vmap], ids=["plain", "checkpoint", "vmap"])
def test_a_gradient_is_one_kernel_and_nothing_else(wrap):
    def gradient(x):
        return jax.vjp(wrap(ca.silu), x)[1](x)

    (call,) = kernel_calls(gradient, x := normal((2, 3)))
    assert "activation_backward" in call
    text = jax.jit(gradient).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.multiply" not in text


SAVING = ca.silu.with_options(save_input="e4m3")


@pytest.mark.parametrize(
    "derivative",
    [
        jax.jacfwd(SAVING),
        jax.jit(jax.jacfwd(SAVING)),
        jax.hessian(SAVING),
        jax.grad(jax.grad(SAVING)),
        jax.grad(jax.jit(jax.grad(SAVING))),
        jax.grad(jax.jacfwd(SAVING)),
        jax.grad(lambda dy: SAVING.backward(dy, jnp.ones((), jnp.float8_e4m3fn)).x),
    ],
    ids=["forward", "jit_of_forward", "hessian", "second", "second_of_jit", "reverse_of_forward", "of_backward"],
)
def test_save_input_gives_only_first_gradients(derivative):
    with pytest.raises(TypeError, match="silu: save_input keeps x as FP8"):
        derivative(jnp.float32(1))


def test_quantizing_has_no_tangent():
    x, format = jnp.ones((2, 4), jnp.float32), ca.FP8(block="row")
    q = ca.silu.quantize(x, format=format)
    for function, at in [
        (lambda x: ca.silu.quantize(x, format=format).data, x),
        (lambda x: ca.silu.quantize(x, format=format).scale, x),
        (lambda scale: ca.Quantized(q.data, scale, format=format).dequantize(), q.scale),
    ]:
        with pytest.raises(TypeError, match="no gradient"):
            jax.jvp(function, (at,), (at,))
