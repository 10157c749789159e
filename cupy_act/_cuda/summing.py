"""Rules for the tall bands of kernels that sum down their columns.

A thread keeps its columns' sums in registers while it goes down a band. Then the band leaves `band_bytes` of partial
sums in the workspace, and a second launch adds the bands up.
"""

from .._core.arrays import ceil_div, next_power_of_two
from .._core.plan import Target
from .tiling import BLOCK_THREADS, WARP, Columns, Tiling, narrow, rows_down

SUMMING_TURNS = 16  # a thread's rows in a band: enough that the block's final sum costs little beside them
SUMMING_LANES = 32  # threads across a tile
_LEAST_TURNS = 4  # bands are not made shorter than this to get more blocks
_LEAST_INTERLEAVED = 4  # bands that run at the same time; fewer are not interleaved


def narrow_tiles(columns: Columns, rows: int, target: Target) -> Tiling:
    """Few threads across leave many to go down a band, whose sums the block adds up before it stores them."""
    return narrow(columns, SUMMING_LANES, rows, target)


def _summing_turns(tiles: Tiling) -> int:
    """Fewer in unaligned rows: neighbouring tiles share sectors there, and over a long band they drift apart."""
    return SUMMING_TURNS // 2 if tiles.columns.is_scattered and tiles.tiles > 1 else SUMMING_TURNS


def in_tall_bands(tiles: Tiling, rows: int, band_bytes: int, target: Target) -> Tiling:
    """Bands tall enough that adding up their columns costs little, but enough of them to fill the GPU."""
    tallest = max(next_power_of_two(rows), WARP // tiles.row_lanes)  # but a block has whole warps
    down = min(rows_down(tiles.across, BLOCK_THREADS), tallest)
    height = min(down * _summing_turns(tiles), tallest)
    while height > _LEAST_TURNS * down and ceil_div(rows, height) * tiles.tiles < target.busy_blocks:
        height //= 2
    ahead = down if target.prefetch_bytes else 0
    return within_budget(tiles._replace(down=down, height=height, ahead=ahead), rows, band_bytes, target)


def in_interleaved_bands(tiles: Tiling, rows: int, band_bytes: int, target: Target) -> Tiling:
    """Tall bands of any height, interleaved so that the blocks that run together read neighbouring rows."""
    tall = in_tall_bands(tiles, rows, band_bytes, target)
    together = target.summing_blocks // tall.tiles
    if together < _LEAST_INTERLEAVED or tall.across > WARP:
        return tall  # such rows are long enough to be read well as they are
    all_turns, most_spans = (
        ceil_div(rows, together * tall.down),
        target.partial_sum_bytes // max(together * band_bytes, 1),
    )
    if all_turns < SUMMING_TURNS // 2 or not most_spans:
        return tall
    turns = _summing_turns(tall) * (2 if tall.down >= WARP else 1)  # a deep block takes longer to add up
    height = tall.down * ceil_div(all_turns, min(ceil_div(all_turns, turns), most_spans))
    return tall._replace(height=height, interleaved=together, ahead=tall.ahead * together)


def within_budget(tiles: Tiling, rows: int, band_bytes: int, target: Target) -> Tiling:
    """Doubles the bands' height until their partial sums fit the workspace."""
    height = tiles.height
    while height < rows and ceil_div(rows, height) * band_bytes > target.partial_sum_bytes:
        height *= 2
    return tiles._replace(height=height)
