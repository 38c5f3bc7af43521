"""Log-softmax over the vocabulary, for one token and the best few: each tile alone, then each row."""

import triton
import triton.language as tl

from seriatim.kernels.triton.sampling import row_of_tiles
from seriatim.kernels.triton.sums import sum_by_pairs

_NO_KEY = tl.constexpr(-(2**63))
_LAST_ID = tl.constexpr(2**31 - 1)


@triton.jit
def _keys(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Distinct integers that order tokens by logit, and put the lower id first in a tie."""
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))  # The two zeros tie.
    return (tl.where(bits < 0, bits ^ _LAST_ID, bits).to(tl.int64) << 32) | (ids ^ _LAST_ID).to(tl.int64)


@triton.jit
def _tile(logits: tl.tensor, tile: int, vocab_size: int, TILE: tl.constexpr) -> tl.tensor:
    ids = tile * TILE + tl.arange(0, TILE)
    own = tl.load(logits + ids, ids < vocab_size, float("-inf"))
    return own, _keys(own, ids)


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    return tl.reshape(sum_by_pairs(x[None, :]), ())


@triton.jit
def tile_sums(
    logits: tl.tensor,
    tokens: tl.tensor,
    num_top: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    ahead: tl.tensor,
    best_keys: tl.tensor,
    vocab_size: int,
    stride: int,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    if (token < 0) | (tl.load(num_top + row) < 0):
        return
    logits += row.to(tl.int64) * stride
    own, keys = _tile(logits, tl.program_id(1), vocab_size, TILE)
    peak = tl.max(own, 0)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + place, peak)
    tl.store(sums + place, _total(tl.where(own == float("-inf"), 0.0, tl.exp(own - peak))))
    tl.store(ahead + place, tl.sum((keys > _keys(tl.load(logits + token), token)).to(tl.int32), 0))
    tl.store(best_keys + place, tl.max(keys, 0))


@triton.jit
def row_logprobs(
    logits: tl.tensor,
    tokens: tl.tensor,
    num_top: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    ahead: tl.tensor,
    best_keys: tl.tensor,
    chosen: tl.tensor,
    rank: tl.tensor,
    top_ids: tl.tensor,
    top_values: tl.tensor,
    vocab_size: int,
    num_tiles: int,
    stride: int,
    top_stride: int,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    count = tl.load(num_top + row)
    if (token < 0) | (count < 0):
        return
    logits += row * stride
    tile_peaks = row_of_tiles(peaks, num_tiles, float("-inf"), TILES)
    peak = tl.max(tile_peaks, 0)
    log_total = tl.log(_total(row_of_tiles(sums, num_tiles, 0.0, TILES) * tl.exp(tile_peaks - peak)))
    tl.store(chosen + row, tl.load(logits + token) - peak - log_total)
    tl.store(rank + row, 1 + tl.sum(row_of_tiles(ahead, num_tiles, 0, TILES), 0))

    # Take the best of the tiles' leaders, and put its tile's next best in its place.
    leaders = row_of_tiles(best_keys, num_tiles, _NO_KEY, TILES)
    for place in range(count):
        best = tl.max(leaders, 0)
        best_id = tl.minimum((best & _LAST_ID).to(tl.int32) ^ _LAST_ID, vocab_size - 1)  # NaN sorts anywhere.
        tl.store(top_ids + row * top_stride + place, best_id)
        tl.store(top_values + row * top_stride + place, tl.load(logits + best_id) - peak - log_total)
        _, keys = _tile(logits, best_id // TILE, vocab_size, TILE)
        leaders = tl.where(leaders == best, tl.max(tl.where(keys < best, keys, _NO_KEY), 0), leaders)
