"""The register tiles of `quantized`: one that decodes as it goes, and one that reads decoded values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from seriatim.kernels.cpu import masked, simd
from seriatim.kernels.cpu.decoders import DECODERS, Decoder, Panels
from seriatim.kernels.cpu.simd import FLOATS, I64, LANES, Value, primitive
from seriatim.kernels.cpu.tile import HEIGHTS, IS_WIDE, ROW_STRIDE, TILE_COLUMNS, emit_step

SHORTEST_SPAN = 8
STAGE_DEPTH = 256
# The stage holds both panels' values, and then each segment's factors and zero points.
_STAGED_SCALES = STAGE_DEPTH * TILE_COLUMNS
STAGE_FLOATS = _STAGED_SCALES + STAGE_DEPTH // SHORTEST_SPAN * 2 * TILE_COLUMNS
_STREAMS = 2  # A core reads memory faster from several pages at once than from one.
_SCALES_AHEAD_BYTES = 1024
_SIZE = types.int64


class _Stretch(NamedTuple):
    """Some pairs of segments of one tile of weights."""

    codes: Value
    scales: Value
    ahead: Value  # The codes of a tile to prefetch.
    num_steps: Value  # In the whole tile.
    span: Value
    group_size: Value
    last_group: Value
    first_pair: Value
    num_pairs: Value

    def segment(self, builder: Any, pair: Value, half: int) -> Value:
        return builder.add(builder.mul(pair, I64(2)), I64(half))

    def scales_of(self, builder: Any, decoder: Decoder, segment: Value) -> Value:
        first = builder.mul(builder.add(segment, self.segment(builder, self.first_pair, 0)), self.span)
        group = simd.emit_call(
            builder, "llvm.umin.i64", I64, builder.udiv(first, self.group_size), self.last_group
        )
        scales = emit_step(builder, self.scales, group, TILE_COLUMNS * decoder.scale_bytes)
        simd.emit_prefetch(builder, emit_step(builder, scales, _SCALES_AHEAD_BYTES))
        return scales

    @contextmanager
    def steps(
        self, builder: Any, decoder: Decoder, pair: Value, fetches: bool
    ) -> Iterator[tuple[Value, Value]]:
        """A loop over a pair's steps. It gives their codes, and their first input within a segment."""
        count = builder.udiv(self.span, I64(decoder.step_depth))
        first = builder.mul(builder.add(self.first_pair, pair), count)
        with cgutils.for_range(builder, count) as loop:
            step = builder.add(first, loop.index)
            if fetches:
                self._prefetch(builder, step)
            yield (
                emit_step(builder, self.codes, step, TILE_COLUMNS),
                builder.mul(loop.index, I64(decoder.step_depth)),
            )

    def _prefetch(self, builder: Any, step: Value) -> None:
        """As `step` counts up, the other tile is read as several streams at once."""
        stream_steps = builder.udiv(builder.add(self.num_steps, I64(_STREAMS - 1)), I64(_STREAMS))
        stream = builder.mul(builder.urem(step, I64(_STREAMS)), stream_steps)
        later = emit_step(
            builder, self.ahead, builder.add(stream, builder.udiv(step, I64(_STREAMS))), TILE_COLUMNS
        )
        for line in (0, LANES):
            simd.emit_prefetch(builder, emit_step(builder, later, line))


def _splat_at(builder: Any, base: Value, offset: int | Value) -> Value:
    return simd.emit_splat(builder, builder.load(emit_step(builder, base, offset)))


def _accumulate(builder: Any, sums: Sequence[Value], left: Value, values: Panels) -> None:
    for total, value in zip(sums, values, strict=True):
        builder.store(simd.emit_fma(builder, left, value, builder.load(total)), total)


def _add_scaled(builder: Any, out: Value, sums: Panels, factors: Panels) -> None:
    for panel, terms in enumerate(zip(sums, factors, strict=True)):
        place = emit_step(builder, out, panel, LANES)
        simd.emit_store(
            builder, place, simd.emit_fma(builder, *terms, simd.emit_read(builder, place, FLOATS))
        )


