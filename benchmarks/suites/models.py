"""Hugging Face's models with real widths and a few layers: stock, after `ca.patch`, and with Liger's patches."""

import contextlib
import copy
import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import cupy_act as ca

from .. import peers
from ..activation import Arrays
from ..bench import Bench
from ..check import WrongResultError
from ..harness import OURS, Case, Contender, Target, Trial, at_most, times_fastest_peer, times_peer
from .layers import liger_helpers

LAYERS, COMPILED_LAYERS = 4, 2
SEQUENCE, PROMPT, FIRST_TOKENS, CACHE_LENGTH = 1024, 64, 8, 256


class Family(NamedTuple):
    sizes: dict[str, int]
    words_per_layer: int  # The vocabulary shrinks with the depth, so that the head keeps its share of the work.
    sequences: int = 8


def _attention(hidden: int, heads: int, shared: int, head: int) -> dict[str, int]:
    return {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": shared, "head_dim": head}


FAMILIES = {
    "llama": Family(_attention(4096, 32, 8, 128) | {"intermediate_size": 14336}, 4032),
    "qwen3_moe": Family(
        _attention(2048, 32, 4, 128) | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
        3136,
    ),
    "gpt_oss": Family(
        _attention(2880, 64, 8, 64) | {"intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4},
        8384,
    ),
    # PyTorch's scan takes memory and time in proportion to the chunk, which is 256 for Mamba's own kernels.
    "mamba2": Family({"hidden_size": 1536, "num_heads": 48, "head_dim": 64, "n_groups": 1, "chunk_size": 64}, 1024, 4),
}
SMOKE = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "intermediate_size": 16, "moe_intermediate_size": 16}


def _build(name: str, layers: int, device: str, smoke: bool) -> Any:
    transformers, family = peers.load("transformers"), FAMILIES[name]
    sizes = {key: SMOKE.get(key, size) if smoke else size for key, size in family.sizes.items()}
    sizes |= {"num_hidden_layers": layers, "vocab_size": 64 if smoke else layers * family.words_per_layer}
    if name == "gpt_oss":  # A sliding window's cache counts in Python, so that each token would compile anew.
        sizes |= {"layer_types": ["full_attention"] * layers}
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(name, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _stock(model: Any) -> None:
    pass


def _batched(model: Any) -> None:
    """What `generate` switches to."""
    model.set_experts_implementation("batched_mm")


def _liger(model: Any, **options: bool) -> None:
    apply = peers.load("liger_kernel.transformers.monkey_patch")._apply_liger_kernel_to_instance
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):  # It also replaces the classes of later models.
        apply(model, rope=False, fused_linear_cross_entropy=False, **options)


def _row_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The median, as rounding sends some tokens to another expert. The tests compare every value."""
    return float(((got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).median())


def _check_rows(name: str, got: torch.Tensor, expected: torch.Tensor, allowed: float) -> None:
    if not (error := _row_error(got, expected)) <= allowed:
        raise WrongResultError(f"{name} are off by {error:.2g} of their norm, where {allowed:.2g} is allowed")


def _loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, labels=ids, use_cache=False).loss


def _next_logits(model: Any, ids: torch.Tensor, state: dict[str, Any]) -> torch.Tensor:
    return model(ids, **state, use_cache=True).logits[:, -1]


@contextlib.contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN takes some 50 ms to plan for a new length, and each eager token has one."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


class Model:
    """One set of weights, which every contender's copy of the model shares."""

    def __init__(self, bench: Bench, name: str, is_compiled: bool) -> None:
        self.bench, self.name, self.is_compiled = bench, name, is_compiled
        layers = 1 if bench.smoke else COMPILED_LAYERS if is_compiled else LAYERS
        self.stock = _build(name, layers, bench.device, bench.smoke)
        self.ids = torch.randint(self.stock.config.vocab_size, (32, SEQUENCE), device=bench.device)
        self.batch = (self.ids[:1, :16] if bench.smoke else self.ids[: FAMILIES[name].sequences]).clone()

    def changed(self, change: Callable[[Any], Any]) -> Any:
        model = copy.deepcopy(self.stock, {id(weight): weight for weight in self.stock.parameters()})
        change(model)
        return model

    def _step(self, loss: Callable[..., torch.Tensor], model: Any) -> Arrays:
        names, weights = zip(*model.train().named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(loss(model, self.batch), weights), strict=True))

    def _token_gradients(self, gradients: Arrays) -> torch.Tensor:
        """Of the embedding, which has passed through every layer twice."""
        return next(each for name, each in gradients.items() if "embed" in name)[self.batch[0, :-1]]

    @cached_property
    def _expected_gradients(self) -> tuple[torch.Tensor, float]:
        """Those in float32, and the error allowed: half as much again as the stock model has in bfloat16."""
        exact = copy.deepcopy(self.stock).float().train().requires_grad_(False)
        embedding = exact.get_input_embeddings().weight.requires_grad_()
        for sequence in self.batch.split(1):
            (_loss(exact, sequence) / len(self.batch)).backward()
        expected = embedding.grad[self.batch[0, :-1]]
        return expected, 1.5 * _row_error(self._token_gradients(self._step(_loss, self.stock)), expected)

    def training(self, change: Callable[[Any], Any]) -> Trial:
        loss = peers.compiled(_loss, self.bench.smoke) if self.is_compiled else _loss
        return Trial(
            partial(self._step, loss, self.changed(change)),
            lambda gradients: _check_rows("gradients", self._token_gradients(gradients), *self._expected_gradients),
        )

    @torch.no_grad()
    def generation(self, change: Callable[[Any], Any], batch: int) -> Trial:
        """The tokens are given, so that all contenders choose the same experts."""
        model, transformers, forward = self.changed(change).eval(), peers.load("transformers"), _next_logits
        prompt, first = (4, 2) if self.bench.smoke else (PROMPT, FIRST_TOKENS)
        if self.is_compiled:
            kept = transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
            forward = peers.compiled(forward, self.bench.smoke, mode="reduce-overhead")
        else:
            kept = transformers.DynamicCache(config=model.config)
            forward = _without_cudnn_attention()(forward)
        state = {"cache_params" if self.name == "mamba2" else "past_key_values": kept}
        _next_logits(self.stock.eval(), self.ids[:batch, :prompt], state)
        tokens = iter([column.clone() for column in self.ids[:batch, prompt:CACHE_LENGTH].split(1, dim=1)])

        @torch.no_grad()
        def run() -> torch.Tensor:
            return forward(model, next(tokens), state)

        logits = [run()[0].clone() for _ in range(first)]  # A CUDA graph is recorded in these.

        @torch.no_grad()
        def check(last: torch.Tensor) -> None:
            expected = self.stock.eval()(self.ids[:1, : prompt + first + 1], use_cache=False).logits[0, prompt:]
            _check_rows("logits", torch.stack([*logits, last[0]]), expected, 0.15)

        return Trial(run, check)


