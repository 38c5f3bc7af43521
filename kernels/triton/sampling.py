"""Cut-offs and the Gumbel maximum, as kernels in the order they run.

A token's gap is how far its scaled score lies below its row's best. Min-p, top-k and top-p each keep the
tokens up to some gap, so together they come to one cut-off a row. Only integers are summed.
"""

import triton
import triton.language as tl

from seriatim.kernels import interface

_WINDOW = tl.constexpr(interface.SAMPLING_WINDOW)
_MASS_SCALE = tl.constexpr(2.0**interface.TOP_P_BITS)
_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_NO_ID = tl.constexpr(2**31 - 1)


@triton.jit
def _own_scores(scores: tl.tensor, stride: int, limit: int, TILE: tl.constexpr) -> tl.tensor:
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    own = tl.load(scores + tl.program_id(0).to(tl.int64) * stride + ids, ids < limit, float("-inf"))
    return ids, tl.where(own == own, own, float("-inf"))


@triton.jit
def row_of_tiles(table: tl.tensor, num_tiles: int, missing: float, TILES: tl.constexpr) -> tl.tensor:
    """This program's row of a [rows, num_tiles] table."""
    tiles = tl.arange(0, TILES)
    return tl.load(table + tl.program_id(0) * num_tiles + tiles, tiles < num_tiles, missing)


@triton.jit
def _gaps(scores: tl.tensor, peak: float, temperature: float) -> tl.tensor:
    """At temperature 0, every gap but the peak's own is infinite."""
    return tl.where(scores == peak, 0.0, tl.div_rn(peak - scores, temperature))


@triton.jit
def _window(min_p: float) -> tl.tensor:
    return tl.minimum(tl.abs(tl.log(min_p)), _WINDOW)


@triton.jit
def _best(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, ids, _NO_ID), 0)


