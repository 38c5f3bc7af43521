"""From logits to the scores that are sampled: biases, penalties and masks. A program takes a row's tile."""

import triton
import triton.language as tl

_CHUNK = tl.constexpr(1024)


@triton.jit
def adjust_logits(
    logits: tl.tensor,
    seq_indices: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    prompt_len: tl.tensor,
    repetition_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    num_biases: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    seen: tl.tensor,
    out: tl.tensor,
    vocab_size: int,
    logit_stride: int,
    history_stride: int,
    bias_stride: int,
    out_stride: int,
    TILE: tl.constexpr,
) -> None:
    """`seen` is scratch. It counts 2 for each use in the output, and its lowest bit is set by the prompt."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * TILE
    seq_index = tl.load(seq_indices + row).to(tl.int64)
    ids = first + tl.arange(0, TILE)
    logits += row * logit_stride
    out += row * out_stride
    seen += row * vocab_size
    tl.store(out + ids, tl.load(logits + ids, ids < vocab_size), ids < vocab_size)

    tl.debug_barrier()  # Here and below, one thread takes up what another wrote.
    count = tl.load(num_biases + seq_index)
    for start in range(0, count, _CHUNK):
        places = start + tl.arange(0, _CHUNK)
        biased = tl.load(bias_ids + seq_index * bias_stride + places, places < count, -1)
        here = (biased >= first) & (biased < first + TILE)
        bias = tl.load(bias_values + seq_index * bias_stride + places, here)
        tl.store(out + biased, tl.load(logits + biased, here) + bias, here)

    repetition = tl.load(repetition_penalty + seq_index)
    frequency = tl.load(frequency_penalty + seq_index)
    presence = tl.load(presence_penalty + seq_index)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        tl.store(seen + ids, 0, ids < vocab_size)
        tl.debug_barrier()
        length = tl.load(positions + row)
        prompt = tl.load(prompt_len + seq_index)
        for start in range(0, length, _CHUNK):
            at = start + tl.arange(0, _CHUNK)
            tokens = tl.load(history + seq_index * history_stride + at, at < length, -1)
            inside = (tokens >= first) & (tokens < first + TILE)
            tl.atomic_or(seen + tokens, 1, inside & (at < prompt), sem="relaxed")
            tl.atomic_add(seen + tokens, 2, inside & (at >= prompt), sem="relaxed")
        tl.debug_barrier()
        marks = tl.load(seen + ids, ids < vocab_size, 0, volatile=True)
        scores = tl.load(out + ids, marks > 0, 0.0, volatile=True)
        scores = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
        scores = tl.where(marks > 1, scores - frequency * (marks // 2).to(tl.float32) - presence, scores)
        tl.debug_barrier()
        tl.store(out + ids, scores, marks > 0)


@triton.jit(do_not_specialize=["vocab_size"])
def apply_mask(
    scores: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    vocab_size: int,
    width: int,
    score_stride: int,
    mask_stride: int,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    words = tl.load(masks + index * mask_stride + ids // 32, ids < vocab_size, 0)
    row = tl.load(rows + index).to(tl.int64)
    tl.store(
        scores + row * score_stride + ids, float("-inf"), ((words >> (ids % 32)) & 1 == 0) & (ids < width)
    )
