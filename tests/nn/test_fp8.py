"""`fp8=` of `MLP` and `mlp`."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cupy_act as ca
from cupy_act._nn.fp8 import passes, product
from cupy_act.nn import MLP, Activation, mlp
from tests.emulator.tensors import emulating_tensors
from tests.nn import fp8_reference
from tests.nn.support import FORMULAS, GPT_OSS, assert_same, differentiate, no_synchronisation, skip_without_product

BLOCKS, ROWS = ca.FP8(block=128), ca.FP8(block="row")
LEAKY = Activation("leaky_relu").op
FORMULAS = FORMULAS | {LEAKY: lambda h, slope: torch.where(h > 0, h, slope * h), ca.softplus: F.softplus}
KINDS = {
    "llama": lambda width: {},
    "biases": lambda width: {"bias": True},
    "packed": lambda width: {"activation": GPT_OSS, "packed": True, "bias": True},
    "unary": lambda width: {"activation": "softplus", "bias": True},
    "learned": lambda width: {"activation": Activation(LEAKY, slope=torch.nn.Parameter(torch.rand(width)))},
}
# Shares of a result's norm. Rounding one operand to e4m3 is 2.7%, and a gradient has passed up to six such roundings.
FROM_EXACT = 0.09
# An error of e in a value moves its code with probability e / step, by a step of about 9%. So the 0.17% of bfloat16,
# in which a kernel may hold a value, becomes 1.2% in the next operand, and a gradient has passed up to three of those.
FROM_THE_RECIPE = 0.025


@pytest.fixture(params=[BLOCKS, ROWS], ids=["blocks", "rows"])
def fp8(request, device):
    if device == "cuda":
        skip_without_product(request.param.block)
    return request.param


def uneven(*shape):
    """Rows, columns and blocks all differ in size, so that a scale read from the wrong place shows."""
    values = torch.randn(shape)
    for axis, size in enumerate(shape):
        factors = (0.5 + torch.rand(size)) * (0.4 + torch.rand(size // 128 + 1)).repeat_interleave(128)[:size]
        values *= factors.view(-1, *[1] * (len(shape) - axis - 1))
    return values


def problem(device, fp8, kind="llama", tokens=(2, 72), widths=(144, 256), dtype=torch.bfloat16, **options):
    layer = MLP(*widths, fp8=fp8, dtype=dtype, **KINDS[kind](widths[1]), **options)
    for name, weight in layer.named_parameters():
        if name.endswith("weight"):
            weight.data.copy_(uneven(*weight.shape) * weight.shape[1] ** -0.5)
    x, dy = (uneven(*tokens, widths[0]).to(device, dtype) for _ in range(2))
    return layer.to(device), x.requires_grad_(), dy


def results(layer, x, dy, call=None):
    return differentiate((layer if call is None else call)(x), dy, {"x": x, **dict(layer.named_parameters())})


def reference(layer, x, dy, fp8):
    given = {"x": x, **dict(layer.named_parameters())}
    arrays = {name: each.detach().cpu().double().requires_grad_(each.requires_grad) for name, each in given.items()}
    formula = FORMULAS[getattr(layer.activation, "op", layer.activation)]
    return differentiate(fp8_reference.layer(arrays, formula, fp8, dy.dtype), dy.cpu().double(), arrays)


def assert_near(got, expected, share):
    assert {name: each.shape for name, each in got.items()} == {name: each.shape for name, each in expected.items()}
    errors = {name: (got[name].cpu().double() - each.cpu()).norm() for name, each in expected.items()}
    assert {n: float(e / expected[n].norm()) for n, e in errors.items() if not e <= share * expected[n].norm()} == {}


def check(layer, x, dy, call=None):
    got = results(layer, x, dy, call)
    assert_near(got, reference(layer, x, dy, layer.fp8), FROM_THE_RECIPE)
    like = {"x": x, "y": dy, **dict(layer.named_parameters())}
    assert all(each.dtype == like[name].dtype for name, each in got.items())
    return got


def weights_of(layer):
    return {n.replace(".weight", "").replace(".", "_"): each for n, each in layer.named_parameters() if "proj" in n}


@pytest.fixture
def calls(monkeypatch):
    """The products, and the quantising calls with and without a transposed copy."""
    seen = {"products": 0, "plain": 0, "both": 0}

    def counted(function, kind):
        def call(*arguments, **keywords):
            seen[kind or ("both" if keywords.get("transposed") else "plain")] += 1
            return function(*arguments, **keywords)

        return call

    monkeypatch.setattr(passes, "product", counted(passes.product, "products"))
    for method in ("quantize", "backward"):
        monkeypatch.setattr(ca.Op, method, counted(getattr(ca.Op, method), None))
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(device, fp8, kind):
    layer, x, dy = problem(device, fp8, kind)
    got = check(layer, x, dy)
    if kind != "learned":  # near its kink, rounding may give a value the other slope
        assert_near(got, reference(layer, x, dy, None), FROM_EXACT)
    assert_same(results(layer, x, dy, lambda x: mlp(x, activation=layer.activation, fp8=fp8, **weights_of(layer))), got)
    layer.recompute = True
    assert_same(results(layer, x, dy), got)


@pytest.mark.parametrize("pow2", [False, True])
def test_in_float32_the_cpu_follows_the_recipe_closely(pow2):
    for block in (128, "row"):
        fp8 = ca.FP8(block=block, pow2=pow2, amax_floor=1.5)
        layer, x, dy = problem("cpu", fp8, "biases", (131,), dtype=torch.float32)
        assert_near(results(layer, x, dy), reference(layer, x, dy, fp8), 2e-3)


@pytest.mark.parametrize("tokens", [(), (0,), (3, 0), (1,), (131,), (640,)], ids=str)
def test_any_number_of_rows(device, fp8, tokens):
    check(*problem(device, fp8, "biases", tokens))


@pytest.mark.parametrize("widths", [(640, 384), (256, 640), (16, 16), (208, 336)], ids=str)
def test_weights_whose_blocks_are_no_multiple_of_four(device, fp8, widths):
    check(*problem(device, fp8, widths=widths))


@pytest.mark.parametrize("device", ["cpu"])
def test_pytorch_accepts_the_operands_on_a_gpu(device, fp8, monkeypatch):
    """PyTorch checks fake CUDA tensors as it does real ones, but only at sizes that are whole blocks."""
    on_the_cpu, mode, shapes = product.from_dequantized, FakeTensorMode(), []

    def on_a_gpu(each):
        if not isinstance(each, torch.Tensor):
            return each
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda")

    def both(*operands, **options):
        with mode:
            shapes.append(F.scaled_mm(*map(on_a_gpu, operands), **options).shape)
        result = on_the_cpu(*operands, **options)
        assert result.shape == shapes[-1]
        return result

    monkeypatch.setattr(product, "from_dequantized", both)
    for tokens, widths in ((128, (128, 128)), (384, (640, 384))):
        results(*problem(device, fp8, tokens=(tokens,), widths=widths))
    assert len(shapes) == (12 if fp8 == BLOCKS else 18)


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_the_gpu_s_kernels(device, fp8, kind):
    layer, x, dy = problem(device, fp8, kind, (131,), (144, 384))
    with emulating_tensors() as card:
        check(layer, x, dy)
    weights = [name for name in weights_of(layer) if name.endswith("_proj")]
    assert card.launches >= 2 * (len(weights) + 2)  # in each pass: every weight, x or dy, and the activation


@pytest.mark.parametrize("device", ["cpu"])
def test_the_kernels_do_not_round_float16_weights_to_bfloat16(device):
    with emulating_tensors():
        check(*problem(device, ROWS, dtype=torch.float16))


def test_filler_rows_reach_no_scale(device, fp8):
    """Their activation, softplus(0), would be a million times that of the real rows."""
    layer, x, dy = problem(device, fp8, "unary", (5,))
    with torch.no_grad():
        layer.up_proj.weight.fill_(-1 / 8)
        x.fill_(1)
    check(layer, x, dy)


def test_float16_and_float32(device, fp8):
    for dtype in (torch.float16, torch.float32):
        check(*problem(device, fp8, dtype=dtype))


def test_autocast_casts_no_weight(device, fp8):
    layer, x, dy = problem(device, fp8, "biases", dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        got = check(layer, x, dy.bfloat16())
    assert not torch.equal(got["down_proj.weight"], got["down_proj.weight"].bfloat16().float()) or device == "cuda"


def test_autocast_to_the_other_16_bit_dtype():
    layer, x, dy = problem("cpu", BLOCKS, "biases", (9,), dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        got = results(layer, x, dy.bfloat16())
    assert_near(got, reference(layer, x, dy.bfloat16(), BLOCKS), FROM_THE_RECIPE)


def test_transposed_weights_and_strided_arrays(device, fp8):
    layer, x, dy = problem(device, fp8)
    for weight in layer.parameters():
        weight.data = weight.data.mT.contiguous().mT
    x = x.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    got = check(layer, x, dy[:1, :1].expand_as(dy))
    assert all(got[name].stride() == weight.stride() for name, weight in layer.named_parameters())


@pytest.mark.parametrize(
    ("trained", "products", "plain", "both"),
    [
        ("x gate_proj.weight up_proj.weight down_proj.weight", 9, 3, 7),
        ("x", 6, 7, 3),
        ("up_proj.weight", 5, 5, 3),
        ("down_proj.weight", 4, 4, 2),
        ("gate_proj.bias", 4, 7, 1),
        ("down_proj.bias", 3, 5, 0),
    ],
)
def test_what_is_frozen_costs_nothing(calls, trained, products, plain, both):
    layer, x, dy = problem("cpu", ROWS, "biases", (16,))
    for name, each in {"x": x, **dict(layer.named_parameters())}.items():
        each.requires_grad_(name in trained.split())
    check(layer, x, dy)
    assert calls == {"products": products, "plain": plain, "both": both}  # a weight's transpose counts as both


def test_one_product_serves_gate_and_up(device, fp8, calls):
    layer, x, dy = problem(device, fp8, "biases")
    expected = results(layer, x, dy)
    assert calls["products"] == (6 if fp8 == BLOCKS else 9)
    for name in ("up_proj.weight", "up_proj.bias"):
        calls["products"] = 0
        assert_near(
            differentiate(layer(x), dy, {name: layer.get_parameter(name)}), {n: expected[n] for n in ("y", name)}, 1e-3
        )
        assert calls["products"] == (3 if fp8 == BLOCKS else 4) + name.endswith("weight")
    layer.gate_proj.requires_grad_(False)
    check(layer, x, dy)


def test_without_gradients_nothing_is_transposed(device, fp8, calls):
    layer, x, _ = problem(device, fp8, "biases", (5,))
    with torch.no_grad():
        y = layer(x)
    with torch.inference_mode():
        assert_same(layer(x), y)
    assert not calls["both"]
    assert_near({"y": y}, {"y": layer(x).detach()}, 1e-3)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tokens", [16, 256])
def test_it_keeps_less_than_the_bfloat16_layer(device, fp8, tokens, recompute):
    def kept(fp8):
        layer, x, _ = problem(device, fp8, tokens=(tokens,), recompute=recompute)
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            layer(x)
        return sum(sizes.values()) - sum(weight.nbytes for weight in layer.parameters())

    codes = 144 + (0 if recompute else 256)
    scales = codes * 4 * (1 if fp8 == ROWS else -(-tokens // 128))
    assert kept(fp8) == tokens * (codes + 4 * 256) + scales < kept(None)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_activation_s_results_exist_only_in_fp8(device, fp8):
    layer, x, dy = problem(device, fp8, tokens=(8192,), widths=(128, 2048))

    def peak(run):
        """In bytes for each result of the activation."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run()
        return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / (8192 * 2048)

    results(layer, x, dy)  # allocates cuBLAS's workspaces
    assert peak(lambda: layer(x)) < 4 + 2 + 1  # gate and up; y's two copies; and half of a 16-bit y for the rest
    assert peak(lambda: results(layer, x, dy)) < 4 + 2 + 4 + 2  # gate and up; dy; dx's two copies; likewise


