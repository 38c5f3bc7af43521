"""Which outputs each rank computes. Only outputs are ever split, so no sum crosses ranks."""

from dataclasses import dataclass
from itertools import pairwise

from seriatim.workers.errors import StartupError
from seriatim.workers.models.spec import ModelSpec

Split = tuple[range, ...]  # One range a rank.


def split_evenly(total: int, parts: int) -> Split:
    return tuple(range(a, b) for a, b in pairwise(total * part // parts for part in range(parts + 1)))


def scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


@dataclass(frozen=True)
class Sharding:
    heads: Split
    kv_heads: Split  # These overlap when there are more ranks than KV heads.
    hidden: Split
    intermediate: Split
    vocab: Split


def shard(spec: ModelSpec, ranks: int) -> Sharding:
    most = min(spec.num_heads, spec.hidden_size, spec.intermediate_size, spec.vocab_size)
    if ranks > most:
        raise StartupError(
            f"--tensor-parallel-size is {ranks}, but this model, with {spec.num_heads} attention heads, "
            f"can be split at most {most} ways"
        )
    group = spec.num_heads // spec.num_kv_heads
    if ranks <= spec.num_kv_heads:
        kv_heads = split_evenly(spec.num_kv_heads, ranks)
        heads = tuple(scaled(part, group) for part in kv_heads)
    else:
        teams = list(enumerate(split_evenly(ranks, spec.num_kv_heads)))
        kv_heads = tuple(range(kv, kv + 1) for kv, team in teams for _ in team)
        heads = tuple(
            range(kv * group + part.start, kv * group + part.stop)
            for kv, team in teams
            for part in split_evenly(group, len(team))
        )
    sizes = (spec.hidden_size, spec.intermediate_size, spec.vocab_size)
    return Sharding(heads, kv_heads, *(split_evenly(size, ranks) for size in sizes))
