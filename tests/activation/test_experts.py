"""group_sizes, row_counts and a bias per expert.

Cases share their dtypes and widths where they can, because each new combination compiles a kernel.
"""

import numpy as np
import pytest

import cupy_act as ca
from tests.support.cases import BF16, F32, SILU, SWIGLU, UNARY, describe, inputs, normal, stepped
from tests.support.checks import assert_results, backward, blank_results, check, check_backward, download, forward
from tests.support.compare import assert_matches, assert_same_bits
from tests.support.reference import live_rows_and_experts

ROWS = 150
ROUTINGS = {
    "even": [30] * 5,
    "uneven": [0, 1, 67, 0, 0, 33, 2, 0],
    "first_takes_all": [ROWS, 0, 0],
    "last_takes_all": [0, 0, 0, ROWS],
    "on_band_edges": [64, 32, 32, 16],
    "no_live_rows": [0, 0],
    "one_expert": [99],
}
ON_A_GPU = ["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-cuda"))]
BOTH_KINDS = pytest.mark.parametrize(
    ("shape", "counts"),
    [((ROWS, 16), {"group_sizes": ROUTINGS["uneven"]}), ((4, 37, 16), {"row_counts": [37, 0, 5, 36]})],
    ids=["group_sizes", "row_counts"],
)


def padding_of(arrays):
    given = {name: arrays.get(name) for name in ("row_mask", "group_sizes", "row_counts")}
    return ~live_rows_and_experts(arrays["x"].shape, **given)[0].reshape(arrays["x"].shape[:-1])


def routed(shape, counts, *, subject=SWIGLU, per_expert=("bias",), count_type=np.int32, **optional):
    """Inputs with these counts, and NaN in their padding."""
    arrays = inputs(subject, shape, BF16, scale=F32, **optional)
    arrays |= {name: np.array(values, count_type) for name, values in counts.items()}
    for seed, name in enumerate(per_expert, start=9):
        experts = len(counts["group_sizes"]) if "group_sizes" in counts else shape[0]
        arrays[name] = normal((experts, arrays["x"].shape[-1]), F32, seed)
    for name in arrays.keys() & {"x", "up", "dy", "row_scale"}:
        arrays[name][padding_of(arrays)] = np.nan
    return arrays


def run(backend, arrays):
    y = backend.get(forward(backend, ca.swiglu, arrays))
    return download(backend, backward(backend, ca.swiglu, arrays)) | {"y": y}


@pytest.mark.kernel_path
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("bias", [{}, {"per_expert": (), "bias": F32}], ids=["per_expert", "shared"])
def test_group_sizes(backend, routing, bias):
    arrays = routed((ROWS, 16), {"group_sizes": ROUTINGS[routing]}, **bias)
    backend.put_all(arrays)
    backend.poison_pool()
    assert all(np.isfinite(result).all() for result in check(backend, SWIGLU, arrays).values())


@pytest.mark.kernel_path
@pytest.mark.parametrize("counts", [[37, 0, 5, 36], [0] * 4, [37] * 4], ids=str)
@pytest.mark.parametrize("bias", [{}, {"per_expert": (), "bias": F32}], ids=["per_expert", "shared"])
def test_row_counts(backend, counts, bias):
    check(backend, SWIGLU, routed((4, 37, 16), {"row_counts": counts}, **bias))


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("shape", "counts"), [((9, 16), 4), ((9, 16), [4]), ((2, 3, 5, 16), [[5, 0, 2], [1, 4, 3]])], ids=str
)
def test_row_counts_at_other_ranks(backend, shape, counts):
    arrays = routed(shape, {"row_counts": counts}, per_expert=())
    check(backend, SWIGLU, arrays | {"row_counts": arrays["row_counts"].T.copy().T})


@pytest.mark.kernel_path
@pytest.mark.parametrize("counts", [{}, {"group_sizes": [9, 0, 40, 1]}], ids=["first_axis", "group_sizes"])
def test_where_the_expert_of_a_rank_3_x_comes_from(backend, counts):
    check(backend, SWIGLU, routed((4, 37, 16), counts))


@pytest.mark.kernel_path
@BOTH_KINDS
def test_strided_int64_counts_with_a_mask(backend, shape, counts):
    arrays = routed(shape, counts, count_type=np.int64, mask=bool)
    check(backend, SWIGLU, arrays | {name: stepped(arrays[name], [3]) for name in counts})


@pytest.mark.kernel_path
@BOTH_KINDS
@pytest.mark.parametrize(("own", "shared"), [("bias", "up_bias"), ("up_bias", "bias")])
def test_one_bias_per_expert_and_the_other_shared(backend, shape, counts, own, shared):
    check(backend, SWIGLU, routed(shape, counts, separate=True, per_expert=(own,), **{shared: F32}))


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("subject", "columns", "options"),
    [(SILU, 33, {}), (SWIGLU, 2880, {"interleave": 1, "limit": 2, "offset": 1})],
    ids=["odd", "wide"],
)
def test_other_widths(backend, subject, columns, options):
    arrays = routed((23, columns), {"group_sizes": [3, 0, 17, 1]}, subject=subject)
    check(backend, subject, arrays, return_output=True, **options)


