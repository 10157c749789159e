"""The four ops in float64, forward and backward at once: {field of Grads: Bounded}. Shares no code with the library.

`function` is the pair (f, f'), or None for no activation.
"""

import itertools
import math
from functools import partial

import numpy as np
from scipy.special import expit

from tests.support.bounded import DOUBLE, SINGLE, Bounded, join


def _loader(x):
    return partial(Bounded.load, precision=DOUBLE if x.dtype == np.float64 else SINGLE)


def _activated(z, function):
    if function is None:
        return z, Bounded(1.0, 0.0, z.precision)
    return z.through(function[0]), z.through(function[1])


def _shaped(result, shape):
    return result.rearranged(lambda array: array.reshape(shape))


def _as_rows(array):
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _offsets(x, cu_seqlens):
    return np.arange(len(x) + 1) * x.shape[1] if cu_seqlens is None else np.asarray(cu_seqlens, np.int64)


def _scattered(result, rows, count):
    def scatter(array):
        whole = np.zeros((count, array.shape[1]))
        whole[rows] = array
        return whole

    return result.rearranged(scatter)


def _dropped(history, has_history, rewind):
    """How many of each sequence's newest entries do not count."""
    counts = np.zeros(len(history), int) if rewind is None else np.asarray(rewind)
    return counts if has_history is None else np.where(has_history, counts, history.shape[1])


def _delayed(histories, steps):
    """Each moved towards its new end, or towards its old one if the step is negative. Zeros enter."""
    moved, length = np.zeros_like(histories), histories.shape[1]
    for number, step in enumerate(steps):
        for row in range(max(step, 0), min(length + step, length)):
            moved[number, row] = histories[number, row - step]
    return moved


@np.errstate(all="ignore")
def causal_conv1d(
    dy,
    x,
    weight,
    bias=None,
    cu_seqlens=None,
    history=None,
    *,
    function,
    has_history=None,
    rewind=None,
    sequence_ids=None,
    dhistory_out=None,
):
    """Each tap gathers from one table (x's rows, the history's, a row of zeros), and scatters its gradient back."""
    load, (_, _, width), taps = _loader(x), x.shape, weight.shape[-1]
    offsets, tokens = _offsets(x, cu_seqlens), len(_as_rows(x))
    length = taps - 1 if dhistory_out is None else dhistory_out.shape[1]
    past = np.zeros((len(offsets) - 1, length, width)) if history is None else history
    dropped, length = _dropped(past, has_history, rewind), past.shape[1]
    parts = x, _delayed(past, dropped), np.zeros((1, width))
    table = np.concatenate([_as_rows(part).astype(np.float64) for part in parts])
    live, sequence = np.arange(offsets[-1]), np.repeat(np.arange(len(past)), np.diff(offsets))
    if sequence_ids is not None:
        ids = np.concatenate([np.ravel(sequence_ids), np.full(len(table) - tokens, -1)])
        live, sequence = live[ids[live] >= 0], sequence[ids[live] >= 0]

    def rows_at(sequence, time):
        return time + np.where(time >= 0, offsets[sequence], tokens + (sequence + 1) * length)

    sources = [rows_at(sequence, live - offsets[sequence] - taps + 1 + tap) for tap in range(taps)]
    if sequence_ids is not None:
        sources = [np.where(ids[rows] == ids[live], rows, len(table) - 1) for rows in sources]
    weights = [load(column) for column in weight.reshape(width, taps).T]

    z = load(0.0 if bias is None else bias)
    for factor, rows in zip(weights, sources, strict=True):
        z = z + factor * load(table[rows])
    y, slope = _activated(z, function)
    dz, at_table = slope * load(_as_rows(dy)[live]), load(0.0)
    for factor, rows in zip(weights, sources, strict=True):
        at_table = at_table + _scattered(factor * dz, rows, len(table))
    if dhistory_out is not None:
        rows = rows_at(np.arange(len(past))[:, None], np.diff(offsets)[:, None] + np.arange(-length, 0))
        at_table = at_table + _scattered(load(_as_rows(dhistory_out)), rows.ravel(), len(table))
    dweight = join([(dz * load(table[rows])).sum(0) for rows in sources], partial(np.stack, axis=1))
    return {
        "y": _shaped(_scattered(y, live, tokens), x.shape),
        "x": at_table.rearranged(lambda array: array[:tokens].reshape(x.shape)),
        "history": at_table.rearranged(lambda array: _delayed(array[tokens:-1].reshape(past.shape), -dropped)),
        "weight": _shaped(dweight, weight.shape),
        "bias": dz.sum(0),
    }