def _add_products(
    builder: Any,
    decoder: Decoder,
    step: Value,
    halves: Sequence[int],
    inputs: Sequence[Value],
    sums: Sequence[Value],
) -> None:
    """Carry on two chains, each with two of `sums`, from the inputs of those halves of a pair."""
    if masked.IS_USED:
        totals = masked.add_products(
            builder, decoder, step, halves, inputs, [builder.load(each) for each in sums]
        )
        for total, place in zip(totals, sums, strict=True):
            builder.store(total, place)
        return
    for place in range(decoder.step_depth):
        for chain, half in enumerate(halves):
            left = _splat_at(builder, inputs[chain], place)
            _accumulate(builder, sums[2 * chain : 2 * chain + 2], left, decoder.values(step, half, place))


def _emit_direct(
    builder: Any, decoder: Decoder, rows: int, stretch: _Stretch, pointers: tuple[Value, ...]
) -> None:
    """One chain would wait for each multiply-add, so two run at once: two rows, or a pair of segments."""
    x, input_sums, sums_stride, out = pointers
    with cgutils.for_range(builder, stretch.num_pairs) as pair:
        segments = [stretch.segment(builder, pair.index, half) for half in range(2)]
        scales = [stretch.scales_of(builder, decoder, segment) for segment in segments]
        for chains in [[(0, 0), (1, 0)]] if rows == 1 else [[(half, 0), (half, 1)] for half in range(2)]:
            halves = [half for half, _ in chains]
            sums = []
            firsts = []
            for half, row in chains:
                starts = decoder.zero_points(scales[half])
                if decoder.has_zero_points:
                    total = _splat_at(
                        builder, emit_step(builder, input_sums, row, sums_stride), segments[half]
                    )
                    starts = [builder.fmul(total, zero_point) for zero_point in starts]
                sums += [cgutils.alloca_once_value(builder, start) for start in starts]
                firsts.append(
                    emit_step(builder, emit_step(builder, x, row, ROW_STRIDE), segments[half], stretch.span)
                )
            with stretch.steps(builder, decoder, pair.index, 0 in halves) as (step, k):
                _add_products(
                    builder, decoder, step, halves, [emit_step(builder, each, k) for each in firsts], sums
                )
            for chain, (half, row) in enumerate(chains):
                totals = [builder.load(total) for total in sums[2 * chain : 2 * chain + 2]]
                totals = masked.in_order(builder, decoder, totals) if masked.IS_USED else totals
                _add_scaled(
                    builder, emit_step(builder, out, row, TILE_COLUMNS), totals, decoder.factors(scales[half])
                )


def _decoders(builder: Any, encoding: Value) -> Iterator[Decoder]:
    """What is emitted for each of them runs if it is the one that `encoding` numbers."""
    for number, kind in enumerate(DECODERS.values()):
        with builder.if_then(builder.icmp_signed("==", encoding, I64(number))):
            yield kind(builder)


@primitive(types.void, _SIZE, _SIZE, None, None, None, _SIZE, None)
def direct_tile(
    builder: Any, kinds: Any, encoding: Value, rows: Value, stretch: Value, *pointers: Value
) -> None:
    """Add a stretch's products to one row of sums, or to two if there are more."""
    weights = _Stretch(*cgutils.unpack_tuple(builder, stretch))
    for decoder in _decoders(builder, encoding):
        with builder.if_else(builder.icmp_signed("==", rows, I64(1))) as branches:
            for height, branch in enumerate(branches, 1):
                with branch:
                    _emit_direct(builder, decoder, height, weights, pointers)


def _store_panels(builder: Any, first: Value, stride: int, panels: Panels) -> None:
    for panel, vector in enumerate(panels):
        simd.emit_store(builder, emit_step(builder, first, panel, stride), vector)


