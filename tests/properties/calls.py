"""Draws valid calls. Hypothesis picks their structure; the values are random, as constants hide permutations."""

import math

import numpy as np
from hypothesis import strategies as st

import cupy_act as ca
from tests.deltanet import cases as deltanet
from tests.fp8.reference import takes_a_scale
from tests.routing import cases as routing
from tests.support.cases import (
    BLEND,
    CLAMP_POSITIONS,
    DTYPES,
    GATED,
    SUBJECTS,
    UNARY,
    blank,
    normal,
    parameter,
    permuted,
)
from tests.support.reference import live_rows_and_experts

DTYPE = st.sampled_from(DTYPES)
COUNT_DTYPE = st.sampled_from([np.int32, np.int64])
# Around a vector, a warp, a block of scales and a block of threads.
WIDTH = st.one_of(
    st.sampled_from([64, 8, 16, 24, 32, 96, 128, 192, 264, 1032, 4104]),
    st.integers(1, 140),
    st.sampled_from([3, 0, 1, 2, 4, 255, 257, 1234, 2051, 8200, 16392]),
)
_PLACE_NAN = ("cu_seqlens", "rewind", "sequence_ids")  # in a case with one, some values are NaN and must stay put
MOST_ELEMENTS = 40_000
PARAMETERS = sorted({"up_cap", *(name for s in (*SUBJECTS.values(), BLEND) for name in s.function.parameters)})
WITH_PARAMETERS = [BLEND, *(SUBJECTS[name] for name in ("snake", "xielu", "situ_glu", "leaky_relu", "swiglu"))]


def pick(draw, *choices):
    return draw(st.sampled_from(choices))


def sometimes(draw, one_in=2):
    return pick(draw, *[False] * (one_in - 1), True)


