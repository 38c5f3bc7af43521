"""The table of proposers, by the `method` of --speculative-config."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from seriatim.workers.config.worker import Speculation
from seriatim.workers.spec_decode.ngram import NgramProposer
from seriatim.workers.spec_decode.proposer import Proposer

if TYPE_CHECKING:
    from seriatim.workers.models.causal_lm import CausalLM

PROPOSERS: dict[str, Callable[[Speculation, "CausalLM"], Proposer]] = {"ngram": NgramProposer}