def test_autograd_as_usual(device, fp8):
    layer, x, dy = problem(device, fp8, "biases", (2, 9))
    expected, arrays = results(layer, x, dy), {"x": x, **dict(layer.named_parameters())}
    assert_same(results(layer, x, dy, lambda x: checkpoint(layer, x, use_reentrant=False)), expected)
    assert_same(results(layer, x, dy, lambda x: layer(x).add_(0)), expected)
    y = layer(x)
    y.backward(dy, retain_graph=True)
    y.backward(dy)
    assert_same({name: each.grad for name, each in arrays.items()}, {name: 2 * expected[name] for name in arrays})


def test_selective_checkpointing_may_save_the_products():
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    layer, x, dy = problem("cpu", BLOCKS, "biases", (9,), dtype=torch.float32)  # no cast follows a product, as on a GPU
    got = results(layer, x, dy, lambda x: checkpoint(layer, x, use_reentrant=False, context_fn=contexts))
    assert_same(got, results(layer, x, dy))


def test_a_nan_stays_one(device, fp8):
    layer, x, dy = problem(device, fp8, tokens=(20,))
    x.data[3, 7] = torch.nan
    got = results(layer, x, dy)
    for name in ("x", "y"):
        assert got[name][3].isnan().all()
        assert got[name][torch.arange(20) != 3].isfinite().all()
    assert got["down_proj.weight"].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_step_can_be_captured(device, fp8):
    layer, x, dy = problem(device, fp8, "biases", (131,))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results(layer, x, dy)
    with torch.cuda.graph(graph, stream=stream):
        got = results(layer, x, dy)
    x.data.mul_(2)
    graph.replay()
    with no_synchronisation():
        expected = results(layer, x, dy)
    assert_same(got, expected)


