"""Whole layers with Hugging Face's own weights: the experts of two models in training and decoding, and a dense MLP."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

import cupy_act as ca

from .. import peers
from ..activation import Arrays
from ..autograd import differentiated
from ..bench import Bench
from ..check import check_norm
from ..harness import OURS, Case, Contender, Trial, share_of_limit, times_fastest_peer
from .routing import chosen

BF16 = torch.bfloat16
TOKENS = 16384
# The class in `transformers`, then the hidden and the intermediate size, the number of experts and the choices.
MODELS = {
    "qwen3_moe": ("Qwen3MoeExperts", 2048, 768, 128, 8),
    "gpt_oss": ("GptOssExperts", 2880, 2880, 32, 4),
    "llama": ("LlamaMLP", 4096, 14336, 0, 0),
}
GPT_OSS = ca.swiglu_oai.with_options(interleave=1)

Forward = Callable[["Layer"], Callable[..., torch.Tensor]]


def _source(model: str) -> Any:
    return peers.load(f"transformers.models.{model}.modeling_{model}")


class Layer:
    """One module and its inputs, for every contender. The weights come from shared buffers, to save time."""

    def __init__(self, bench: Bench, model: str, tokens: int, most_experts: int = 128) -> None:
        self.bench, self.model = bench, model
        kind, hidden, intermediate, experts, top = MODELS[model]
        experts = min(experts, most_experts)
        if bench.smoke:
            tokens, hidden, intermediate, experts = min(tokens, 24), 32, 16, min(experts, 8)
        sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "moe_intermediate_size": intermediate}
        sizes |= {"num_local_experts" if model == "gpt_oss" else "num_experts": experts}
        with torch.device("meta"):
            self.module = getattr(_source(model), kind)(peers.load("transformers").AutoConfig.for_model(model, **sizes))
        weights = {name: bench.random(name, meta.shape, BF16) for name, meta in self.module.named_parameters()}
        self.module.load_state_dict(
            {name: weight * (hidden**-0.5 / 2) for name, weight in weights.items()}, assign=True
        )
        self.dy = bench.random("dy", (tokens, hidden), BF16)
        self.inputs = [(bench.random("x", (tokens, hidden), BF16) / 2).requires_grad_()]
        if experts:
            ids, probs = chosen(bench, tokens, top, experts)
            self.inputs += [ids, probs.requires_grad_()]
        self.leaves = dict(zip(("x", "probs"), self.inputs[::2], strict=False)) | dict(self.module.named_parameters())

    def ours(self) -> Callable[..., torch.Tensor]:
        weights = {name.removesuffix(".weight"): weight for name, weight in self.module.named_parameters()}
        if self.model == "llama":
            return partial(ca.nn.mlp, recompute=True, **weights)
        if self.model == "qwen3_moe":
            return partial(ca.nn.moe, **weights)

        def transposed(*inputs: torch.Tensor) -> torch.Tensor:
            return ca.nn.moe(
                *inputs, activation=GPT_OSS, **{n: w.mT if w.dim() == 3 else w for n, w in weights.items()}
            )

        return transposed

    def theirs(self, implementation: str = "grouped_mm", is_compiled: bool = False) -> Callable[..., torch.Tensor]:
        if self.model == "llama":
            forward = type(self.module).forward
        else:
            forward = getattr(peers.load("transformers.integrations.moe"), f"{implementation}_experts_forward")
        return partial(peers.compiled(forward, self.bench.smoke) if is_compiled else forward, self.module)

    def liger(self) -> Callable[..., torch.Tensor]:
        source = peers.load("liger_kernel.transformers.swiglu")
        self.module.hidden_dim = self.dy.shape[1]
        return partial((source.LigerSwiGLUMLP if self.model == "llama" else source.LigerExperts).forward, self.module)

    def step(self, forward: Callable[..., torch.Tensor]) -> Arrays:
        return differentiated(forward(*self.inputs), self.dy, self.leaves)

    @torch.no_grad()
    def decode(self, forward: Callable[..., torch.Tensor]) -> Arrays:
        return {"y": forward(*self.inputs)}

    def check(self, results: Arrays) -> None:
        """The last tokens, by Hugging Face's loop over the experts in float32. The tests check the weights."""
        inputs = [
            each[-8:].detach().float().requires_grad_() if each.requires_grad else each[-8:] for each in self.inputs
        ]
        weights = {name: weight.detach().float() for name, weight in self.module.named_parameters()}
        y = torch.func.functional_call(self.module, weights, tuple(inputs))
        gradients = torch.autograd.grad(y, inputs[::2], self.dy[-8:].float())
        for name, expected in zip(("y", "x", "probs"), (y.detach(), *gradients), strict=False):
            if name in results:
                check_norm(name, results[name][-8:], expected.double(), BF16)

    def without_products(self) -> Trial:
        """Our step, which is handed the results that its products had the first time."""
        product, products = F.grouped_mm, []

        def recording(*operands: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
            products.append(product(*(each.detach() for each in operands), offs=offs))
            return products[-1].detach()

        def step_with(stand_in: Callable[..., torch.Tensor]) -> Arrays:
            with mock.patch.object(F, "grouped_mm", stand_in):
                return self.step(self.ours())

        def rest() -> Arrays:
            known = iter(products)
            return step_with(lambda *_, offs: next(known).detach())

        step_with(recording)
        return Trial(rest, self.check)


def _contender(
    layer: Callable[[], Layer], name: str, forward: Forward, run: Any = Layer.step, **warmup: Any
) -> Contender:
    return Contender(name, lambda: Trial(partial(run, layer(), forward(layer())), layer().check), **warmup)


def liger_helpers(bench: Bench, model: str) -> tuple[Contender, ...]:
    """Tuning Liger's experts compiles 240 kernels. They depend only on the widths, so a small layer makes them too."""
    if model != "qwen3_moe" or not peers.liger_experts_are_tuned(os.environ.get(peers.LIGER_TUNING)):
        return ()
    small = cache(partial(Layer, bench, model, 1024, most_experts=16))
    return tuple(_contender(small, "liger", Layer.liger, compile_seconds=30.0, compile_key=n) for n in range(10))


def _training_cases(bench: Bench, model: str) -> Iterator[Case]:
    layer = cache(partial(Layer, bench, model, TOKENS))
    contender, key = partial(_contender, layer), {"compile_key": model, "compile_seconds": 10.0}
    ours = contender(OURS, Layer.ours, **key, preload=partial(_source, model))
    rivals = [
        contender("eager", Layer.theirs),
        contender("torch.compile", partial(Layer.theirs, is_compiled=True), **key),
    ]
    if model != "gpt_oss":  # Liger's experts have no bias and no clamp.
        rivals.append(contender("liger", Layer.liger, **key, helpers=liger_helpers(bench, model)))
    time, memory = {"qwen3_moe": (0.85, 1), "gpt_oss": (0.88, 1), "llama": (1.02, 0.8)}[model]

    rounds = bench.rounds * (1 if bench.smoke else 3)  # At its power limit, the card's clock swings by some percent.
    yield Case(f"{model}/time", ours, bench.queued_time, tuple(rivals), (times_fastest_peer(time),), rounds=rounds)
    yield Case(f"{model}/peak_memory", ours, bench.peak_memory, tuple(rivals), (times_fastest_peer(memory),), unit="MB")


def _rest_case(bench: Bench, model: str) -> Case:
    """By the profiler, as the rest alone is too short to hide the host."""
    _, hidden, intermediate, _, top = MODELS[model]
    # Permute and combine in both directions, and the activation in both.
    traffic = 2 * TOKENS * (4 * (1 + top) * hidden + 8 * top * intermediate)
    rest = Contender(OURS, lambda: Layer(bench, model, TOKENS).without_products())
    return Case(f"{model}/rest", rest, bench.kernel_time, targets=(share_of_limit(1 / 1.2),), traffic=traffic)


def _decoding_cases(bench: Bench, model: str, tokens: int) -> Iterator[Case]:
    contender = partial(_contender, cache(partial(Layer, bench, model, tokens)), run=Layer.decode)
    ours = contender(OURS, Layer.ours)
    rivals = tuple(contender(name, partial(Layer.theirs, implementation=name)) for name in ("grouped_mm", "batched_mm"))
    measures = {"eager": partial(bench.queued_time, steps=30), "graph": partial(bench.device_time, traffic=1 << 30)}
    for name, measure in measures.items():
        yield Case(
            f"{model}/{tokens}tokens/{name}", ours, measure, rivals, (times_fastest_peer(1),), rounds=bench.rounds
        )


def cases(bench: Bench) -> Iterator[Case]:
    for model, tokens in itertools.product(("qwen3_moe", "gpt_oss"), (1, 8)):
        yield from _decoding_cases(bench, model, tokens)
    for model in MODELS:
        yield from _training_cases(bench, model)
    for model in ("qwen3_moe", "gpt_oss"):  # last, as the profiler slows every later launch
        yield _rest_case(bench, model)
