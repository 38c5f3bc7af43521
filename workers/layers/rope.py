"""Rotary embedding tables that are the same on every machine."""

import math

import numpy as np
import numpy.typing as npt
import torch

from seriatim.kernels.interface import Rope
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.rope_scaling import (
    LinearScaling,
    LongRopeScaling,
    ProportionalScaling,
    YarnScaling,
    yarn_gain,
)

_Doubles = npt.NDArray[np.float64]
_POSITIONS_AT_ONCE = 1024


def _rotary_dim(spec: ModelSpec) -> int:
    return spec.rotary_dim or spec.head_dim


def _yarn_ramp(spec: ModelSpec, yarn: YarnScaling) -> npt.NDArray[np.float32]:
    """From 0 at the pair that turns beta_fast times in the original context, to 1 at beta_slow times."""
    low, high = (
        _rotary_dim(spec)
        * math.log(yarn.original_max_position_embeddings / (turns * math.tau))
        / (2 * math.log(spec.rope_theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, _rotary_dim(spec) - 1)
    return np.clip((np.arange(_rotary_dim(spec) // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _gain(spec: ModelSpec) -> np.float32:
    """YaRN and LongRoPE sharpen attention by lengthening queries and keys."""
    if isinstance(spec.rope_scaling, LongRopeScaling):
        return np.float32(spec.rope_scaling.attention_factor)
    if not isinstance(yarn := spec.rope_scaling, YarnScaling):
        return np.float32(1)
    return np.float32(yarn.attention_factor or yarn_gain(yarn.factor))


def _frequencies(spec: ModelSpec) -> npt.NDArray[np.float32]:
    """Rounded to float32 at the same steps as in transformers, since the models were trained on that."""
    exponents = np.arange(0, _rotary_dim(spec), 2, dtype=np.float32) / np.float32(_rotary_dim(spec))
    powers = np.array([spec.rope_theta ** float(e) for e in exponents], np.float32)
    plain = np.float32(1) / powers
    if (scaling := spec.rope_scaling) is None:
        return plain
    if isinstance(scaling, LongRopeScaling):
        factors = scaling.long_factor if scaling.is_long else scaling.short_factor
        return np.asarray(1 / (np.array(factors, np.float32) * powers), np.float32)
    if isinstance(scaling, ProportionalScaling):
        plain[int(scaling.partial_rotary_factor * len(plain)) :] = 0
    if isinstance(scaling, LinearScaling | ProportionalScaling):
        return np.asarray(plain / np.float32(scaling.factor), np.float32)
    if isinstance(scaling, YarnScaling):
        share = 1 - _yarn_ramp(spec, scaling)
        return np.asarray(1 / (scaling.factor * powers) * (1 - share) + plain * share, np.float32)
    turns = scaling.original_max_position_embeddings / (2 * math.pi / plain)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = (
        np.clip((turns - scaling.low_freq_factor) / band, 0, 1) if band else turns >= scaling.low_freq_factor
    )
    return np.asarray((1 - kept) * plain / scaling.factor + kept * plain, np.float32)


def _cos_sin(angles: _Doubles) -> tuple[_Doubles, _Doubles]:
    """By series, because a library's last bit depends on the CPU's vector width and on its version."""
    x = angles - np.rint(angles / math.tau) * math.tau
    square = x * x
    cos = np.ones_like(x)
    sin = np.ones_like(x)
    for n in range(24, 0, -2):
        cos = 1 - cos * square / (n * (n - 1))
        sin = 1 - sin * square / (n * (n + 1))
    return cos, sin * x


def make_rope(spec: ModelSpec, length: int, device: torch.device) -> Rope:
    frequencies = _frequencies(spec)
    cos, sin = np.empty((2, length, len(frequencies)), np.float32)
    for start in range(0, length, _POSITIONS_AT_ONCE):
        end = min(length, start + _POSITIONS_AT_ONCE)
        angles = np.arange(start, end, dtype=np.float32)[:, None] * frequencies
        cos[start:end], sin[start:end] = _cos_sin(angles.astype(np.float64))
    return Rope(*(torch.from_numpy(table * _gain(spec)).to(device) for table in (cos, sin)))


class MultimodalRope:
    """Rotary embeddings over time, rows and columns.

    Each section of a head's pairs turns with its own one of a token's three positions.
    """

    def __init__(
        self,
        rope: Rope,
        sections: tuple[int, ...],
        max_tokens: int,
        device: torch.device,
        interleaves: bool = False,
    ) -> None:
        self._rope = rope
        axes = np.repeat(np.arange(len(sections)), sections)
        if interleaves:  # Rows and columns take every third pair while they last, and time has the rest.
            pairs = np.arange(len(axes))
            axes = np.where(pairs // 3 < np.array(sections)[pairs % 3], pairs % 3, 0)
        self._axes = torch.from_numpy(axes).to(device)
        self._rows = torch.arange(max_tokens, dtype=torch.int32).to(device)
        self._cos, self._sin = torch.empty(2, max_tokens, sum(sections), dtype=torch.float32, device=device)

    def at(self, positions: torch.Tensor) -> Rope:
        """A row for each of [tokens, 3] positions, copied from the tables. The next call overwrites it."""
        count = len(positions)
        index = positions.index_select(1, self._axes).long()
        torch.gather(self._rope.cos, 0, index, out=self._cos[:count])
        torch.gather(self._rope.sin, 0, index, out=self._sin[:count])
        return Rope(self._cos, self._sin, self._rows[:count])
