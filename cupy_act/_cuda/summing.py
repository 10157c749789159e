"""Rules for the tall bands of kernels that sum down their columns."""

from .._core.arrays import ceil_div, next_power_of_two
from .._core.plan import Target
from .tiling import BLOCK_THREADS, WARP, Columns, Tiling, narrow, rows_down

SUMMING_TURNS = 16  # rows per thread that make the cost of adding up a band's columns small
SUMMING_LANES = 32


def narrow_tiles(columns: Columns, rows: int, target: Target) -> Tiling:
    """Few threads across leave many to go down a band, whose sums the block adds up before it stores them."""
    return narrow(columns, SUMMING_LANES, rows, target)


def _summing_turns(tiles: Tiling) -> int:
    """Fewer where neighbouring tiles share unaligned sectors, which they only do while they keep in step."""
    return SUMMING_TURNS // 2 if tiles.columns.is_scattered and tiles.tiles > 1 else SUMMING_TURNS


def in_tall_bands(tiles: Tiling, rows: int, band_bytes: int, target: Target) -> Tiling:
    """Bands tall enough that adding up their columns costs little, but enough of them to fill the GPU."""
    tallest = max(next_power_of_two(rows), WARP // tiles.row_lanes)  # but a block has whole warps
    down = min(rows_down(tiles.across, BLOCK_THREADS), tallest)
    height = min(down * _summing_turns(tiles), tallest)
    while height > 4 * down and ceil_div(rows, height) * tiles.tiles < target.busy_blocks:
        height //= 2
    ahead = down if target.prefetch_bytes else 0
    return within_budget(tiles._replace(down=down, height=height, ahead=ahead), rows, band_bytes, target)


def in_interleaved_bands(tiles: Tiling, rows: int, band_bytes: int, target: Target) -> Tiling:
    """Tall bands of any height, laid out so that the blocks that run together read one stretch of memory."""
    tall = in_tall_bands(tiles, rows, band_bytes, target)
    together = target.summing_blocks // tall.tiles
    if together < 4 or tall.across > WARP:
        return tall  # their rows are long stretches already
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
    height = tiles.height
    while height < rows and ceil_div(rows, height) * band_bytes > target.partial_sum_bytes:
        height *= 2
    return tiles._replace(height=height)
