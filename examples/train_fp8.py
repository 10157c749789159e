"""Trains one small language model in bfloat16 and in FP8, from the same weights and on the same batches.

The model reads 16 bytes of Python's standard library and predicts the next. Nearly all its weights are in MLPs, so
nearly all its arithmetic is in FP8. It is meant for an H100. On a CPU, try --width 128 --batch 256 --steps 100.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F

import cupy_act as ca

FORMATS = {"bfloat16": None, "blocks": ca.FP8(block=128), "rows": ca.FP8(block="row")}
CONTEXT, PAGE = 16, 1024  # bytes
LEARNING_RATE = 2e-3
HELD_OUT_BATCHES = 8


class Model(torch.nn.Module):
    def __init__(self, width, depth, fp8):
        super().__init__()
        self.embedding = torch.nn.Embedding(256, width // CONTEXT)
        self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(width) for _ in range(depth + 1))
        self.mlps = torch.nn.ModuleList(ca.nn.MLP(width, 3 * width, fp8=fp8) for _ in range(depth))
        self.head = torch.nn.Linear(width, 256)

    def forward(self, windows):
        """The loss of predicting each window's last byte. The weights stay in float32, for the optimiser."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.embedding(windows[:, :-1]).flatten(1)
            for norm, mlp in zip(self.norms, self.mlps, strict=False):
                x = x + mlp(norm(x))
            return F.cross_entropy(self.head(self.norms[-1](x)).float(), windows[:, -1])


def read_pages(device):
    """The text in pages of PAGE bytes: those to train on, and every twentieth, which is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(file.read_bytes() for file in files), dtype=torch.uint8)
    pages = text.unfold(0, PAGE, PAGE)
    is_held_out = torch.arange(len(pages)) % 20 == 0
    return pages[~is_held_out].to(device), pages[is_held_out].to(device)


def draw_windows(pages, count):
    windows = pages.unfold(1, CONTEXT + 1, 1)
    page, place = (torch.randint(size, (count,), device=pages.device) for size in windows.shape[:2])
    return windows[page, place].long()


def train(fp8, training, held_out, options):
    """The held-out loss, by step."""
    torch.manual_seed(options.seed)
    model = Model(options.width, options.depth, fp8).to(training.device)
    evaluation = [draw_windows(held_out, options.batch) for _ in range(HELD_OUT_BATCHES)]
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    steps, losses = options.steps, {}
    for step in range(1, steps + 1):
        # The rate rises for a tenth of the steps, then falls to 0, so that the last batches add no noise to the result.
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(10 * step, (steps + 1 - step) / 0.9) / steps
        model(draw_windows(training, options.batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (steps - step) % max(steps // options.evaluations, 1) == 0:
            with torch.no_grad():
                losses[step] = torch.stack([model(windows) for windows in evaluation]).mean().item()
    return losses


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, gap = figure.subplots(1, 2)
    for (name, curve), style in zip(curves.items(), ("k-", "C0--", "C1:"), strict=False):
        loss.plot(list(curve), list(curve.values()), style, label=name if name == "bfloat16" else f"FP8, {name}")
        gap.plot(list(curve), [100 * (curve[step] / curves["bfloat16"][step] - 1) for step in curve], style)
    loss.set(xlabel="step", title="Held-out loss, nats per byte")
    gap.set(xlabel="step", title="Difference from bfloat16, %")
    loss.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp8", nargs="+", choices=("blocks", "rows"), default=["blocks"], help="one run for each")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the curves there; needs matplotlib")
    numbers = {"steps": 500, "batch": 8192, "width": 512, "depth": 3, "evaluations": 20, "seed": 0}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)

    pages, curves = read_pages("cuda" if torch.cuda.is_available() else "cpu"), {}
    for name in ("bfloat16", *options.fp8):
        curves[name] = train(FORMATS[name], *pages, options)
        final, baseline = curves[name][options.steps], curves["bfloat16"][options.steps]
        print(f"{name:>8}: held-out loss {final:.4f} ({final / baseline - 1:+.2%})")
    if options.plot:
        plot(curves, options.plot)
    return curves


if __name__ == "__main__":
    main()
