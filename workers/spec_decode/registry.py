"""The table of proposers, by the `method` of --speculative-config."""

from importlib import import_module

from seriatim.workers.spec_decode.proposer import Proposer

# Each is a module of this package, and a class in it. Those that run a model load torch.
PROPOSERS = {
    "ngram": "ngram.NgramProposer",
    "draft_model": "draft_model.DraftModelProposer",
    "eagle3": "eagle3.Eagle3Proposer",
}


def proposer_class(method: str) -> type[Proposer]:
    module, _, name = PROPOSERS[method].rpartition(".")
    kind: type[Proposer] = getattr(import_module(f"{__package__}.{module}"), name)
    return kind