def test_other_derivatives_raise():
    layer, x, dy = problem("cpu", ROWS, tokens=(4,))
    with pytest.raises(TypeError, match="MLP: with fp8 there are no second derivatives"):
        torch.autograd.grad(layer(x), x, dy, create_graph=True)
    with pytest.raises(TypeError, match="no forward mode"), forward_ad.dual_level():
        layer(forward_ad.make_dual(x, dy))
    with pytest.raises(TypeError, match="no forward mode"):
        torch.func.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(TypeError, match="MLP: with fp8 there is no is_grads_batched"):
        torch.autograd.grad(layer(x), x, dy[None], is_grads_batched=True)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_old_tracer_is_refused():
    layer, x, _ = problem("cpu", ROWS, tokens=(4,))
    with pytest.raises(RuntimeError, match=r"MLP: with fp8, torch\.jit\.trace is not supported"):
        torch.jit.trace(layer, x)


def test_pickles():
    layer, x, _ = problem("cpu", BLOCKS, tokens=(4,))
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert "fp8=FP8(" in repr(layer)
    del layer.fp8  # as in a pickle from before it had one
    old = pickle.loads(pickle.dumps(layer))
    assert_same(old(x), mlp(x, **weights_of(layer)))


@pytest.mark.parametrize(
    ("capability", "cuda", "has"),
    [((8, 0), "13.0", []), ((8, 9), "13.0", [ROWS]), ((9, 0), "12.8", [ROWS]), ((9, 0), "13.0", [BLOCKS, ROWS])],
)
def test_a_card_without_the_product(monkeypatch, capability, cuda, has):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(product, "_card", product._card.__wrapped__)
    for fp8 in has:
        product.require_product("MLP", torch.device("cuda"), fp8)
    for fp8 in {BLOCKS, ROWS} - set(has):
        with pytest.raises(RuntimeError, match=f"MLP: PyTorch has no scaled product .* and CUDA {cuda}"):
            product.require_product("MLP", torch.device("cuda"), fp8)


