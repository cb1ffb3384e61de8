"""The tile sizes of each kernel. `width` is the padded width of a network's widest layer.

The sizes come from the compiler's reports, and not from timings: with them a 64-64 network spills
no registers on sm_80 and sm_90.
"""

from typing import NamedTuple

from purejaxrl.kernels.translation import UnsupportedError
from purejaxrl.validation import ceil_divide

MIN_BLOCK_SIZE = 16  # of either side of a matrix multiplication
NARROW_WIDTH = 64
# The update kernel keeps a run on one multiprocessor, which is too slow for a larger run.
MAX_UPDATE_BATCH_SIZE = 512
MAX_UPDATE_PARAMETER_COUNT = 24_576
# The gradient kernel's program count for one MLP. Each program writes a separate, full gradient.
MAX_GRADIENT_PROGRAMS = 132
# Copying this many elements, over all runs, is estimated to take less time than one launch.
MAX_MERGED_INPUT_SIZE = 65_536
MAX_GRID_SIZE = 65_535  # CUDA's limit on axes 1 and 2
MAX_REGISTERS = 255  # CUDA's limit for one thread
OPTIMIZER_WARP_COUNT = 4
OPTIMIZER_ELEMENTS_PER_WARP = 256


class Tiling(NamedTuple):
    """The division of one run's rows among programs."""

    tile_rows: int
    warp_count: int
    program_count: int


def get_block_size(size: int) -> int:
    """Returns the padded size of a tile's axis that holds `size` elements."""
    return max(MIN_BLOCK_SIZE, 1 << (size - 1).bit_length())


def choose_rollout_tiling(env_count: int) -> Tiling:
    """Returns the smallest tiles, since the steps are serial and latency bounds them."""
    if env_count > MIN_BLOCK_SIZE * MAX_GRID_SIZE:
        raise UnsupportedError(f"num_envs={env_count} exceeds {MIN_BLOCK_SIZE * MAX_GRID_SIZE}")
    return _divide_rows(env_count, MIN_BLOCK_SIZE, 4, MAX_GRID_SIZE)


def choose_forward_tiling(row_count: int, width: int) -> Tiling:
    """Returns the tiling of the forward kernel."""
    return _divide_rows(row_count, 128 if width <= NARROW_WIDTH else 64, 8, MAX_GRID_SIZE)


def choose_gradient_tiling(batch_size: int, width: int) -> Tiling:
    """Returns the tiling of the gradient kernel. The update kernel uses the same tiles."""
    return _divide_rows(batch_size, 64, 4 if width <= NARROW_WIDTH else 8, MAX_GRADIENT_PROGRAMS)


def is_small_run(batch_size: int, parameter_count: int) -> bool:
    """Returns whether a run suits the update kernel."""
    return batch_size <= MAX_UPDATE_BATCH_SIZE and parameter_count <= MAX_UPDATE_PARAMETER_COUNT


def _divide_rows(row_count: int, max_tile_rows: int, warp_count: int, max_programs: int) -> Tiling:
    tile_rows = min(max_tile_rows, get_block_size(row_count))
    return Tiling(tile_rows, warp_count, min(max_programs, ceil_divide(row_count, tile_rows)))
