"""The token embedding and the output layer, both split over the ranks by vocabulary."""

from functools import partial

import torch
from torch import Tensor

from seriatim.kernels.elementwise import Elementwise, Kind
from seriatim.kernels.matrices import Matrix, Quantized, in_chunks
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.layers.buffers import ColumnBuffer
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.loader.projections import Projection, read_projection


def _equal(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, Quantized) or isinstance(b, Quantized):
        return False
    return all(torch.equal(rows, b[first : first + len(rows)]) for first, rows in in_chunks(a))


def _read_table(loader: LayerLoader, name: str, width: int) -> Projection:
    own = loader.sharding.vocab[loader.rank]
    return read_projection(loader.weights, None, name, (loader.spec.vocab_size, width), own, False)


class Embedding:
    """A table with a row of that width for each token."""

    def __init__(self, loader: LayerLoader, name: str, width: int) -> None:
        split = loader.sharding.vocab
        self._kernels = loader.kernels
        self.table = loader.keeper.linear(_read_table(loader, name, width), False)
        self._first_id = split[loader.rank].start
        ends = torch.tensor([part.stop for part in split])
        self._ends = loader.workspace.shared(split, partial(ends.to, loader.kernels.device, torch.int32))
        self._gathered = loader.workspace.buffer(
            "gathered", width, torch.float32, len(split) if split[1:] else 0
        )

    def __call__(self, tokens: Tensor, out: Tensor, ranks: Communicator) -> None:
        """Each token's row is selected from its owner's, and not summed with the others' zeros."""
        self._kernels.embed(tokens, self.table, self._first_id, out)
        if ranks.size > 1:
            count = len(tokens)
            gathered = self._gathered[: ranks.size * count]
            ranks.all_gather(out.view(-1), gathered.view(ranks.size, -1))
            owners = torch.bucketize(tokens, self._ends, right=True)
            rows = owners * count + torch.arange(count, device=self._kernels.device)
            torch.index_select(gathered, 0, rows, out=out)


class OutputLayer:
    """The layer under `name`. A tied model reads the table under `tied_name`, or shares `embedding`'s."""

    def __init__(self, loader: LayerLoader, name: str, tied_name: str, embedding: Embedding | None) -> None:
        spec = loader.spec
        kernels = self._kernels = loader.kernels
        split = loader.sharding.vocab
        tied = _read_table(loader, tied_name, spec.hidden_size) if spec.tied_embeddings else None
        stored = (f"{name}.{part}" for part in ("weight", "qweight", "weight_packed"))
        if tied is None or any(map(loader.weights.has, stored)):
            # As in transformers, a stored head that differs is used even if the config says that it is tied.
            head = loader.read(name, (spec.vocab_size, spec.hidden_size), split[loader.rank])
        else:
            head = tied
        is_tied = tied is not None and (head is tied or _equal(head.weight, tied.weight))
        self.weight = embedding.table if embedding and is_tied else loader.keeper.linear(head, False)
        self.cap = Elementwise(Kind.SOFTCAP, limit=spec.logit_cap) if spec.logit_cap else None
        make = partial(
            ColumnBuffer, split, loader.rank, loader.config.max_logit_rows, torch.float32, kernels.device
        )
        self._logits = loader.workspace.shared("logits", make)

    def __call__(self, hidden: Tensor, ranks: Communicator) -> Tensor:
        """[rows, hidden] to [rows, vocabulary]. The next call overwrites it."""
        logits = self._logits.rows(len(hidden))
        self._kernels.linear(hidden, self.weight, logits.own)
        if self.cap:
            self._kernels.elementwise(self.cap, logits.own, None, logits.own)
        return logits.gather(ranks)