def new_history(x, history, cu_seqlens=None, has_history=None, rewind=None):
    """Exact, in the history's dtype."""
    new, rows = _delayed(history, _dropped(history, has_history, rewind)), _as_rows(x).astype(history.dtype)
    for number, (start, stop) in enumerate(itertools.pairwise(_offsets(x, cu_seqlens))):
        new[number] = np.concatenate([new[number], rows[start:stop]])[stop - start :]
    return new


def _normalised(load, u, factor, eps):
    """u / sqrt(factor * sum(u^2) + eps), and the map from its gradient to u's."""

    def row_sums(terms):
        return _shaped(terms.sum(1), (len(u.value), 1))

    r = (load(factor) * row_sums(u * u) + load(eps)).through(lambda total: total**-0.5)
    n = u * r
    return n, lambda at_n: r * (at_n + load(-factor) * n * row_sums(at_n * n))


@np.errstate(all="ignore")
def l2_norm(dy, x, *, eps=1e-6):
    load = _loader(x)
    y, back = _normalised(load, load(_as_rows(x)), 1.0, eps)
    return {"y": _shaped(y, x.shape), "x": _shaped(back(load(_as_rows(dy))), x.shape)}


@np.errstate(all="ignore")
def gated_rms_norm(dy, x, gate, weight=None, *, function, eps=1e-6, weight_offset=0.0, gate_before_norm=False):
    load, factor = _loader(x), 1 / max(x.shape[-1], 1)
    rows, dy = load(_as_rows(x)), load(_as_rows(dy))
    gating, slope = (load(1.0), load(0.0)) if gate is None else _activated(load(_as_rows(gate)), function)
    w = load(1.0) if weight is None else load(_as_rows(np.broadcast_to(weight, x.shape))) + load(weight_offset)
    if gate_before_norm:
        n, back = _normalised(load, rows * gating, factor, eps)
        du = back(dy * w)
        like_x, at_w = {"y": w * n, "x": du * gating, "gate": du * rows * slope}, dy * n
    else:
        n, back = _normalised(load, rows, factor, eps)
        like_x, at_w = {"y": w * n * gating, "x": back(dy * w * gating), "gate": dy * w * n * slope}, dy * n * gating
    rank = 1 if weight is None else weight.ndim
    dweight = _shaped(at_w, (math.prod(x.shape[:-rank]), *x.shape[-rank:])).sum(0)
    return {name: _shaped(result, x.shape) for name, result in like_x.items()} | {"weight": dweight}


def rms_norm(dy, x, weight=None, **options):
    return gated_rms_norm(dy, x, None, weight, function=None, **options)


@np.errstate(all="ignore")
def decay_gate(dy, x, a_log, dt_bias=None):
    load, heads = _loader(x), len(a_log)
    rate = load(np.repeat(a_log, x.shape[-1] // max(heads, 1))).through(lambda a: -np.exp(a))
    z, dy = load(_as_rows(x)) + load(0.0 if dt_bias is None else dt_bias), load(_as_rows(dy))
    y, dx = rate * z.through(partial(np.logaddexp, 0)), rate * z.through(expit) * dy
    by_head = _shaped((dy * y).sum(0), (heads, x.shape[-1] // max(heads, 1)))
    return {"y": _shaped(y, x.shape), "x": _shaped(dx, x.shape), "a_log": by_head.sum(1), "dt_bias": dx.sum(0)}
