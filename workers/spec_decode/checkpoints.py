"""Reads the config.json of a draft model or an EAGLE-3 head, and checks it against the served model."""

from dataclasses import replace

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.config.values import Config, flag, listed, section, size
from seriatim.workers.config.worker import DraftCheckpoint
from seriatim.workers.errors import StartupError
from seriatim.workers.models.read_spec import read_spec

_MOST_PADDING = 1024  # Models of one family pad their vocabularies differently.
_UNSUPPORTED = ("norm_before_fc", "fc_norm", "norm_output", "parallel_drafting")
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


def open_draft(source: ModelSource, method: str | None, target: ModelSpec) -> tuple[str, DraftCheckpoint]:
    """With no method, the config tells which of the two it is."""
    try:
        source = source.pinned()
        config = read_json(source.require("config.json"))
        names = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
        method = method or ("eagle3" if "eagle3" in names or "draft_vocab_size" in config else "draft_model")
        spec = _head_spec(config, target) if method == "eagle3" else read_spec(config)
        if spec.cache_layout.states:
            raise StartupError("it has recurrent layers, which cannot go back over a wrong draft")
        if abs(spec.vocab_size - target.vocab_size) > _MOST_PADDING:
            raise StartupError(
                f"its tokenizer has {spec.vocab_size} tokens, and the served model's {target.vocab_size}"
            )
    except StartupError as error:
        raise StartupError(f"the model of --speculative-config cannot be used: {error}") from None
    return method, DraftCheckpoint(source, spec)


def _head_spec(given: Config, target: ModelSpec) -> ModelSpec:
    """The speculators library nests the layer's config, and the original release does not."""
    config = {key: value for key, value in given.items() if value is not None}
    layer = section(config, "transformer_layer_config") or config
    own = {**config, **section(config, "eagle_config")}
    unsupported = [name for name in _UNSUPPORTED if flag(own, name)]
    unsupported += [] if own.get("use_aux_hidden_state", True) else ["use_aux_hidden_state"]
    unsupported += [] if layer.get("model_type", "llama") == "llama" else ["model_type"]
    unsupported += [] if layer.get("num_hidden_layers") == 1 else ["num_hidden_layers"]
    if unsupported:
        raise StartupError(f"an EAGLE-3 head with its value of {unsupported[0]} is not supported")
    spec = read_spec({**layer, "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False})
    if own.get("target_hidden_size", spec.hidden_size) != target.hidden_size:
        raise StartupError(
            f"the head was made for another width than the served model's {target.hidden_size}"
        )
    aux_layers = listed(own, _AUX_LAYERS) or [2, target.num_layers // 2, target.num_layers - 3]
    if not all(layer in range(target.num_layers) for layer in aux_layers):
        raise StartupError(
            f"the head reads the layers {aux_layers}, and the served model has {target.num_layers}"
        )
    options = {
        "aux_layers": sorted(aux_layers),
        "draft_vocab_size": size({"draft_vocab_size": spec.vocab_size, **own}, "draft_vocab_size"),
        "norm_before_residual": flag(
            {"norm_before_residual": layer is not config, **own}, "norm_before_residual"
        ),
    }
    return replace(spec, options=options)
