"""The CUDA plans of routing."""

from typing import NamedTuple

from ..._core.arrays import VECTOR_BYTES, Views, ceil_div, round_up
from ..._core.dtypes import ITEMSIZE, math_dtype
from ..._core.plan import USUAL_SHARED_BYTES, Launch, Plan, Target
from ..._cuda import fields, tiling
from ..._cuda.fields import C_TYPES, Field
from ..._cuda.tiling import WARP, Columns, Tiling
from ..._cuda.workspace import Workspace

_SHARED_COUNTS = USUAL_SHARED_BYTES // 4  # the int32 counts that fit a block's shared memory
_TURNS_OF_ONE_BLOCK = 4  # up to this many choices for each thread, one block is quicker than two launches
MOST_SORTING_BLOCKS = 128  # more would be slow, as each reads the counts of all the others
_CHOICES_IN_FLIGHT = 8  # rows that a thread loads or stores together, if it has one chunk of each
_PLAIN_SUM_IN_FLIGHT = 2  # in a large sum without weights: that saves registers, and more threads make up for it


class Moves(NamedTuple):
    """The names of each traversal's source and result. A forward call makes one traversal, its backward the other."""

    spread: tuple[str, str]  # from tokens to rows
    gather: tuple[str, str]  # from rows to tokens


def route(views: Views, align: int, target: Target) -> Plan:
    (tokens, top), (experts,), (rows,) = (views[name].shape for name in ("x", "group_sizes", "choices"))
    count, workspace = tokens * top, Workspace()
    warps = min(_SHARED_COUNTS // experts - 2, WARP)
    most_blocks = min(MOST_SORTING_BLOCKS, target.busy_blocks)
    blocks = 1 if count <= _TURNS_OF_ONE_BLOCK * warps * WARP else min(ceil_div(count, warps * WARP), most_blocks)
    members = {
        "count": fields.integer(count),
        "per_warp": fields.integer(round_up(ceil_div(count, blocks * warps), WARP)),
        "experts": fields.integer(experts),
        "shape": fields.outer((tokens, top)),
        "ids": fields.values(views["x"]),
        "counts": fields.values(workspace.take((blocks, experts), "int32") if blocks > 1 else None),
    }
    results = {name: fields.values(views.get(name)) for name in ("group_sizes", "rows", "choices", "ends")}
    results |= {"blocks": fields.integer(blocks), "row_count": fields.integer(rows), "align": fields.divisor(align)}

    def launch(name: str, members: dict[str, Field], shared_counts: int) -> Launch:
        bounds = tiling.MAX_THREADS, 1
        kernel, parts = fields.specialise(name, types={}, constants={}, fields=members, launch_bounds=bounds)
        return Launch(kernel, parts, lambda _: blocks, (WARP, warps), 4 * shared_counts)

    counting = [launch("route_counts", members, experts)] if blocks > 1 else []
    return Plan((*counting, launch("route", members | results, (warps + 2) * experts)), tokens, workspace.size)


def move(views: Views, moves: Moves, target: Target) -> Plan:
    launches = []
    if moves.spread[1] in views or "dprobs" in views:
        launches.append(traversal("spread_rows", views, moves.spread[0], moves.spread[1], target))
    if moves.gather[1] in views:
        launches.append(traversal("gather_rows", views, moves.gather[1], moves.gather[0], target))
    return Plan(tuple(launches), views["rows"].shape[0])


def traversal(
    name: str, views: Views, by_token: str, by_row: str, target: Target, quantized: tuple[Tiling, Field] | None = None
) -> Launch:
    """A thread takes some columns of one token, and goes through that token's choices.

    A store that quantises the rows takes the place of `by_row`, and brings its own tiles.
    """
    (tokens, top), (rows,), width = views["rows"].shape, views["choices"].shape, views["x"].shape[-1]
    spreads = name == "spread_rows"
    takes_products = spreads and "dprobs" in views
    roles = {"by_token": by_token, "by_row": by_row, "saved": "x" if takes_products else "", "bias": "bias"}
    arrays = {role: views[own].with_columns() for role, own in roles.items() if own in views}
    per_choice = len(arrays["by_token"].shape) == 3
    # In an array [T, K, D], each row counts as a token with one choice.
    token_rows, choices = (tokens * top, 1) if per_choice else (tokens, top)

    one_vector = VECTOR_BYTES // views["x"].itemsize
    columns = Columns.spread(width, tiling.common_chunk(arrays.values(), one_vector), one_vector)
    if quantized:
        tiles, columns = quantized[0], quantized[0].columns
    elif takes_products:  # one block goes along the whole row
        tiles = tiling.reducing_rows(columns, tiling.BLOCK_THREADS)
        tiles = tiles._replace(columns=columns._replace(threads=tiles.across))
    else:
        tiles = tiling.independent(columns)
    # Each token also looks at as many rows as it has choices, to zero those that nothing fills.
    grid_rows = max(token_rows, ceil_div(rows, max(choices, 1))) if spreads else token_rows
    in_flight = max(min(choices, _CHOICES_IN_FLIGHT // columns.chunks // (1 + (takes_products or "bias" in views))), 1)
    if not spreads and views.keys().isdisjoint(("probs", "bias")) and tokens >= target.busy_blocks:
        in_flight = min(in_flight, _PLAIN_SUM_IN_FLIGHT)
    math_type = math_dtype(views["x"].dtype)
    last_dealt = (grid_rows + tiling.MAX_THREADS) * choices  # threads past the last token compute a row number too
    index_type = tiling.index_type(target, 2 * rows, 2 * token_rows, 2 * width, last_dealt)
    launch = tiling.launch_tiles(
        name,
        tiles,
        tiling.plain_bands(tiles),
        (tokens, top),
        types={"Math": C_TYPES[math_type], "Index": index_type},
        members={
            "tokens": fields.integer(token_rows),
            "top_k": fields.integer(choices),
            "row_count": fields.integer(rows),
            "row_of": fields.values(views["rows"]),
            **{role: fields.matrix(arrays.get(role), columns.chunk) for role in roles},
            **{own: fields.values(views.get(own)) for own in ("probs", "expert_ids", "row_scale")},
            "experts": fields.integer(views["bias"].shape[0]) if "bias" in views else fields.ABSENT,
            "choice_of": fields.values(views["choices"] if spreads and (by_row in views or quantized) else None),
            "store": quantized[1] if quantized else fields.ABSENT,
            "dprobs": fields.values(views["dprobs"] if takes_products else None),
        },
        constants={"per_choice": per_choice, "in_flight": in_flight, "loops": takes_products},
        shared_bytes=WARP * ITEMSIZE[math_type] if takes_products or quantized else 0,
    )
    blocks = launch.blocks(grid_rows)
    return launch._replace(blocks=lambda _: blocks)