@pytest.mark.kernel_path
@pytest.mark.parametrize("experts", [255, 256, 257, 1024])
def test_many_experts(backend, experts):
    sizes = np.random.default_rng(experts).multinomial(ROWS - 9, np.full(experts, 1 / experts))
    sizes[-1] += 2
    check(backend, SWIGLU, routed((ROWS, 16), {"group_sizes": sizes}))


@pytest.mark.kernel_path
def test_many_slabs(backend):
    arrays = routed((1024, 2, 16), {"row_counts": np.arange(1024) % 3}, per_expert=(), bias=F32)
    check(backend, SWIGLU, arrays)


@pytest.mark.kernel_path
@pytest.mark.parametrize(
    ("shape", "counts"), [((0, 16), {"group_sizes": [0, 0]}), ((2, 0, 16), {"row_counts": [0, 0]})], ids=str
)
def test_no_rows(backend, shape, counts):
    backend.poison_pool()
    assert not check(backend, SWIGLU, routed(shape, counts))["bias"].any()


@pytest.mark.kernel_path
@BOTH_KINDS
def test_keep_leaves_the_padding_of_out(backend, shape, counts):
    arrays = routed(shape, counts)
    padding, expected = padding_of(arrays), SWIGLU.expected(arrays)
    before = {name: normal(array.shape, array.dtype, 8) for name, array in blank_results(arrays).items()}
    out = backend.put_all(before)
    y = forward(backend, ca.swiglu, arrays, out=out.pop("y"), padding="keep")
    got = download(backend, backward(backend, ca.swiglu, arrays, out=ca.Grads(**out), padding="keep"))
    assert_matches(got.pop("bias"), expected["bias"])
    for name, result in (got | {"y": backend.get(y)}).items():
        assert_matches(result[~padding], expected[name].rearranged(lambda array: array[~padding]), name)
        assert_same_bits(result[padding], before[name][padding], name)


@pytest.mark.kernel_path
@pytest.mark.parametrize("columns", [16, 2880])
def test_dx_in_place_of_x(backend, columns):
    arrays = routed((23, columns), {"group_sizes": [3, 0, 17, 1]})
    grads = backward(backend, ca.swiglu, arrays, out=ca.Grads(x=backend.put(arrays["x"])))
    assert_results(download(backend, grads), SWIGLU.expected(arrays), arrays)


@pytest.mark.kernel_path
def test_identity_finishes_a_grouped_product(backend):
    # The calls that GroupedMLP makes: bias and scale in place, then their gradients from one row of zeros.
    identity = UNARY["identity"]
    arrays = routed((23, 24), {"group_sizes": [3, 0, 17, 1]}, subject=identity)
    zero_x = arrays | {"x": np.broadcast_to(np.zeros(24, BF16), (23, 24))}
    check_backward(backend, identity, zero_x, wrt=("bias", "row_scale"))
    y = forward(backend, ca.identity, arrays, out=backend.put(arrays["x"]))
    assert_matches(backend.get(y), identity.expected(arrays)["y"])


@pytest.mark.parametrize("bias", [{}, {"per_expert": ()}], ids=["per_expert", "no_bias"])
def test_the_row_count_changes_between_calls(backend, bias):
    # A plan is reused for row counts of one bit length. At 70 the rows are as many as the experts, by chance.
    for rows in (70, 127, 64, 101, 70, 128):
        sizes = np.random.default_rng(rows).multinomial(rows - rows % 3, np.full(70, 1 / 70))
        check(backend, SWIGLU, routed((rows, 16), {"group_sizes": sizes}, **bias))
    for slabs, rows in ((4, 37), (7, 37), (5, 33), (4, 63)):
        check(backend, SWIGLU, routed((slabs, rows, 16), {"row_counts": rows - 5 * np.arange(slabs)}, **bias))


@BOTH_KINDS
def test_64_bit_indices(shape, counts):
    from cupy_act._core.plan import Target
    from tests.emulator import emulating
    from tests.support.backends import Emulated

    with emulating(Target(narrow_index_limit=1)):
        check(Emulated(), SWIGLU, routed(shape, counts))


@BOTH_KINDS
def test_frameworks(framework, shape, counts):
    arrays = routed(shape, counts, mask=bool)
    got = check(framework, SWIGLU, arrays)
    for name, result in run(framework, arrays | counts).items():
        assert_same_bits(result, got[name], name)


@BOTH_KINDS
def test_counts_as_a_list(backend, shape, counts):
    check(backend, SWIGLU, routed(shape, counts) | counts)