@primitive(types.void, _SIZE, None, None)
def decode(builder: Any, kinds: Any, encoding: Value, stretch: Value, stage: Value) -> None:
    """Fill the stage from a stretch of up to STAGE_DEPTH inputs."""
    weights = _Stretch(*cgutils.unpack_tuple(builder, stretch))
    for decoder in _decoders(builder, encoding):
        with cgutils.for_range(builder, weights.num_pairs) as pair:
            segments = [weights.segment(builder, pair.index, half) for half in range(2)]
            for segment in segments:
                scales = weights.scales_of(builder, decoder, segment)
                own = emit_step(builder, emit_step(builder, stage, _STAGED_SCALES), segment, 2 * TILE_COLUMNS)
                _store_panels(builder, own, LANES, decoder.factors(scales) + decoder.zero_points(scales))
            with weights.steps(builder, decoder, pair.index, True) as (codes, k):
                for half, segment in enumerate(segments):
                    first = emit_step(
                        builder, stage, builder.add(builder.mul(segment, weights.span), k), LANES
                    )
                    for place in range(decoder.step_depth):
                        row = emit_step(builder, first, place, LANES)
                        _store_panels(builder, row, STAGE_DEPTH * LANES, decoder.values(codes, half, place))


def _emit_staged(builder: Any, rows: int, panels: int, first_panel: Value, values: tuple[Value, ...]) -> None:
    x, input_sums, sums_stride, out, stage, span, num_segments, has_zero_points = values

    def read_panels(first: Value, stride: int) -> Panels:
        own = emit_step(builder, first, first_panel, stride)
        return [
            simd.emit_read(builder, emit_step(builder, own, each, stride), FLOATS) for each in range(panels)
        ]

    with cgutils.for_range(builder, num_segments) as segment:
        factors = emit_step(
            builder, emit_step(builder, stage, _STAGED_SCALES), segment.index, 2 * TILE_COLUMNS
        )
        zero = FLOATS([0.0] * LANES)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(panels)] for _ in range(rows)]
        with builder.if_then(has_zero_points):
            zero_points = read_panels(emit_step(builder, factors, TILE_COLUMNS), LANES)
            for row in range(rows):
                total = _splat_at(builder, emit_step(builder, input_sums, row, sums_stride), segment.index)
                for place, zero_point in zip(sums[row], zero_points, strict=True):
                    builder.store(builder.fmul(total, zero_point), place)
        first = builder.mul(segment.index, span)
        with cgutils.for_range(builder, builder.add(first, span), first) as k:
            right = read_panels(emit_step(builder, stage, k.index, LANES), STAGE_DEPTH * LANES)
            for row in range(rows):
                left = _splat_at(builder, emit_step(builder, x, k.index), row * ROW_STRIDE)
                _accumulate(builder, sums[row], left, right)
        for row in range(rows):
            own = emit_step(builder, emit_step(builder, out, row, TILE_COLUMNS), first_panel, LANES)
            _add_scaled(
                builder, own, [builder.load(total) for total in sums[row]], read_panels(factors, LANES)
            )


@primitive(_SIZE, _SIZE, None, None, _SIZE, None, None, _SIZE, _SIZE, types.boolean)
def staged_tile(builder: Any, kinds: Any, rows: Value, *values: Value) -> Value:
    """Add the stage's products to as many of the rows as one tile can, and return how many."""
    done = cgutils.alloca_once_value(builder, I64(0))
    for height in HEIGHTS:
        is_first = builder.icmp_signed("==", builder.load(done), I64(0))
        with builder.if_then(builder.and_(is_first, builder.icmp_signed(">=", rows, I64(height)))):
            panels = 2 if IS_WIDE or height <= 2 else 1
            with cgutils.for_range(builder, I64(2 // panels)) as turn:
                _emit_staged(builder, height, panels, turn.index, values)
            builder.store(I64(height), done)
    return builder.load(done)