@triton.jit
def tile_peaks(
    scores: tl.tensor,
    seq_indices: tl.tensor,
    vocab_limit: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    stride: int,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    _, own = _own_scores(scores, stride, tl.load(vocab_limit + tl.load(seq_indices + row)), TILE)
    tl.store(peaks + row * tl.num_programs(1) + tl.program_id(1), tl.max(own, 0))
    tl.store(counts + row, 0, tl.program_id(1) == 0)


@triton.jit
def list_gaps(
    scores: tl.tensor,
    seq_indices: tl.tensor,
    vocab_limit: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    vocab_size: int,
    stride: int,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Pack the gaps inside the window, for rows with a top-k or a top-p. Tiles land in any order."""
    row = tl.program_id(0).to(tl.int64)
    seq_index = tl.load(seq_indices + row)
    heat = tl.load(temperature + seq_index)
    if (heat == 0) | ((tl.load(top_k + seq_index) == 0) & (tl.load(top_p + seq_index) >= 1)):
        return
    ids, own = _own_scores(scores, stride, tl.load(vocab_limit + seq_index), TILE)
    gaps = _gaps(own, tl.max(row_of_tiles(peaks, tl.num_programs(1), float("-inf"), TILES), 0), heat)
    inside = ((gaps <= _window(tl.load(min_p + seq_index))) & (ids < vocab_size)).to(tl.int32)
    first = tl.atomic_add(counts + row, tl.sum(inside, 0), sem="relaxed")
    tl.store(listed + row * vocab_size + first + tl.cumsum(inside, 0) - 1, gaps, inside == 1)


@triton.jit
def _weigh(listed: tl.tensor, count: int, bound: int, BY_MASS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The number, or the fixed-point mass, of the gaps whose bits are at most `bound`."""
    totals = tl.zeros((TILE,), tl.int64 if BY_MASS else tl.int32)
    for start in range(0, count, TILE):
        places = start + tl.arange(0, TILE)
        gaps = tl.load(listed + places, places < count, float("inf"))
        inside = gaps.to(tl.int32, bitcast=True) <= bound
        if BY_MASS:
            totals += tl.where(inside, tl.exp(-gaps) * _MASS_SCALE, 0.0).to(tl.int64)
        else:
            totals += inside.to(tl.int32)
    return tl.sum(totals, 0)


@triton.jit
def _keep(
    listed: tl.tensor, out: tl.tensor, count: int, low: int, high: int, TILE: tl.constexpr
) -> tl.tensor:
    """Pack the gaps whose bits are from `low` to `high`, even in place. Gives (count, least, most)."""
    kept = tl.zeros_like(count)
    least = high
    most = low
    for start in range(0, count, TILE):
        places = start + tl.arange(0, TILE)
        gaps = tl.load(listed + places, places < count, float("inf"))
        bits = gaps.to(tl.int32, bitcast=True)
        inside = (bits >= low) & (bits <= high)
        tl.debug_barrier()
        tl.store(out + kept + tl.cumsum(inside.to(tl.int32), 0) - 1, gaps, inside)
        kept += tl.sum(inside.to(tl.int32), 0)
        least = tl.minimum(least, tl.min(tl.where(inside, bits, high), 0))
        most = tl.maximum(most, tl.max(tl.where(inside, bits, low), 0))
    tl.debug_barrier()
    return kept, least, most


@triton.jit
def _least_bound(
    listed: tl.tensor,
    spare: tl.tensor,
    count: int,
    target: int,
    high: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Bisect for the smallest gap that weighs `target`. Gaps are not negative, so their bits order them.

    Each round moves the gaps still in question to `spare`, so only the first few read a long list.
    """
    low = tl.zeros_like(high)
    while low < high:
        mean = (low.to(tl.float32, bitcast=True) + high.to(tl.float32, bitcast=True)) * 0.5
        middle = tl.maximum(low, tl.minimum(mean.to(tl.int32, bitcast=True), high - 1))
        weight = _weigh(listed, count, middle, BY_MASS, TILE)
        enough = weight >= target
        target -= tl.where(enough, 0, weight)
        low = tl.where(enough, low, middle + 1)
        high = tl.where(enough, middle, high)
        count, low, high = _keep(listed, spare, count, low, high, TILE)
        listed = spare
    return high


@triton.jit
def find_cutoff(
    seq_indices: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    spare: tl.tensor,
    cutoffs: tl.tensor,
    vocab_size: int,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    seq_index = tl.load(seq_indices + row)
    count = tl.load(counts + row)
    k = tl.load(top_k + seq_index)
    p = tl.load(top_p + seq_index)
    listed += row * vocab_size
    spare += row * vocab_size
    bound = _window(tl.load(min_p + seq_index)).to(tl.int32, bitcast=True)
    if (k > 0) & (k < count):
        bound = _least_bound(listed, spare, count, k, bound, False, TILE)
        if p < 1:
            count, _, _ = _keep(listed, listed, count, tl.zeros_like(bound), bound, TILE)
    if (p < 1) & (count > 0):
        share = p.to(tl.float64) * _weigh(listed, count, bound, True, TILE).to(tl.float64)
        bound = _least_bound(listed, spare, count, tl.ceil(share).to(tl.int64), bound, True, TILE)
    tl.store(cutoffs + row, bound.to(tl.float32, bitcast=True))


@triton.jit
def _gumbel_noise(seed: int, position: int, choice: int, TILE: tl.constexpr) -> tl.tensor:
    counters = tl.program_id(1) * (TILE // 4) + tl.arange(0, TILE // 4)
    zeros = tl.zeros_like(counters)
    a, b, c, d = tl.philox(seed, counters, zeros + position, zeros + choice, zeros, 10)
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    return -tl.log(-tl.log(((words >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def tile_winners(
    scores: tl.tensor,
    seq_indices: tl.tensor,
    positions: tl.tensor,
    vocab_limit: tl.tensor,
    temperature: tl.tensor,
    seed: tl.tensor,
    choice: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    stride: int,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    num_tiles = tl.num_programs(1)
    place = row * num_tiles + tl.program_id(1)
    seq_index = tl.load(seq_indices + row)
    heat = tl.load(temperature + seq_index)
    cutoff = tl.load(cutoffs + row)
    peak = tl.max(row_of_tiles(peaks, num_tiles, float("-inf"), TILES), 0)
    if (tl.abs(peak) < float("inf")) & (_gaps(tl.load(peaks + place), peak, heat) <= cutoff):
        ids, own = _own_scores(scores, stride, tl.load(vocab_limit + seq_index), TILE)
        gaps = _gaps(own, peak, heat)
        noise = tl.zeros_like(gaps)
        if heat > 0:
            noise = _gumbel_noise(
                tl.load(seed + seq_index), tl.load(positions + row), tl.load(choice + seq_index), TILE
            )
        best, best_id = _best(tl.where(gaps <= cutoff, noise - gaps, float("-inf")), ids)
        tl.store(best_scores + place, best)
        tl.store(best_ids + place, best_id)
    else:
        tl.store(best_scores + place, float("-inf"))
        tl.store(best_ids + place, _NO_TOKEN)


@triton.jit
def row_winner(
    best_scores: tl.tensor, best_ids: tl.tensor, out: tl.tensor, num_tiles: int, TILES: tl.constexpr
) -> None:
    scores = row_of_tiles(best_scores, num_tiles, float("-inf"), TILES)
    _, token = _best(scores, row_of_tiles(best_ids, num_tiles, _NO_TOKEN, TILES))
    tl.store(out + tl.program_id(0), token)


@triton.jit
def rewrite_scores(
    scores: tl.tensor,
    seq_indices: tl.tensor,
    vocab_limit: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    peaks: tl.tensor,
    cutoffs: tl.tensor,
    vocab_size: int,
    stride: int,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    seq_index = tl.load(seq_indices + row)
    heat = tl.load(temperature + seq_index)
    cuts = (
        (tl.load(min_p + seq_index) > 0) | (tl.load(top_k + seq_index) > 0) | (tl.load(top_p + seq_index) < 1)
    )
    cutoff = tl.where(cuts & (heat > 0), tl.load(cutoffs + row), float("inf"))
    peak = tl.max(row_of_tiles(peaks, tl.num_programs(1), float("-inf"), TILES), 0)
    if tl.abs(peak) < float("inf"):
        ids, own = _own_scores(scores, stride, tl.load(vocab_limit + seq_index), TILE)
        gaps = _gaps(own, peak, tl.where(heat > 0, heat, 1.0))
        tl.debug_barrier()  # Several threads may have loaded an element that one of them stores.
        tl.store(
            scores + row * stride + ids, tl.where(gaps <= cutoff, 0.0 - gaps, float("-inf")), ids < vocab_size
        )
