"""The token embedding and the output layer, both split over the ranks by vocabulary."""

import torch
from torch import Tensor

from seriatim.kernels.matrices import FourBit, Matrix, in_chunks
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.layers.buffers import ColumnBuffer
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.loader.projections import read_projection


def _equal(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, FourBit) or isinstance(b, FourBit):
        return False
    return all(torch.equal(rows, b[first : first + len(rows)]) for first, rows in in_chunks(a))


class VocabularyTables:
    """The embedding under `name`, and lm_head. A tied model holds one table for both."""

    def __init__(self, loader: LayerLoader, name: str, max_logit_rows: int) -> None:
        spec = loader.spec
        kernels = self._kernels = loader.kernels
        split = loader.sharding.vocab
        shape = (spec.vocab_size, spec.hidden_size)
        own = split[loader.rank]
        stored = read_projection(loader.weights, None, name, shape, own, False)
        self.embedding = self.lm_head = loader.pack(stored)
        if not spec.tied_embeddings or any(map(loader.weights.has, ("lm_head.weight", "lm_head.qweight"))):
            # As in transformers, a stored head that differs is used even if the config says that it is tied.
            head = loader.read("lm_head", shape, own)
            if not (spec.tied_embeddings and _equal(head.weight, stored.weight)):
                self.lm_head = loader.pack(head)

        self._first_id = own.start
        self._ends = torch.tensor([part.stop for part in split]).to(kernels.device, torch.int32)
        num_gathered = len(split) * loader.workspace.max_tokens if len(split) > 1 else 0
        self._gathered = torch.empty(
            num_gathered, spec.hidden_size, dtype=torch.float32, device=kernels.device
        )
        self._logits = ColumnBuffer(split, loader.rank, max_logit_rows, torch.float32, kernels.device)

    def embed(self, tokens: Tensor, out: Tensor, ranks: Communicator) -> None:
        """Each token's row is selected from its owner's, and not summed with the others' zeros."""
        self._kernels.embed(tokens, self.embedding, self._first_id, out)
        if ranks.size > 1:
            count = len(tokens)
            gathered = self._gathered[: ranks.size * count]
            ranks.all_gather(out.view(-1), gathered.view(ranks.size, -1))
            owners = torch.bucketize(tokens, self._ends, right=True)
            rows = owners * count + torch.arange(count, device=self._kernels.device)
            torch.index_select(gathered, 0, rows, out=out)

    def logits(self, hidden: Tensor, ranks: Communicator) -> Tensor:
        """[rows, hidden] to [rows, vocabulary]. The next call overwrites it."""
        logits = self._logits.rows(len(hidden))
        self._kernels.linear(hidden, self.lm_head, logits.own)
        return logits.gather(ranks)