def test_x_must_be_dense():
    layer, x = MLP(16, 16, fp8=ROWS), torch.ones(3, 16)
    for other in (x.to_sparse(), torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)):
        with pytest.raises(TypeError, match="MLP: with fp8, x must be a dense tensor"):
            layer(other)


def test_bad_arguments():
    for options, error, message in [
        ({"fp8": ca.MXFP8()}, TypeError, "fp8 must be a cupy_act.FP8 or None"),
        ({"fp8": ca.FP8(block=64)}, ValueError, "fp8 must have block=128 or block='row'"),
        ({"fp8": ca.FP8("e5m2")}, ValueError, "fp8 must have dtype='e4m3'"),
        ({"fp8": ROWS, "activation": ca.swiglu.with_options(save_input="e4m3")}, ValueError, "with fp8, activation"),
    ]:
        with pytest.raises(error, match=f"MLP: {message}"):
            MLP(16, 16, **options)
    with pytest.raises(ValueError, match=r"mlp: with fp8, .* multiples of 16, got 16 and 40"):
        mlp(torch.ones(16), fp8=ROWS, **weights_of(MLP(16, 40)))
    with pytest.raises(ValueError, match="interleave applies to a packed x only"):
        mlp(torch.ones(16), activation=GPT_OSS, fp8=BLOCKS, **weights_of(MLP(16, 128)))
    layer, x, _ = problem("cpu", BLOCKS, tokens=(4,), dtype=torch.float64)
    with pytest.raises(TypeError, match="MLP: with fp8, x must be float16, bfloat16 or float32"):
        layer(x)
    layer.float().up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match=r"up_proj must be a torch\.nn\.Linear without an adapter or a hook"):
        layer(x.float())
