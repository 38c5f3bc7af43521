"""Opens a version of the weights: a checkpoint, with any tensors that a trainer has pushed over it."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import Source, WeightReader, digests_of, tied_heads
from seriatim.workers.models.decoder import unused_prefixes
from seriatim.workers.protocol.tensors import TensorData, WeightSet

# A trainer has transformers' names for its parameters, which are not always those of the checkpoint.
_RENAMED = (
    (r"^model\.language_model\.", "model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.(?=layers|norm|embed_tokens)", "model.language_model."),
    (r"^model\.(?=vis|multi_modal)", ""),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"experts\.gate_up_proj$", "input_linear.weight"),
    (r"experts\.down_proj$", "output_linear.weight"),
    (r"router\.weight$", "router.layer.weight"),
)
BUFFERS = ("e_score_correction_bias", "layer_scalar", "inv_freq")  # No parameters, so never sent.
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def open_weights(config: WorkerConfig, version: WeightSet | None = None) -> WeightReader:
    dtype: torch.dtype = getattr(torch, config.dtype)
    version = version or WeightSet()
    sources: dict[str, Source] = dict(
        WeightReader(config.source.weight_files(), dtype).sources
        if version.checkpoint is None
        else version.checkpoint
    )
    if not version.pushed:
        return WeightReader.over(sources, dtype)
    for name in tied_heads(digests_of(sources)) if config.spec.tied_embeddings else ():
        del sources[name]  # Or it would stay behind the embedding.
    pushed = {
        own: part for name, each in version.pushed.items() for own, part in _as_stored(name, each, sources)
    }
    unused = unused_prefixes(config.spec)
    missing = sorted(
        name
        for name in sources.keys() - pushed.keys()
        if not name.startswith(unused) and not name.endswith(BUFFERS)
    )
    if version.covers_all and missing:
        raise StartupError(
            f"the update lacks {len(missing)} of the model's tensors: {', '.join(missing[:5])}. "
            'To send only some, put "allow_partial_updates": true in --weight-transfer-config'
        )
    return WeightReader.over(sources | pushed, dtype)


def _as_stored(
    name: str, tensor: TensorData, stored: Mapping[str, Source]
) -> Iterator[tuple[str, TensorData]]:
    """Under the checkpoint's name. A stack of experts is split, if the checkpoint has each on its own."""
    names = [name, *(re.sub(pattern, new, name) for pattern, new in _RENAMED)]
    if own := next((each for each in names if each in stored), None):
        yield own, tensor
        return
    stacks = filter(None, map(_STACK.fullmatch, names))
    stack = next((each for each in stacks if f"{each[1]}.0.down_proj.weight" in stored), None)
    parts = stack[2].split("_") if stack else []
    if stack is None or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
        yield name, tensor
        return
    count, rows, columns = tensor.shape
    for index, data in enumerate(np.split(tensor.read(), count * len(parts))):
        own = f"{stack[1]}.{index // len(parts)}.{parts[index % len(parts)]}_proj.weight"
        yield own, TensorData.of((rows // len(parts), columns), tensor.stored_type, data)
