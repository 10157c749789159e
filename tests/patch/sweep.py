"""Patches every causal language model that can be made tiny, and compares it with its unpatched twin.

    python -m tests.patch.sweep [model types]

prints a line for each model and then the table of docs/patch.md. It fails if one differs, or too few are fused.
"""

import contextlib
import copy
import dataclasses
import sys
import warnings

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import cupy_act as ca
from tests.patch.support import differences, fused_calls, results
from tests.patch.tiny import TOLERANCE, tiny_model, tokens

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LEAST_FUSED = 0.9
PARTS = {
    "mlp": "A gated MLP",
    "experts": "The experts interface",
    "norm": "An RMS norm",
    "conv": "A causal convolution",
}


class _Products(TorchFunctionMode):
    """Notes the modules in which two tensors of one shape, both with a history, are multiplied."""

    def __init__(self):
        super().__init__()
        self.running, self.found = [], set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("mul", "__mul__") and self.running:
            a, b = args
            if a is not b and all(getattr(each, "grad_fn", None) for each in args) and a.shape == b.shape:
                self.found.add(self.running[-1])
        return function(*args, **(kwargs or {}))


def parts_of(model):
    """The modules of each kind, found by names and by running the model, so not as `patch` finds them."""
    modules, products = dict(model.named_modules()), _Products()
    with contextlib.ExitStack() as hooks, products:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: products.running.append(name)))
            hooks.enter_context(module.register_forward_hook(lambda *_: products.running.__delitem__(-1)))
        model(tokens(model.device), use_cache=False)

    def named(*words):
        return {name for name, module in modules.items() if any(w in type(module).__name__.lower() for w in words)}

    def has_conv(module):
        return any(isinstance(child, torch.nn.Conv1d) and child.groups > 1 for child in module.children())

    mlps = named("mlp", "feedforward", "ffn", "gatedact", "glu")
    return {
        "mlp": {name for name in mlps & products.found if list(modules[name].parameters())},
        "experts": {name for name, module in modules.items() if hasattr(module, "_apply_gate")},
        "norm": named("rmsnorm"),
        "conv": {name for name, module in modules.items() if has_conv(module)},
    }


@dataclasses.dataclass
class Outcome:
    report: object
    differences: dict
    generates: bool
    left: dict  # for each kind of part that the model has, the modules that were not fused, with the reason


def check(model):
    patched, parts = copy.deepcopy(model), parts_of(model)
    report = ca.patch(patched)
    expected = results(model)
    with fused_calls(patched) as calls:
        got = results(patched)
    # A module counts only if the ops really ran in it, whenever it was called.
    fused = {name for name in report.fused if all(calls.get(name, []))}
    left = {
        part: {name: report.skipped.get(name, "no op ran") for name in sorted(names - fused)}
        for part, names in parts.items()
        if names
    }
    return Outcome(report, differences(got, expected, TOLERANCE), "generated" in expected, left)


def table(outcomes, tried):
    """Its lines, and the share of the models with a gated MLP or experts in which all of those are fused."""
    rows = {
        "Causal language models": tried,
        "Made tiny, and compared in logits and gradients": len(outcomes),
        "Also in cached generation": sum(each.generates for each in outcomes),
        "That differ": sum(bool(each.differences) for each in outcomes),
    }
    for part, title in PARTS.items():
        having = [each for each in outcomes if part in each.left]
        rows[f"{title}: all fused"] = f"{sum(not each.left[part] for each in having)} of {len(having)}"
    having = [each for each in outcomes if {"mlp", "experts"} & set(each.left)]
    fused = sum(not (each.left.get("mlp") or each.left.get("experts")) for each in having)
    share = fused / len(having) if having else 1
    rows["A gated MLP or experts: all fused"] = f"{fused} of {len(having)} ({share:.0%})"
    lines = [f"| Models | transformers {transformers.__version__} |", "|---|---|"]
    return lines + [f"| {title} | {value} |" for title, value in rows.items()], share


def main(kinds):
    outcomes = []
    for kind in kinds:
        try:
            model = tiny_model(kind)
            results(copy.deepcopy(model), generates=False)
        except Exception as error:
            print(f"{kind}: not made tiny: {type(error).__name__}: {' '.join(str(error).split())[:120]}", flush=True)
            continue
        outcomes.append(outcome := check(model))
        left = {part: sorted(set(names.values())) for part, names in outcome.left.items() if names}
        verdict = f"DIFFERS in {outcome.differences}" if outcome.differences else "matches"
        print(
            f"{kind}: {verdict}{'' if outcome.generates else '; cannot generate'}{f'; left {left}' * bool(left)}",
            flush=True,
        )
    lines, share = table(outcomes, len(kinds))
    print("", *lines, sep="\n")
    return int(share < LEAST_FUSED or any(each.differences for each in outcomes))


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    sys.exit(main(sys.argv[1:] or KINDS))
