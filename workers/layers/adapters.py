"""Fits a LoRA adapter's tensors to a model's layers, and to one rank's share of them."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from seriatim.kernels.lora import LowRank
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.dense import LoraSite, Part
from seriatim.workers.protocol.tensors import AdapterFiles

Units = list[list[LowRank | None]]  # For each of a site's units, each of its parts.
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")
# PEFT's names begin as the model's class has them, so they are compared from the layer on.
_DECODER = re.compile(r"(?:(?:model|language_model|text_model)\.)*((?:layers\.(\d+)\b|per_layer_).*)")
_EXPERT = re.compile(r"(layers\.\d+)\.(?:\w+\.)?experts(?:\.(\d+)\.(gate|up|down)_proj|(?:\.base_layer)*)")


class Module(NamedTuple):
    """One adapted module."""

    name: str  # As PEFT has it.
    a: Tensor
    b: Tensor


def local_name(name: str) -> str | None:
    return found[1] if (found := _DECODER.fullmatch(name)) else None


class AdapterFitter:
    """Takes an adapter's modules for one site after another. A module that no site takes is an error."""

    def __init__(
        self, files: AdapterFiles, tensors: Iterable[tuple[str, Tensor]], config: WorkerConfig
    ) -> None:
        self._files = files
        self._max_rank = config.lora.max_rank if config.lora else 0
        self._num_layers = config.spec.num_layers
        self._modules: dict[str, Module] = {}
        self._experts: dict[str, list[tuple[str, str | None, str | None]]] = {}  # By layer.
        halves: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            if (found := _TENSOR.fullmatch(name)) is None or tensor.dim() != 2:
                raise StartupError(
                    f"its tensor {name} is not a lora_A or lora_B matrix, and only those are supported"
                )
            if not tensor.isfinite().all():
                raise StartupError(f"its tensor {name} has values that are not finite in {config.dtype}")
            halves.setdefault(found[1], {})[found[2]] = tensor
        for name, pair in halves.items():
            if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1]:
                raise StartupError(f"{name} needs a lora_A and a lora_B of the same rank")
            key = local_name(name) or name
            self._modules[key] = Module(name, pair["A"], pair["B"])
            if expert := _EXPERT.fullmatch(key):
                self._experts.setdefault(expert[1], []).append((key, expert[2], expert[3]))
        self._left = set(self._modules)

    def fit(self, sites: Iterable[LoraSite], own_layers: range) -> list[Units]:
        """A site that the adapter leaves alone gets no units."""
        fitted = [
            [[self._dense(site, part) for part in site.parts]]
            if site.experts is None
            else self._of_experts(site, site.experts)
            for site in sites
        ]
        for key in sorted(self._left):
            layer = int(found[2] or 0) if (found := _DECODER.fullmatch(key)) else None
            if layer is None or layer in own_layers or layer >= self._num_layers:
                raise StartupError(
                    f"it adapts {self._modules[key].name}, which is not one of this model's attention or MLP "
                    "projections that take an adapter"
                )
        return [units if any(part for parts in units for part in parts) else [] for units in fitted]

    def _dense(self, site: LoraSite, part: Part) -> LowRank | None:
        if (key := local_name(part.name) or "") not in self._modules:
            return None
        a, b, scales = self._whole(key, site.lora.a.shape[2], part.width)
        return LowRank(a, b[part.own.start : part.own.stop], scales)

    def _whole(self, key: str, depth: int, width: int) -> LowRank:
        name, a, b = self._modules[key]
        self._left.discard(key)
        if (a.shape[1], len(b)) != (depth, width):
            raise StartupError(
                f"its {name} takes {a.shape[1]} inputs to {len(b)} outputs, "
                f"and the model's {depth} to {width}"
            )
        return LowRank(a, b, self._scales(name, len(a), self._max_rank))

    def _scales(self, name: str, rank: int, most: int) -> Tensor:
        if not 0 < rank <= most:
            raise StartupError(f"its {name} has rank {rank}, and --max-lora-rank is {self._max_rank}")
        pattern = self._files.alpha_pattern
        alpha = next(
            (pattern[key] for key in pattern if re.fullmatch(rf"(.*\.)?({key})", name)), self._files.alpha
        )
        return torch.full((rank,), alpha / (math.sqrt(rank) if self._files.is_rank_stabilised else rank))

    def _of_experts(self, site: LoraSite, held: range) -> Units:
        """PEFT adapts either each expert's linear layers, or a whole stack as one parameter."""
        (part,) = site.parts
        depth = site.lora.a.shape[2]
        found: dict[int, list[LowRank]] = {}
        for key, expert, projection in self._experts.get(local_name(part.name) or "", ()):
            _, a, b = self._modules[key]
            if expert is None and (a.shape[1], len(b)) == (depth, part.width):
                for index, matrices in enumerate(self._unstacked(key, site)):
                    found.setdefault(index, []).append(matrices)
            elif expert and int(expert) < site.num_experts and (projection != "down") == site.is_gated:
                own = self._whole(key, depth, part.width // (1 + site.is_gated))
                if site.is_gated:  # The other's rows are zeros.
                    both = [own.b, torch.zeros_like(own.b)][:: 1 if projection == "gate" else -1]
                    own = own._replace(b=torch.stack(both, 1).flatten(0, 1))
                found.setdefault(int(expert), []).insert(projection == "up", own)
        units: Units = []
        for index in held:
            if index not in found:
                units.append([None])
                continue
            a_parts, b_parts, scales = zip(*found[index], strict=True)
            if sum(map(len, scales)) > site.lora.max_rank:
                raise StartupError(f"it adapts the experts of {part.name} twice")
            b = torch.cat(b_parts, 1)[part.own.start : part.own.stop]
            units.append([LowRank(torch.cat(a_parts), b, torch.cat(scales))])
        return units

    def _unstacked(self, key: str, site: LoraSite) -> list[LowRank]:
        """A's rows go expert by expert, and B's columns rank by rank."""
        name, a, b = self._modules[key]
        self._left.discard(key)
        if len(a) % site.num_experts:
            raise StartupError(f"its {name} was not made for {site.num_experts} experts")
        if site.is_gated and not site.alternates:
            b = b.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
        parameter = f"{name.replace('.base_layer', '')}.{'gate_up' if site.is_gated else 'down'}_proj"
        scales = self._scales(parameter, len(a) // site.num_experts, self._max_rank * (1 + site.is_gated))
        pairs = zip(a.chunk(site.num_experts), b.unflatten(1, (-1, site.num_experts)).unbind(2), strict=True)
        return [LowRank(own_a, own_b, scales) for own_a, own_b in pairs]