def _family_cases(bench: Bench, name: str, model: Callable[[str, bool], Model]) -> Iterator[Case]:
    has_experts = "num_experts_per_tok" in FAMILIES[name].sizes
    eager, compiled = partial(model, name, False), partial(model, name, True)

    def timed(case: str, model: Any, trial: Any, changes: dict[str, Any], ratio: float, *more: Target) -> Case:
        def contender(who: str, change: Callable[[Any], Any]) -> Contender:
            seconds = 40.0 if model is compiled else 0.0  # An eager model does not fit in a worker of the warm-up.
            helpers = liger_helpers(bench, name) if who == "liger" else ()
            return Contender(who, lambda: trial(model(), change), seconds, (name, case), helpers=helpers)

        ours, *rivals = (contender(*each) for each in ({OURS: ca.patch} | changes).items())
        measure = partial(bench.queued_time, steps=3 if case.startswith("step") else 40)
        targets = (times_fastest_peer(ratio), *more)
        return Case(f"{name}/{case}", ours, measure, tuple(rivals), targets, rounds=bench.rounds)

    changes = {"eager": _stock} | ({} if name == "mamba2" else {"liger": _liger})
    changes |= {"liger's norms": partial(_liger, swiglu=False)} if name == "qwen3_moe" else {}
    yield (step := timed("step", eager, Model.training, changes, 1, *[times_peer("eager", 1 / 1.4)] * has_experts))
    yield Case(f"{name}/step/memory", step.ours, bench.peak_memory, step.peers, (times_fastest_peer(1),), unit="MB")
    changes = {"eager": _stock} | ({"batched_mm": _batched} if has_experts else {})
    for batch in (1, 32):
        yield timed(f"token/batch{batch}", eager, partial(Model.generation, batch=batch), changes, 1 / 1.05)

    ratio, decoding = (1, _batched) if has_experts else (1.02, _stock)
    yield timed("step/compiled", compiled, Model.training, {"torch.compile": _stock}, ratio)
    yield timed("token/compiled", compiled, partial(Model.generation, batch=1), {"torch.compile": decoding}, ratio)


def _patching_case(bench: Bench, name: str) -> Case:
    def prepare() -> Trial:
        model = _build(name, 2 if bench.smoke else 60, "meta", bench.smoke)
        start = time.perf_counter()
        report = ca.patch(model)
        seconds = time.perf_counter() - start  # Only the first time counts, before anything is remembered.

        def check(_: float) -> None:
            if len(report.fused) < 2 * model.config.num_hidden_layers:
                raise WrongResultError(f"too little is fused:\n{report}")

        return Trial(lambda: seconds, check)

    ours = Contender(OURS, prepare)
    return Case(f"{name}/patch", ours, lambda run: run(), targets=(at_most(2),), unit="s", needs_gpu=False)


def cases(bench: Bench) -> Iterator[Case]:
    yield from (_patching_case(bench, name) for name in FAMILIES)
    model = lru_cache(maxsize=1)(partial(Model, bench))
    for name in FAMILIES:
        yield from _family_cases(bench, name, model)