def shapes(draw, ranks, least_first=0):
    rank, width = pick(draw, *ranks), draw(WIDTH)
    outer, room = [], MOST_ELEMENTS // max(width, 32)
    for axis in range(rank - 1):
        size = pick(draw, 5, 2, 3, 4, 7, 8, 9, 16, 17, 33, 70, 131, 600, 1, 1, 0)
        outer.append(max(min(size, room), least_first * (axis == 0)))
        room = max(room // max(outer[-1], 1), 1)
    return (*outer, width) if rank else ()


def stored(draw, array, *, may_broadcast=False):
    """The array, often with its axes in any order, with gaps, backwards, or off alignment in a buffer of NaN."""
    kind = pick(draw, "dense", "dense", "dense", "pitched", "pitched", "any", "permuted", "broadcast")
    if kind == "dense" or not array.size or not array.ndim:
        return array
    if kind == "broadcast" and may_broadcast:
        axis = draw(st.integers(0, array.ndim - 1))
        return np.broadcast_to(array.take([0], axis), array.shape)
    if kind == "permuted":
        return permuted(array, draw(st.permutations(range(array.ndim))))
    order, steps = list(range(array.ndim)), [1] * array.ndim
    if kind != "pitched":
        order, steps = draw(st.permutations(order)), [pick(draw, 1, -1, 2) for _ in order]
    offset, pitch = (pick(draw, 0, 8, 1, 2, 4, 3) for _ in range(2))
    sizes = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    padded = (*sizes[:-1], sizes[-1] + pitch)
    buffer = blank(offset + math.prod(padded), array.dtype)[offset:].reshape(padded)[..., : sizes[-1]]
    view = buffer[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


def _offsets(draw, groups, rows):
    cuts = draw(st.lists(st.integers(0, rows) | st.just(rows), min_size=groups, max_size=groups))
    return np.array([0, *sorted(cuts)])


def _parameter_names(subject):
    # The defined SiLU shares its reference with the built-in one, but has no alpha.
    return () if subject is SUBJECTS["defined.silu"] else tuple(subject.function.parameters)


def _options(draw, subject, width, is_packed):
    options = {name: pick(draw, 0.5, 3.0) for name in _parameter_names(subject) if sometimes(draw, 3)}
    if subject.gated:
        if sometimes(draw):
            positions = CLAMP_POSITIONS[:2] if subject is BLEND else CLAMP_POSITIONS
            options |= {"limit": pick(draw, 1.5, 0.3, 7), "clamp_at": pick(draw, *positions)}
        if sometimes(draw, 3):
            options["offset"] = pick(draw, 1, -0.25, 0)
        if "up_cap" in subject.defaults:
            options["up_cap"] = pick(draw, 2.0, None)
    if sometimes(draw, 3):
        options["order"] = "K"
    if is_packed:
        options["gate_first"] = not sometimes(draw, 3)
        if width and sometimes(draw):
            options["interleave"] = pick(draw, *(k for k in range(1, width + 1) if width % k == 0))
    return options


def live_rows(arrays):
    padding = {name: arrays.get(name) for name in ("row_mask", "group_sizes", "row_counts")}
    return live_rows_and_experts(arrays["x"].shape, **padding)[0]


def _padding(draw, outer, rng):
    rows, arrays = math.prod(outer), {}
    if sometimes(draw, 3):
        mask = rng.integers(-1, 2, pick(draw, outer, (*outer, 1), (rows,), (rows, 1)))
        arrays["row_mask"] = np.asarray(mask).astype(pick(draw, bool, np.int8, np.uint16, np.int32, np.int64))
    counts = pick(draw, None, "group_sizes", "row_counts") if outer else None
    if counts == "group_sizes":
        arrays[counts] = np.diff(_offsets(draw, pick(draw, 3, 1, 2, 5, 8, 35), rows)).astype(draw(COUNT_DTYPE))
    elif counts:
        arrays[counts] = np.asarray(rng.integers(0, outer[-1] + 1, outer[:-1])).astype(draw(COUNT_DTYPE))
    return arrays


def activation(draw, ranks=(2, 2, 2, 3, 3, 4, 1), least_first=0, poison=True):
    """A subject, its arrays with dy, and its options."""
    subject = pick(draw, *pick(draw, GATED.values(), WITH_PARAMETERS, SUBJECTS.values()))
    *outer, width = shapes(draw, ranks, least_first)
    outer, rows, dtype, seed = tuple(outer), math.prod(outer), draw(DTYPE), draw(st.integers(0, 999))
    is_packed = subject.gated and not sometimes(draw, 3)
    x_width, rng = width * (1 + is_packed), np.random.default_rng(seed)

    def floats(shape, dtype=dtype, spread=1):
        return normal(shape, dtype, rng.integers(1 << 30), spread)

    def other_dtype():
        return draw(DTYPE) if sometimes(draw) else dtype

    arrays = {"x": floats((*outer, x_width), spread=2), "dy": floats((*outer, width), other_dtype())}
    if subject.gated and not is_packed:
        arrays["up"] = floats((*outer, width), spread=2)
    arrays |= _padding(draw, outer, rng)
    experts = arrays["group_sizes"].shape if "group_sizes" in arrays else outer[:1] if len(outer) == 2 else ()
    for name in ("bias", "up_bias")[: 1 + ("up" in arrays)]:
        if sometimes(draw):
            arrays[name] = floats((*(pick(draw, experts, ()) if all(experts) else ()), x_width), other_dtype())
    if sometimes(draw):
        arrays["row_scale"] = floats(pick(draw, outer, (*outer, 1), (rows,), (rows, 1), ()), other_dtype())
    for name in (*_parameter_names(subject), *subject.defaults.keys() & {"up_cap"}):
        if sometimes(draw):
            leading = pick(draw, experts, ()) if all(experts) else ()
            shape = pick(draw, (*leading, width), (*leading, 1), ())
            arrays[name] = parameter(shape, other_dtype(), rng.integers(1 << 30))

    poison = poison and sometimes(draw)
    if poison and rows:
        for name in arrays.keys() & {"x", "up", "dy", "row_scale"}:
            if arrays[name].ndim and arrays[name].size:
                arrays[name].reshape(rows, -1)[~live_rows(arrays)] = np.nan
    arrays = {n: stored(draw, a, may_broadcast=not poison and n != "group_sizes") for n, a in arrays.items()}
    if "row_scale" not in arrays and sometimes(draw, 4):
        arrays["row_scale"] = pick(draw, -0.25, 3)
    options = _options(draw, subject, width, is_packed)
    return subject, arrays, {name: value for name, value in options.items() if name not in arrays}


def formats(draw, shape, *, dense=False):
    """One that values of this shape can have. JAX needs `dense` scales."""
    code, tiling = pick(draw, "e4m3", "e5m2"), pick(draw, "swizzled", "row_major") if len(shape) == 2 else "row_major"
    if shape[-1] % 2 == 0 and sometimes(draw, 3):
        return ca.NVFP4(tiling) if sometimes(draw) else ca.MXFP4(tiling, pick(draw, "up", "down"))
    if sometimes(draw, 4):
        return ca.MXFP8(code, tiling)
    block, layout = pick(draw, 128, "row", "tensor", *[(128, 128)] * (len(shape) > 1), 64, 32), "row_major"
    if isinstance(block, int) and len(shape) > 1 and not dense:
        layout = pick(draw, "row_major", "column_major", "packed")
    return ca.FP8(code, block, layout == "packed" or sometimes(draw), pick(draw, 1e-10, 0.5), layout)


def quantizing(draw, shape, *, may_transpose=True, dense=False):
    """The keywords that quantise a result of this shape."""
    keywords = {"format": formats(draw, shape, dense=dense)}
    if may_transpose and len(shape) > 1 and sometimes(draw):
        keywords["transposed"] = formats(draw, (*shape[:-2], shape[-1], shape[-2]), dense=dense)
    if any(map(takes_a_scale, keywords.values())) and sometimes(draw):
        keywords["quant_scale"] = pick(draw, 0.01, np.array(0.5, np.float32))
    return keywords


def _varied(draw, case, optional=()):
    """Without some optional arrays, and with others in another dtype or layout."""
    arrays = {}
    for name, array in case.arrays.items():
        if name in optional and sometimes(draw, 3):
            continue
        if name not in ("x", "gate", "history") and array.dtype in DTYPES and sometimes(draw, 3):
            array = array.astype(draw(DTYPE))
        arrays[name] = stored(draw, array, may_broadcast=case.arrays.keys().isdisjoint(_PLACE_NAN))
    return deltanet.Case(case.op, arrays, case.options)


def _inner_activation(draw):
    return None if sometimes(draw, 4) else UNARY[pick(draw, *UNARY)]


def conv(draw, least_first=0):
    shape, dtype, taps = shapes(draw, [3], least_first), draw(DTYPE), pick(draw, 4, 1, 2, 3, 5, 6, 7, 8)
    history = taps - 1 + pick(draw, 0, 1, 6) if sometimes(draw) else None
    if not least_first and sometimes(draw):
        tokens = shape[0] * shape[1]
        offsets = _offsets(draw, pick(draw, 3, 1, 2, 6, 35), tokens)
        case = deltanet.packed(offsets, tokens, shape[2], dtype, taps, history)
        case = case.having(cu_seqlens=offsets.astype(draw(COUNT_DTYPE)))
    else:
        case = deltanet.conv(shape, dtype, taps, history)
    if history is not None and sometimes(draw):
        case = deltanet.resumed(case, draw(st.integers(0, 9)))
    elif history is None and "cu_seqlens" not in case.arrays and sometimes(draw):
        case = deltanet.with_ids(case, draw(COUNT_DTYPE), draw(st.integers(0, 9)))
    if sometimes(draw, 3):
        case = case.stored(lambda array: permuted(array, (0, 2, 1))).using(order=pick(draw, "K", "C"))
    if sometimes(draw, 3):
        case = case.having(weight=case.arrays["weight"][:, None])
    return _varied(draw, case.using(activation=_inner_activation(draw)), ["bias"])


def norm(draw, least_first=0, only_rms=False):
    shape, dtype = shapes(draw, [2, 3, 4] + [1] * (not least_first), least_first), draw(DTYPE)
    eps = pick(draw, 1e-6, 0.5)
    if not only_rms and sometimes(draw, 3):
        return _varied(draw, deltanet.l2(shape, dtype).using(eps=eps))
    case = pick(draw, deltanet.rms, deltanet.mamba, deltanet.ungated)(shape, dtype).using(eps=eps)
    if "gate" in case.arrays:
        case = case.using(activation=_inner_activation(draw))
    if len(shape) > 1 + bool(least_first) and sometimes(draw, 3):  # callers that ask for rows cut x's first axis
        case = deltanet.per_group(case)
    case = _varied(draw, case, ["weight"])
    return case.using(weight_offset=pick(draw, 0.0, 1.0)) if "weight" in case.arrays else case


def decay(draw, least_first=0):
    shape = shapes(draw, [2, 3, 4] + [1] * (not least_first), least_first)
    heads = pick(draw, *(k for k in range(1, shape[-1] + 1) if shape[-1] % k == 0)) if shape[-1] else 1
    return _varied(draw, deltanet.decay(shape, draw(DTYPE), heads), ["dt_bias"])


def choices(draw):
    """The arguments of `route`."""
    tokens, top = pick(draw, 7, 2, 33, 130, 1100, 1, 0), pick(draw, 2, 1, 3, 8, 32)
    experts, align = pick(draw, 5, 1, 2, 33, 128, 1024), pick(draw, 1, 1, 2, 3, 16)
    dropped, seed = pick(draw, 0.2, 0, 1), draw(st.integers(0, 99))
    ids = routing.random_ids(min(tokens, 5000 // top), top, experts, dropped, seed, draw(COUNT_DTYPE))
    return stored(draw, ids, may_broadcast=True), experts, align


def move(draw, poison=True, kinds=routing.KINDS):
    """A case of `permute` or `combine`."""
    (tokens, width), top = shapes(draw, [2]), pick(draw, 2, 1, 3, 8, 11)
    sizes = -(-tokens // top), top, width, draw(DTYPE), pick(draw, 5, 1, 2), pick(draw, 1, 2, 3)
    case = routing.Case.of(pick(draw, *kinds), *sizes, pick(draw, 0.2, 0, 1), draw(st.integers(0, 99)), poison)
    return routing.Case(case.op, {name: stored(draw, array) for name, array in case.arrays.items()})


def producer(draw, poison=True):
    """A case of an op that is no activation, but has `quantize`."""
    return norm(draw, only_rms=True) if sometimes(draw) else move(draw, poison, ("permute", "permute each choice"))
