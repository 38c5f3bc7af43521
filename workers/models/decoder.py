"""One rank's weights as modules: the embedding, a family's layers, the last norm and the head."""

from collections.abc import Callable
from types import SimpleNamespace

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.layers.embedding import Embedding, OutputLayer
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.models.registry import family_of


def unused_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """Of a checkpoint's tensors that are no part of the decoder. Layers past the last are for drafts."""
    family = family_of(spec.architecture)
    drafting = range(spec.num_layers, spec.num_layers + spec.options.get("num_draft_layers", 0))
    layers = (f"{root}.layers.{index}." for root in family.decoder_prefixes for index in drafting)
    return (*(spec.vision.tower_prefixes if spec.vision else ()), *family.unused_prefixes, *layers)


class Decoder:
    """Making it reads the weights.

    Of a pipeline's stages, the first has the embedding and the last the head.
    """

    def __init__(
        self, loader: LayerLoader, own_layers: range, after_layer: Callable[[], None] = lambda: None
    ) -> None:
        spec = loader.spec
        weights = loader.weights
        family = family_of(spec.architecture)
        known = spec.vision.decoder_prefixes if spec.vision else family.decoder_prefixes
        root = next((prefix for prefix in known if weights.has(f"{prefix}.norm.weight")), known[0])
        table = f"{root}.embed_tokens"
        head = "language_model.lm_head" if root == "language_model.model" else "lm_head"
        others = (f"{root}.layers.{index}." for index in range(spec.num_layers) if index not in own_layers)
        weights.ignore_under((*unused_prefixes(spec), *others))
        self.embedding = Embedding(loader, table, spec.hidden_size) if own_layers.start == 0 else None
        self.layers = []
        for index in own_layers:
            self.layers.append(family.layer(loader, f"{root}.layers.{index}", index))
            after_layer()
        stored = weights.take(f"{root}.norm.weight", (spec.hidden_size,))[:].float()
        stored = stored + family.final_norm_offset if family.final_norm_offset else stored
        self.norm = SimpleNamespace(weight=loader.keeper.tensor(stored / spec.logit_divisor))
        self.head = (
            OutputLayer(loader, head, table, self.embedding) if own_layers.stop == spec.num_layers else None
        )
        if len(own_layers) < spec.num_layers:
            weights.ignore_under((f"{table}.", f"{head}."))
        weights.check_nothing_left()
        self.keeper = loader.keeper
        self.lora_sites = loader.lora_sites
