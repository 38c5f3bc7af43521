"""Which outputs each rank computes. Outputs and whole experts are split, and never a dot product."""

from dataclasses import dataclass
from itertools import pairwise

from seriatim.kernels.expert_tree import EXPERT_RANGES, experts_in
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.errors import StartupError

Split = tuple[range, ...]  # One range a rank.


def split_evenly(total: int, parts: int) -> Split:
    return tuple(range(a, b) for a, b in pairwise(total * part // parts for part in range(parts + 1)))


def scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


@dataclass(frozen=True)
class ExpertShare:
    """Some of the experts, whole, or else some outputs of all of them."""

    ranges: range  # Of the tree in which their outputs are added.
    ids: range
    intermediate: range
    hidden: range


@dataclass(frozen=True)
class Sharding:
    """Every rank's share of each of the model's dimensions."""

    heads: Split
    kv_heads: Split  # These overlap when there are more ranks than KV heads.
    hidden: Split
    intermediate: Split
    vocab: Split
    experts: tuple[ExpertShare, ...]  # Empty for a dense model.


def _shard_experts(spec: ModelSpec, ranks: int, expert_parallel: bool) -> tuple[ExpertShare, ...]:
    if (experts := spec.experts) is None:
        return ()
    count = experts.count
    sizes = (experts.intermediate_size, spec.hidden_size)
    if not expert_parallel:
        columns = zip(*(split_evenly(size, ranks) for size in sizes), strict=True)
        return tuple(ExpertShare(range(EXPERT_RANGES), range(count), *own) for own in columns)
    shares = tuple(
        ExpertShare(ranges, experts_in(ranges, count), *map(range, sizes))
        for ranges in split_evenly(EXPERT_RANGES, ranks)
    )
    if not all(share.ids for share in shares):
        raise StartupError(
            f"--enable-expert-parallel cannot give each of {ranks} ranks some of the {count} experts, "
            f"which it deals out in {EXPERT_RANGES} ranges. Without the flag they are split by column, "
            "with the same results"
        )
    return shares


def shard_heads(num_heads: int, num_kv_heads: int, ranks: int) -> tuple[Split, Split]:
    """Each rank's query heads, and the KV heads that those read."""
    group = num_heads // num_kv_heads
    if ranks <= num_kv_heads:
        kv_heads = split_evenly(num_kv_heads, ranks)
        return tuple(scaled(part, group) for part in kv_heads), kv_heads
    teams = list(enumerate(split_evenly(ranks, num_kv_heads)))
    heads = tuple(
        range(kv * group + part.start, kv * group + part.stop)
        for kv, team in teams
        for part in split_evenly(group, len(team))
    )
    return heads, tuple(range(kv, kv + 1) for kv, team in teams for _ in team)


def shard(spec: ModelSpec, ranks: int, expert_parallel: bool = False) -> Sharding:
    inner = min(spec.intermediate_size, (spec.experts or spec).intermediate_size)
    num_heads = min([spec.num_heads, *(each.key_heads for each in spec.cache_layout.states)])
    most = min(num_heads, spec.hidden_size, inner, spec.vocab_size)
    if ranks > most:
        raise StartupError(
            f"--tensor-parallel-size is {ranks}, but this model, with {num_heads} attention heads, "
            f"can be split at most {most} ways"
        )
    heads, kv_heads = shard_heads(spec.num_heads, spec.num_kv_heads, ranks)
    sizes = (spec.hidden_size, spec.intermediate_size, spec.vocab_size)
    hidden, intermediate, vocab = (split_evenly(size, ranks) for size in sizes)
    return Sharding(
        heads, kv_heads, hidden, intermediate, vocab, _shard_experts(spec, ranks, expert_parallel)
    )