BAD_HOST_COUNTS = pytest.mark.parametrize(
    ("counts", "error", "message"),
    [
        ({"group_sizes": [3, -1]}, ValueError, "group_sizes must not be negative, got -1"),
        ({"group_sizes": [6, 5]}, ValueError, "group_sizes must add up to at most 10, x's rows, got 11"),
        ({"group_sizes": [1.0, 2.0]}, TypeError, "group_sizes must"),
        ({"group_sizes": [[1, 2]]}, ValueError, "group_sizes must have shape"),
        ({"row_counts": [-2, 0]}, ValueError, "row_counts must not be negative, got -2"),
        ({"row_counts": [6, 0]}, ValueError, "row_counts must be at most 5, x's rows, got 6"),
        ({"row_counts": [1, 1, 1]}, ValueError, r"row_counts must have shape \(2,\), got \(3,\)"),
        ({"row_counts": [1, 1], "group_sizes": [1, 1]}, ValueError, "pass group_sizes or row_counts, not both"),
    ],
    ids=lambda value: describe(value) if isinstance(value, dict) else "",
)


def assert_refused(backend, counts, error, message, **keywords):
    arrays = inputs(SWIGLU, (2, 5, 16)) | counts
    with pytest.raises(error, match=f"swiglu: {message}"):
        forward(backend, ca.swiglu, arrays, **keywords)
    with pytest.raises(error, match=f"swiglu: {message}"):
        backward(backend, ca.swiglu, arrays)


# The emulator takes a list for device memory, whose values no one checks.
@pytest.mark.parametrize("backend", ["numpy", *ON_A_GPU[1:]], indirect=True)
@BAD_HOST_COUNTS
def test_bad_counts_on_the_host_raise_before_any_write(backend, counts, error, message):
    assert_refused(backend, counts, error, message, out=backend.put(normal((2, 5, 16))))
    backend.assert_unwritten()


@BAD_HOST_COUNTS
def test_bad_counts_on_the_host_raise_in_frameworks(framework, counts, error, message):
    assert_refused(framework, counts, error, message)


def test_host_counts_whose_sum_wraps_around_raise():
    with pytest.raises(ValueError, match="group_sizes must add up to at most 4"):
        ca.silu(np.ones((4, 8)), group_sizes=[2**62] * 4)


@pytest.mark.kernel_path
@pytest.mark.parametrize("backend", ON_A_GPU, indirect=True)
@pytest.mark.parametrize(
    ("name", "count_type", "wrong", "acts_as"),
    [
        ("group_sizes", np.int32, [-5, 20, -(2**31), 7], [0, 20, 0, 7]),
        ("group_sizes", np.int32, [100, 100, 100, 1], [100, 48, 0, 0]),
        ("group_sizes", np.int32, [1, 2**31 - 1, 2**31 - 1, 3], [1, 147, 0, 0]),
        ("group_sizes", np.int64, [2, 2**32 + 1, 1, 0], [2, 146, 0, 0]),
        ("group_sizes", np.int64, [-(2**63), 2**63 - 1, 2**63 - 1, 4], [0, 148, 0, 0]),
        ("group_sizes", np.int64, [2**62] * 300, [148] + [0] * 299),
        ("row_counts", np.int32, [-1, 38, 2**31 - 1, -(2**31)], [0, 37, 37, 0]),
        ("row_counts", np.int64, [2**32 + 1, 3 - 2**32, 2**63 - 1, -(2**63)], [37, 0, 37, 0]),
    ],
)
def test_wrong_counts_on_the_gpu_are_clamped(backend, name, count_type, wrong, acts_as):
    arrays = routed((4, 37, 16), {name: acts_as}, count_type=count_type, mask=bool if count_type is np.int64 else None)
    assert_results(run(backend, arrays | {name: np.array(wrong, count_type)}), SWIGLU.expected(arrays), arrays)
    backend.assert_unwritten()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cupy"], indirect=True)
@BOTH_KINDS
def test_one_graph_serves_any_routing(backend, shape, counts):
    ((name, values),) = counts.items()
    first = routed(shape, {name: [0] * len(values)})
    given, out = backend.put_all(first), backend.put_all(blank_results(first))
    dy, y = given.pop("dy"), out.pop("y")

    def step():
        ca.swiglu(**given, out=y)
        ca.swiglu.backward(dy, **given, out=ca.Grads(**out))

    with backend.cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        stream.synchronize()
        stream.begin_capture()
        try:
            step()
            with pytest.raises(ValueError, match=f"{name} must be on the GPU while a graph is captured"):
                ca.swiglu(**given | counts, out=y)
        finally:
            graph = stream.end_capture()
        for later in (values, values[::-1], [0] * (len(values) - 1) + [shape[-2]]):
            arrays = routed(shape, {name: later})
            for key, target in (given | {"dy": dy}).items():
                target.data.copy_from_host_async(arrays[key].ctypes.data, target.nbytes, stream)
            graph.launch(stream)
            stream.synchronize()
            assert_results(download(backend, ca.Grads(y=y, **out)), SWIGLU.expected(arrays), arrays)
