"""One training pass: the model's own layers, run on buffers that are new each time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seriatim.kernels.elementwise import Elementwise
from seriatim.kernels.interface import Kernels
from seriatim.kernels.lora import Groups
from seriatim.kernels.recurrent import RecurrentState
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.distributed.stage import StageShare
from seriatim.workers.layers.adapters import AdapterFitter
from seriatim.workers.layers.buffers import ColumnBuffer, Columns, Workspace
from seriatim.workers.layers.context import AdapterRows, ForwardContext
from seriatim.workers.layers.loader import Keeper, LayerLoader
from seriatim.workers.layers.residual import Norm, ResidualStream
from seriatim.workers.loader.reader import Weights
from seriatim.workers.models.decoder import Decoder
from seriatim.workers.models.family import DecoderLayer
from seriatim.workers.models.whole_sequence import whole_sequences
from seriatim.workers.protocol.tensors import AdapterFiles
from seriatim.workers.train.kernels import TrainingKernels


class _FreshContext(ForwardContext):
    def rows(self, buffer: Tensor, per_token: int = 1) -> Tensor:
        return buffer.new_empty(self.num_tokens * per_token, *buffer.shape[1:])

    def columns(self, buffer: ColumnBuffer, per_token: int = 1) -> Columns:
        like = buffer.rows(0)
        whole = self.rows(like.whole, per_token)
        return replace(like, own=whole, whole=whole)


class _FreshStream(ResidualStream):
    """Each addition makes a new tensor."""

    def normed(self, norm: Norm) -> Tensor:
        self.flush()
        cast(TrainingKernels, self._kernels).norm_residual(
            self.values, norm.weight, self._eps, out := self._output()
        )
        return out

    def _update(self, operation: Elementwise, operand: Tensor) -> None:
        self._kernels.elementwise(operation, self.values, operand, out := torch.empty_like(self.values))
        self.values = out

    def _output(self) -> Tensor:
        return self._normed.new_empty(self.values.shape)


class TrainingPass:
    """Whole sequences, end to end.

    Making it reads the parameters into layers, as a worker reads a checkpoint.
    """

    def __init__(
        self,
        config: WorkerConfig,
        weights: Weights,
        traced: TrainingKernels,
        kernels: Kernels,
        lengths: Sequence[int],
    ) -> None:
        spec = config.spec
        self._count = sum(lengths)
        self._config = config = replace(config, max_model_len=max(lengths), max_num_seqs=1)
        self.kernels = traced
        self._as_kernels = cast(Kernels, traced)
        workspace = Workspace(self._as_kernels, 0, self._count)
        loader = LayerLoader(weights, config, shard(spec, 1), 0, workspace, Keeper(self._as_kernels))
        self.decoder = Decoder(loader, range(spec.num_layers))
        self._rope = loader.rope()
        self._metadata, num_blocks = whole_sequences(lengths, config, kernels.device)
        share = StageShare(config, 0, 0, 1)
        dtype = getattr(torch, config.cache_dtype)
        self._caches = [
            kernels.new_cache(
                num_blocks, config.block_size, share.kv_heads(each), each.head_dim, dtype, each.latent_dim
            )
            for each in share.layout.tensors
        ]
        unused = partial(torch.empty, 1, dtype=torch.float32, device=kernels.device)
        shapes = {each: each.shapes(each.key_heads) for each in share.layout.states}
        states = {
            each: RecurrentState(unused(*inputs), unused(*matrices))
            for each, (inputs, matrices) in shapes.items()
        }
        self._states = [states[each] for each in share.layout.states]
        self._adapters: AdapterRows | None = None

    def adapt(self, files: AdapterFiles, tensors: Mapping[str, Tensor]) -> None:
        """Give every token this adapter."""
        sites = self.decoder.lora_sites
        fitter = AdapterFitter(files, tensors.items(), self._config)
        fitted = fitter.fit(sites, range(self._config.spec.num_layers))
        for site, units in zip(sites, fitted, strict=True):
            self.kernels.adapters[id(site.lora)] = units
            with torch.no_grad():
                site.lora.place(0, len(site.lora.a), site.lora.packed(units) if units else None)
        rows = torch.arange(self._count, dtype=torch.int32, device=self.kernels.device)
        self._adapters = AdapterRows(rows * 0, Groups(rows.new_tensor([0, self._count]), rows))

    def hidden(self, tokens: Tensor, recomputes: bool) -> Tensor:
        """[tokens, hidden], after the last norm. With `recomputes`, only each layer's input is kept."""
        values = torch.empty(self._count, self._config.spec.hidden_size, device=self.kernels.device)
        if self.decoder.embedding:
            self.decoder.embedding(tokens, values, SingleRank())
        kept = {"tokens": tokens}
        for layer in self.decoder.layers:
            run = partial(self._run_layer, layer, kept)
            values = (
                checkpoint(run, values, use_reentrant=False, preserve_rng_state=False)
                if recomputes
                else run(values)
            )
        return self._stream(values).normed(self.decoder.norm)

    def _stream(self, values: Tensor) -> ResidualStream:
        spec = self._config.spec
        like = values.new_empty(0, dtype=self.kernels.activation_dtype)
        return _FreshStream(
            self._as_kernels, values, like, spec.rms_norm_eps, spec.residual_gain, spec.embedding_gain
        )

    def _run_layer(self, layer: DecoderLayer, kept: dict[str, Tensor], values: Tensor) -> Tensor:
        stream = self._stream(values)
        shared = (self._rope, self._metadata, self._caches, self._states, self._adapters, kept)
        layer.forward(_FreshContext(self._as_kernels, SingleRank(), self._count, stream, *shared))
        stream.flush()
        return stream.values
