"""Resolves the settings against the model's own files, and refuses contradictions."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from seriatim.cluster.config.quantization import read_quantized_spec
from seriatim.cluster.config.settings import Settings
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.config.worker import LoraLimits, Speculation, WorkerConfig
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.errors import StartupError
from seriatim.workers.models.read_spec import optional_keys
from seriatim.workers.models.read_vision import flatten
from seriatim.workers.protocol.sampling_params import MAX_SCALE
from seriatim.workers.spec_decode.checkpoints import open_draft

_GENERATION_CONFIG = "generation_config.json"


class SamplingDefaults(BaseModel):
    """The keys of generation_config.json that stand in for fields a request leaves out."""

    model_config = ConfigDict(frozen=True)

    temperature: float = Field(1.0, ge=0, le=MAX_SCALE)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1 / MAX_SCALE, le=MAX_SCALE)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    skip_special_tokens: bool = True
    max_new_tokens: int | None = Field(None, ge=1)
    # As in vLLM, the operator's max_new_tokens also limits a request's own, and the publisher's does not.
    caps_tokens: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, as read under the settings."""

    config: WorkerConfig
    defaults: SamplingDefaults
    eos_token_ids: frozenset[int]
    tokenizer: ModelSource


def open_checkpoint(settings: Settings) -> Checkpoint:
    """Reads only the small JSON files. A device that is still `auto` is taken for the CPU."""
    source = ModelSource(settings.model, settings.revision, settings.download_dir).pinned()
    model_config = _override(flatten(read_json(source.require("config.json"))), settings.hf_overrides)
    spec = read_quantized_spec(source, model_config, settings.quantization)
    shard(spec, settings.tensor_parallel_size, settings.enable_expert_parallel)
    _check_fit(settings, spec)
    max_model_len = settings.max_model_len if isinstance(settings.max_model_len, int) else spec.max_positions
    if max_model_len > spec.max_positions:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's max_position_embeddings, "
            f"{spec.max_positions}. Lower it, or raise that with --hf-overrides"
        )
    stored_dtype = model_config.get("dtype") or model_config.get("torch_dtype")
    automatic_dtype = "float16" if stored_dtype == "float16" else "bfloat16"
    on_gpu = settings.device == "cuda"
    config = WorkerConfig(
        source=source,
        spec=spec.for_length(max_model_len),
        dtype=automatic_dtype if settings.dtype == "auto" else settings.dtype,
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or (2048 if on_gpu else 512),
        block_size=settings.block_size,
        max_logprobs=spec.vocab_size if settings.max_logprobs < 0 else settings.max_logprobs,
        num_blocks=settings.num_gpu_blocks_override,
        kv_cache_bytes=settings.kv_cache_memory_bytes,
        device="cuda" if on_gpu else "cpu",
        cuda_graphs=on_gpu and not settings.enforce_eager,
        gpu_memory_utilization=settings.gpu_memory_utilization,
        gpus_per_worker=settings.gpus_per_worker,
        expert_parallel=settings.enable_expert_parallel,
        processed_logprobs=settings.logprobs_mode == "processed_logprobs",
        image_encoder_threads=settings.image_encoder_threads,
        speculation=_speculation(settings, spec),
        matrix_instructions=settings.cpu_instructions == "auto",
        peer_gathers=not settings.disable_custom_all_reduce,
        fp8_cache=settings.kv_cache_dtype == "fp8",
        lora=LoraLimits(settings.max_loras, settings.max_lora_rank) if settings.enable_lora else None,
        returns_routed_experts=settings.enable_return_routed_experts,
        num_stages=settings.pipeline_parallel_size,
        auto_batched_tokens=on_gpu and settings.max_num_batched_tokens is None,
        auto_model_len=settings.max_model_len == "auto",
    )

    generation = read_json(path) if (path := source.find(_GENERATION_CONFIG)) else {}
    eos_token_ids = _token_ids(model_config.get("eos_token_id")) | _token_ids(generation.get("eos_token_id"))
    tokenizer = source
    if settings.tokenizer not in (None, settings.model):
        tokenizer = ModelSource(str(settings.tokenizer), None, settings.download_dir).pinned(
            "tokenizer_config.json"
        )
    return Checkpoint(config, _defaults(settings, generation), eos_token_ids, tokenizer)


def spec_of(source: ModelSource, config: dict[str, Any], settings: Settings) -> ModelSpec:
    """Of another config.json, under the same settings."""
    return read_quantized_spec(
        source, _override(flatten(config), settings.hf_overrides), settings.quantization
    )


def _check_fit(settings: Settings, spec: ModelSpec) -> None:
    if settings.enable_return_routed_experts and (not spec.experts or spec.table_windows[0]):
        raise StartupError(
            "--enable-return-routed-experts needs a model with experts, and a layer with no window"
        )
    if (stages := settings.pipeline_parallel_size) == 1:
        return
    obstacles = {
        f"this model has only {spec.num_layers} layers": stages > spec.num_layers,
        "this model's layers share inputs or caches": any(
            map(spec.options.get, ("reads_tokens", "num_shared_layers"))
        ),
        "it does not work with --speculative-config": settings.speculative_config,
        "it does not work with --enable-return-routed-experts": settings.enable_return_routed_experts,
    }
    for obstacle, is_met in obstacles.items():
        if is_met:
            raise StartupError(f"--pipeline-parallel-size is {stages}, but {obstacle}")


def _speculation(settings: Settings, spec: ModelSpec) -> Speculation | None:
    if (given := settings.speculative_config) is None or not given.has_model:
        return given.resolved if given else None
    source = ModelSource(str(given.model), given.revision, settings.download_dir)
    method, checkpoint = open_draft(source, given.method, spec)
    return replace(given.resolved, method=method, checkpoint=checkpoint)


def _override(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(overrides.keys() - config.keys() - optional_keys()):
        raise StartupError(
            f"--hf-overrides names {', '.join(unknown)}, which this model's config does not have"
        )
    config = dict(config)
    if "rope_parameters" in overrides:  # An override wins over the other spelling of the same option.
        config.pop("rope_scaling", None)
    for key in ("rope_parameters", "rope_scaling"):
        if "rope_theta" in overrides and isinstance(config.get(key), dict):
            config[key] = {**config[key], "rope_theta": overrides["rope_theta"]}
    return config | overrides


def _defaults(settings: Settings, generation: dict[str, Any]) -> SamplingDefaults:
    if settings.generation_config == "vllm":
        generation = {}
    elif settings.generation_config != "auto":
        other = ModelSource(settings.generation_config, None, settings.download_dir)
        generation = read_json(other.require(_GENERATION_CONFIG))
    overrides = settings.override_generation_config
    known = [key for key in SamplingDefaults.model_fields if key != "caps_tokens"]
    if unknown := sorted(overrides.keys() - known):
        raise StartupError(f"--override-generation-config takes {', '.join(known)}, and not {unknown[0]}")
    given = {key: value for key, value in (generation | overrides).items() if value is not None}
    given["caps_tokens"] = settings.generation_config != "auto" or "max_new_tokens" in overrides
    try:
        return SamplingDefaults.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = f"is {error['input']!r}: {error['msg']}"
        if (key := error["loc"][0]) in overrides:
            raise StartupError(f"{key} in --override-generation-config {problem}") from None
        raise StartupError(
            f"{key} in {_GENERATION_CONFIG} {problem}. "
            "--generation-config vllm leaves the file's defaults aside"
        ) from None


def _token_ids(value: Any) -> frozenset[int]:
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"the model's eos_token_id must be an id or a list of ids, not {value!r}")
    return frozenset(ids)
