"""The torch module whose logprobs are a server's, bit for bit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seriatim.kernels.interface import Kernels
from seriatim.kernels.matrices import Linear
from seriatim.workers.config.worker import LoraLimits, WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import FLOATS, TYPES, LazyTensor, WeightReader, digests_of, tied_heads
from seriatim.workers.models.decoder import unused_prefixes
from seriatim.workers.models.weight_set import BUFFERS
from seriatim.workers.protocol.tensors import AdapterFiles
from seriatim.workers.train.forward import TrainingPass
from seriatim.workers.train.kernels import TrainingKernels
from seriatim.workers.train.logprobs import token_logprobs
from seriatim.workers.train.parameters import ParameterWeights

_LOGIT_ROWS = 1024  # At a time, so that with gradient checkpointing only so many are ever held.


class ExactModule(nn.Module):
    """A checkpoint's tensors as float32 parameters, under their own names.

    A pass rounds them to the served dtype, as a server that loads them does, and runs the server's kernels.
    A quantised model stays as it is stored, and only an adapter on it can be trained.
    """

    def __init__(self, config: WorkerConfig, kernels: Kernels, vocab_limit: int) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self._kernels = kernels
        self._vocab_limit = vocab_limit
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._sources = dict(WeightReader(config.source.weight_files(), self._dtype).sources)
        for name in tied_heads(digests_of(self._sources)) if config.spec.tied_embeddings else ():
            del self._sources[name]
        self._adapter: AdapterFiles | None = None
        self._adapter_names: list[str] = []
        self._model_names: list[str] = []
        self._packed: list[Linear] = []
        self._packed_from: list[int] = []
        unused = unused_prefixes(config.spec)
        for name, source in self._sources.items() if config.spec.quantization is None else ():
            if (
                TYPES.get(source.stored_type) in FLOATS
                and not name.startswith(unused)
                and not name.endswith(BUFFERS)
            ):
                self._register(name, LazyTensor(source, torch.float32)[()])
                self._model_names.append(name)
        self._new_pass([1])  # A checkpoint that does not fit its config is refused here.

    def _register(self, name: str, values: Tensor) -> None:
        *path, last = name.split(".")
        owner: nn.Module = self
        for step in path:
            if step not in owner._modules:
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        owner.register_parameter(last, nn.Parameter(values.to(self._kernels.device)))

    def gradient_checkpointing_enable(self) -> None:
        """Keep only each layer's input, and compute the rest again in the backward pass. No bit changes."""
        self.gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        self.gradient_checkpointing = False

    def model_tensors(self) -> dict[str, Tensor]:
        """The parameters that stand for the checkpoint's tensors."""
        return {name: self.get_parameter(name) for name in self._model_names}

    def adapter_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_parameter(name) for name in self._adapter_names}

    def checkpoint_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All that a checkpoint of it holds, with the tensors that are not trained as they were stored."""
        trained = self.model_tensors()
        for name, source in self._sources.items():
            yield (
                name,
                trained[name] if name in trained else LazyTensor(source, TYPES[source.stored_type])[()],
            )

    def _take_adapter(self, files: AdapterFiles, tensors: Mapping[str, Tensor]) -> None:
        """From now on only the adapter is trained."""
        if self._adapter:
            raise StartupError("the model has an adapter already")
        config = self.config
        self._allow_adapter(max(min(each.shape) for each in tensors.values()))
        try:
            with torch.no_grad():
                self._new_pass([1]).adapt(files, tensors)
        except StartupError:
            self.config = config
            raise
        self.requires_grad_(False)
        for name, values in tensors.items():
            self._register(name, values)
        self._adapter = files
        self._adapter_names = list(tensors)

    def _allow_adapter(self, rank: int) -> None:
        self.config = replace(self.config, lora=LoraLimits(1, rank))

    def _new_pass(self, lengths: list[int]) -> TrainingPass:
        tensors = self.model_tensors()
        # An optimiser may write to a parameter without a trace, so their bits are what tells.
        sums = [
            each.detach()
            .view(torch.int16 if each.element_size() == 2 else torch.int32)
            .sum(dtype=torch.int32)
            for each in tensors.values()
        ]
        marks = [*(each._version for each in tensors.values()), *(torch.stack(sums).tolist() if sums else ())]
        if marks != self._packed_from:
            self._packed, self._packed_from = [], marks
        weights = ParameterWeights.over(self._sources, self._dtype)
        weights.tensors = tensors
        traced = TrainingKernels(self._kernels, self._dtype, self._packed)
        return TrainingPass(self.config, weights, traced, self._kernels, lengths)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        logprob_mask: Tensor | None = None,
        temperature: float | None = None,
    ) -> Tensor:
        """Each token's logprob given those before it, in the shape of `input_ids`.

        Each row is a sequence, less the padding where `attention_mask` is 0. In a packed row, a new sequence
        begins wherever `position_ids` is 0. Padding, a sequence's first token and those outside
        `logprob_mask` get 0. With a `temperature`, they are a server's processed logprobs at it.
        """
        if temperature is not None and not temperature > 0:
            raise ValueError(f"temperature must be above 0, not {temperature}")
        device = self._kernels.device
        is_token, is_first = _read_batch(input_ids, attention_mask, position_ids)
        tokens = input_ids.cpu()[is_token]
        lengths = torch.cat([is_first.nonzero()[:, 0], torch.tensor([len(tokens)])]).diff().tolist()
        self._check(tokens, lengths)
        is_scored = ~is_first if logprob_mask is None else ~is_first & logprob_mask.cpu().bool()[is_token]
        tokens = tokens.to(device, torch.int32)
        step = self._new_pass(lengths)
        if self._adapter:
            step.adapt(self._adapter, self.adapter_tensors())
        recomputes = self.gradient_checkpointing and torch.is_grad_enabled()
        hidden = step.hidden(tokens, recomputes)
        if (head := step.decoder.head) is None:
            raise RuntimeError("the model has no output layer")
        score = partial(token_logprobs, step.kernels, self._kernels, head, temperature, self._vocab_limit)
        score = (
            partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False) if recomputes else score
        )
        rows = is_scored.nonzero()[:, 0].to(device)
        parts = zip(hidden[rows - 1].split(_LOGIT_ROWS), tokens[rows].split(_LOGIT_ROWS), strict=True)
        logprobs = torch.cat([score(*part) for part in parts]) if len(rows) else hidden[:0, 0].float()
        places = is_token.flatten().nonzero()[:, 0].to(device)[rows]
        return logprobs.new_zeros(input_ids.numel()).index_copy(0, places, logprobs).view(input_ids.shape)

    def _check(self, tokens: Tensor, lengths: list[int]) -> None:
        spec = self.config.spec
        if (
            not len(tokens)
            or tokens.is_floating_point()
            or tokens.min() < 0
            or tokens.max() >= spec.vocab_size
        ):
            raise ValueError(f"input_ids needs at least one token, and ids from 0 to {spec.vocab_size - 1}")
        if max(lengths) > self.config.max_model_len:
            raise ValueError(
                f"a sequence has {max(lengths)} tokens, and max_model_len is {self.config.max_model_len}"
            )
        if spec.vision and (tokens == spec.vision.image_token).any():
            raise ValueError("input_ids has image tokens, and the trainer takes only text")


def _read_batch(
    input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Which places hold a token, and which of those tokens begin a sequence."""
    given = [each for each in (attention_mask, position_ids) if each is not None]
    if input_ids.dim() not in (1, 2) or any(each.shape != input_ids.shape for each in given):
        raise ValueError("input_ids needs 1 or 2 dimensions, and attention_mask and position_ids its shape")
    is_token = (
        torch.ones(input_ids.shape, dtype=torch.bool)
        if attention_mask is None
        else attention_mask.cpu().bool()
    )
    counted = (is_token.cumsum(-1) - 1)[is_token]
    positions = counted if position_ids is None else position_ids.cpu()[is_token]
    follows = positions == torch.where(counted == 0, 0, positions.roll(1) + 1)
    if not (follows | (positions == 0)).all():
        raise ValueError("position_ids must count up from 0 in each sequence")
    return is_token, positions == 0
