"""MLPs that no library has, with any spelling of their formula."""

import enum
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2CLS, ACT2FN

import cupy_act as ca
from tests.patch.support import assert_same, twins

SCALE = 2.0


class Net(nn.Module):
    """`body` gets the module and its input, and gives the last projection's input."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.a, self.b, self.ab, self.out = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(8, 24), nn.Linear(12, 8)
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.out(self.body(self, x))


def inputs(device="cpu", dtype=torch.float32):
    return 4 * torch.randn(2, 5, 8, device=device, dtype=dtype)


def chunked(m, x):
    up, gate = m.ab(x).chunk(2, dim=-1)
    return F.gelu(gate) * up


def halved(m, x):
    h = m.ab(x)
    d = h.shape[-1] // 2
    return F.silu(h[..., :d]) * h[..., d:]


def split(m, x):
    gate, up = torch.split(m.ab(x), [12, 12], dim=-1)
    return gate.sigmoid() * up


def interleaved(m, x):
    h = m.ab(x)
    gate, up = h[..., ::2].clamp(max=1.5), h[..., 1::2].clamp(-1.5, 1.5)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.3))


def in_place(m, x):
    h = F.silu(m.a(x), inplace=True)
    h *= m.b(x)
    return h


def viewed(m, x):
    h = m.ab(x)
    batch, length, _ = h.shape
    h = h.view(batch, length, 2, -1)
    return F.relu(h[..., 0, :]) * h[..., 1, :]


def swiglu(m, x):
    return m.b(x) * F.silu(m.a(x))


def silu(m, x):
    return (h := m.a(x)) / (1 + torch.exp(-h))


DEFINED = "define("  # how the report's text starts where no built-in op fits
# The report's text for each body.
FORMULAS = [
    ("swiglu", swiglu),
    ("geglu(gate_first=False)", chunked),
    ("swiglu", halved),
    ("glu", split),
    ("swiglu(alpha=1.3, interleave=1, limit=1.5, offset=1.0)", interleaved),
    ("swiglu", in_place),
    ("reglu", viewed),
    ("swiglu(clamp_at='after_activation', limit=1.0)", lambda m, x: F.silu(m.a(x)).clamp(max=1) * m.b(x).clamp(-1, 1)),
    ("squared_relu", lambda m, x: m.a(x).relu() ** 2),
    ("silu", silu),
    ("swiglu", lambda m, x: (F.silu((h := m.a(x)).float()) * m.b(x).float()).type_as(h)),
    (DEFINED, lambda m, x: (lambda g: m.b(x) * F.silu(g))(m.a(x) * 0.5)),
    (DEFINED, lambda m, x: F.silu(m.a(x).clamp(max=1)) * m.b(x).clamp(-2, 2)),
    (DEFINED, lambda m, x: (h := m.a(x)) * (h > 0) * m.b(x)),
]


@pytest.mark.parametrize(("text", "body"), FORMULAS)
def test_a_formula(text, body, device):
    patched, plain, report = twins(Net(body).to(device))
    assert report.fused[""].startswith(text) if text == DEFINED else report.fused[""] == text
    assert_same(patched, plain, inputs(device))
    if body is not viewed:  # which needs three axes
        assert_same(patched, plain, inputs(device)[0, 0])


@pytest.mark.parametrize("name", ACT2CLS)
def test_hugging_faces_activations(name):
    net = Net(lambda m, x: m.act(m.a(x)) * m.b(x), act=ACT2FN[name]).float()
    patched, plain, report = twins(net)
    assert_same(patched, plain, inputs(), is_fused=name != "linear")
    if name not in ("linear", "prelu", "xielu", "gelu_10", "quick_gelu"):
        assert report.fused[""] == ca.get(name).gated().name


UNARY = [
    *(nn.ELU(0.7), nn.CELU(1.5), nn.SELU(), nn.Softsign(), nn.LogSigmoid(), nn.Hardsigmoid(), nn.Hardswish()),
    *(nn.Hardtanh(-1, 3), nn.ReLU6(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.Softplus(2, 2), nn.Mish()),
    lambda x: x.clamp(-3, 1) + x.clamp_min(0) + torch.clip(x, max=3) + x.abs(),
    lambda x: torch.maximum(x, 2 * x) + torch.min(x, x * x),
    lambda x: torch.where((x > 0) & ~(x >= 3), x.sin(), 0.5) + x.where(x < 1, x.cos()),
    lambda x: torch.sub(x.erf(), (1 + x.square()).rsqrt(), alpha=2) + (2 + x.tanh()).reciprocal().log1p() - 2**x,
]


@pytest.mark.parametrize("act", UNARY, ids=lambda act: type(act).__name__)
def test_values_and_slopes_at_the_kinks(act):
    # Even in float64, the slope of PyTorch's hardsigmoid is 1/6 rounded to float32.
    dtype, tolerance = (torch.float32, 1e-6) if isinstance(act, nn.Hardsigmoid) else (torch.float64, 1e-12)
    net = Net(lambda m, x: m.act(m.a(x)), act=act).to(dtype)
    with torch.no_grad():
        net.a.weight.zero_()
        net.a.bias.copy_(torch.tensor([-6, -3, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 6, 7]))
    assert_same(*twins(net)[:2], inputs(dtype=dtype), tolerance=tolerance)


def test_parameters_of_the_formula_train(device):
    def snake(m, x):
        h = m.a(x)
        return h + torch.sin(m.alpha.exp() * h) ** 2 * m.beta

    net = Net(snake, alpha=nn.Parameter(0.3 * torch.randn(12)), beta=nn.Parameter(torch.tensor(0.7)))
    assert_same(*twins(net.to(device))[:2], inputs(device))


def test_a_sequential_with_dropout():
    net = nn.Sequential(nn.Linear(8, 12), nn.GELU("tanh"), nn.Dropout(0.5), nn.Linear(12, 8))
    patched, plain, report = twins(net)
    assert report.fused == {"": "gelu_tanh"}
    for is_training in (True, False):
        assert_same(patched.train(is_training), plain.train(is_training), inputs())


def test_channels_last_stays():
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.SiLU(), nn.Conv2d(4, 3, 1))
    assert_same(*twins(net)[:2], torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))


@pytest.mark.parametrize("parameter", [torch.float32, torch.bfloat16], ids=str)
def test_the_dtype_is_pytorchs(parameter, device):
    seen = []
    net = Net(lambda m, x: F.silu(m.a(x)) * m.b(x) * m.scale).to(device, torch.bfloat16)
    net.scale = nn.Parameter(torch.rand(12, device=device, dtype=parameter))
    net.out.to(parameter).register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    assert_same(*twins(net)[:2], inputs(device, torch.bfloat16), tolerance=2**-5)
    assert seen == [parameter] * 2


def test_autocast(device):
    patched, plain, _ = twins(Net(swiglu).to(device))
    with torch.autocast(device, torch.bfloat16):
        assert_same(patched, plain, inputs(device), tolerance=2**-5)


@pytest.mark.parametrize(("after", "is_fused"), [(nn.LayerNorm(12), False), (nn.Dropout(0.0), True)])
def test_a_step_to_which_autocast_gives_another_dtype(after, is_fused, device):
    net = nn.Sequential(nn.Linear(8, 12), nn.PReLU(), after, nn.Linear(12, 8))
    with torch.autocast(device, torch.bfloat16):
        assert_same(*twins(net.to(device))[:2], inputs(device), is_fused=is_fused, tolerance=2**-5)


def test_tensors_that_broadcast_take_the_modules_own_steps():
    net = Net(lambda m, x: m.a(x).sigmoid() * m.b(x))
    net.a = nn.Linear(8, 1)
    assert_same(*twins(net)[:2], inputs(), is_fused=False)


def test_the_activations_result_is_not_kept_for_backward():
    def kept(net):
        y, shapes = net(inputs()), []
        pending = [y.grad_fn]
        while pending:
            node = pending.pop()
            saved = [*getattr(node, "saved_tensors", ())]
            saved += [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
            shapes += [each.data_ptr() for each in saved if isinstance(each, torch.Tensor) and each.numel() == 120]
            pending += [each for each, _ in node.next_functions if each is not None]
        return len(set(shapes))

    patched, plain, _ = twins(Net(swiglu))
    assert (kept(patched), kept(plain)) == (2, 4)


def branching(m, x):
    h = F.silu(m.a(x) * SCALE) * m.b(x)
    h = h if m.limit is None else h.clamp(max=m.limit)
    return m.act(h) * m.factors[0] if m.training else h


CHANGES = {
    "a number": lambda m: setattr(m, "limit", 0.5),
    "None": lambda m: setattr(m, "limit", None),
    "a number into a parameter": lambda m: setattr(m, "limit", nn.Parameter(torch.tensor(0.5))),
    "training": lambda m: m.eval(),
    "a list's item": lambda m: m.factors.__setitem__(0, 3.0),
    "a child": lambda m: setattr(m, "act", nn.Tanh()),
    "a child's attribute": lambda m: setattr(m.act, "negative_slope", 0.9),
    "a child's hook": lambda m: m.act.register_forward_hook(lambda _, args, y: 2 * y),
    "a child's forward": lambda m: setattr(m.act, "forward", torch.cos),
    "the last projection's hook": lambda m: m.out.register_forward_hook(lambda _, args, y: y + args[0].sum()),
    "a function": lambda m: setattr(m, "body", silu),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_patching_counts(change):
    patched, plain, _ = twins(Net(branching, limit=1.0, act=nn.LeakyReLU(), factors=[1.5]))
    x = inputs()
    before = patched(x)
    for net in (patched, plain):
        CHANGES[change](net)
    assert not torch.allclose(patched(x), before)
    assert_same(patched, plain, x)


def test_a_changed_global_and_a_global_hook_count(monkeypatch):
    patched, plain, _ = twins(Net(branching, limit=1.0, act=nn.LeakyReLU(), factors=[1.5]))
    monkeypatch.setitem(globals(), "SCALE", -1.0)
    assert_same(patched, plain, inputs())
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y + isinstance(m, nn.LeakyReLU)):
        assert_same(patched, plain, inputs())


def test_a_number_that_never_rests_ends_in_the_modules_own_forward():
    patched, plain, _ = twins(Net(branching, limit=1.0, act=nn.LeakyReLU(), factors=[1.5]))
    for count in range(20):
        patched.limit = plain.limit = 2.0 + count
        assert_same(patched, plain, inputs(), is_fused=count < 15)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, dy: 2 * dy)


def counting(m, x):
    m.calls += 1
    return F.silu(m.a(x))


def without_gradient(m, x):
    with torch.no_grad():
        gate = F.silu(m.a(x))
    return gate * m.b(x)


def through_a_view(m, x):
    h = m.a(x)
    h[..., :4].mul_(2)
    return F.silu(h)


UNREADABLE = {
    "assigns to calls": counting,
    "with or try": without_gradient,
    "in place": through_a_view,
    "branches on a tensor": lambda m, x: F.silu(h) if (h := m.a(x)).sum() > 0 else h,
    "branches on a tensor, or on a size": lambda m, x: F.silu(m.a(x)) if x.shape[1] > 1 else m.a(x),
    "calls randn": lambda m, x: F.silu(m.a(x)) * torch.randn(12),
    "calls Random.random": lambda m, x: F.silu(m.a(x)) * (random.random() < 2),
    "calls list.append": lambda m, x: m.log.append(1) or F.silu(m.a(x)),
    "calls is_grad_enabled": lambda m, x: F.silu(m.a(x)) * torch.is_grad_enabled(),
    "apply": lambda m, x: Doubled.apply(m.a(x)),
    "no activation": lambda m, x: m.a(x).softmax(-1) * m.b(x),
}


@pytest.mark.parametrize("reason", UNREADABLE)
def test_what_cannot_be_read_is_left_untouched(reason):
    state = torch.get_rng_state
    net = Net(UNREADABLE[reason], calls=0, log=[])
    before = state()
    patched, plain, report = twins(net)
    assert not report.fused and reason in report.skipped[""]
    assert (net.calls, net.log) == (0, []) and torch.equal(state(), before) and "forward" not in vars(net)
    assert_same(patched, plain, inputs(), is_fused=False)


def test_a_cast_that_rounds_is_kept():
    net = Net(lambda m, x: F.silu(m.a(x)).bfloat16().float() * m.b(x))
    assert_same(*twins(net)[:2], inputs().round(), tolerance=1e-6)


def test_a_cast_to_the_8_bits_of_a_weight_is_kept():
    net = Net(lambda m, x: F.silu(m.a(x)).to(m.codes.dtype).float() * m.b(x))
    net.register_buffer("codes", torch.zeros(12).to(torch.float8_e4m3fn))
    assert_same(*twins(net)[:2], inputs())


def test_a_child_that_writes_to_the_gate_meanwhile():
    def body(m, x):
        gate = m.a(x)
        activated = gate.sigmoid()
        return activated * m.drop(gate)

    patched, plain, _ = twins(Net(body, drop=nn.Dropout(0.5, inplace=True)))
    assert_same(patched, plain, inputs(), is_fused=False)


class Mode(enum.Enum):
    SMOOTH, SHARP = 1, 2


def is_a_pair(m, x, h):
    match m.sizes:
        case [_, _]:
            return True


QUESTIONS = {
    "a device's type": lambda m, x, h: x.device.type == "cpu",
    "a device's text": lambda m, x, h: "cpu" in str(x.device),
    "a dtype's identity": lambda m, x, h: h.dtype is torch.float32,
    "a set of dtypes": lambda m, x, h: h.dtype in {torch.float32, torch.float64},
    "a dtype's attribute": lambda m, x, h: not h.dtype.is_complex,
    "a fact that is True": lambda m, x, h: h.requires_grad is True,
    "an enum": lambda m, x, h: m.mode is Mode.SMOOTH,
    "an object's text": lambda m, x, h: "Linear" in f"{m.a}",
    "a pattern": is_a_pair,
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_that_a_stand_in_would_answer_wrongly(name):
    def body(m, x):
        h = m.a(x)
        return F.silu(h) if QUESTIONS[name](m, x, h) else F.relu(h)

    patched, plain, report = twins(Net(body, mode=Mode.SHARP, sizes=[1, 2]))
    patched.mode = plain.mode = Mode.SMOOTH
    assert "" in report.skipped
    assert_same(patched, plain, inputs(), is_fused=False)


def test_a_setting_that_is_true_is_read():
    patched, plain, _ = twins(Net(lambda m, x: F.silu(m.a(x)) if m.flag is True else F.relu(m.a(x)), flag=False))
    patched.flag = plain.flag = True
    assert_same(patched, plain, inputs())


class Recording(nn.Linear):
    def forward(self, x):
        self.calls += 1
        self.size = self.notes["size"] = x.abs().mean()
        return super().forward(x)


@pytest.mark.parametrize("read", [lambda m: m.a.size, lambda m: m.a.calls, lambda m: m.notes["size"]])
def test_what_a_child_has_just_stored(read):
    net = Net(lambda m, x: F.silu(m.a(x)) * read(m), a=Recording(8, 12), notes={"size": torch.tensor(1.0)})
    net.a.calls, net.a.size, net.a.notes = 0, torch.tensor(1.0), net.notes
    patched, plain, report = twins(net)
    assert "just" in report.skipped[""]
    assert_same(patched, plain, inputs(), is_fused=False)


def test_a_hook_keeps_a_tensor_that_is_then_changed_in_place():
    patched, plain, _ = twins(nn.Sequential(nn.Linear(8, 12), nn.ReLU(inplace=True), nn.Linear(12, 8)))
    kept = []
    for net in (patched, plain):
        net[0].register_forward_hook(lambda _, args, y: kept.append(y))
    assert_same(patched, plain, inputs(), is_fused=False)
    assert torch.equal(*kept)


def test_an_in_place_function_that_is_no_method():
    net = Net(lambda m, x: F.leaky_relu_(m.a(x), 0.2) * m.b(x[:, :1]))
    assert_same(*twins(net)[:2], inputs(), is_fused=False)


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (F, "linear")])
def test_a_replacement_of_every_linear_counts(owner, name, monkeypatch):
    patched, plain, _ = twins(Net(swiglu))
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: 2 * original(*args))
    assert_same(patched, plain, inputs())
