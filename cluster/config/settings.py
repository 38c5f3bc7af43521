"""Every setting, declared once. The command's flags, the YAML keys and the reference all come from here."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from seriatim.cluster.config.parser_names import ReasoningParserName, ToolParserName
from seriatim.cluster.config.setting_types import (
    AS_JSON_TEXT,
    Autoscaling,
    CacheDtype,
    Count,
    Date,
    Dtype,
    JsonObject,
    Keys,
    Listed,
    LogLevel,
    LoraModules,
    Media,
    MediaLimits,
    ModelLength,
    Names,
    Share,
    SpeculativeConfig,
    StructuredOutputsConfig,
    Text,
    WeightTransferConfig,
    hosts,
    json_object,
    origins,
    template_variables,
)
from seriatim.workers.loader.quantization.registry import method_named


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


class Settings(BaseModel):
    """The settings of one deployment."""

    # An error would otherwise quote its input, which may hold an API key.
    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False, hide_input_in_errors=True
    )

    model: Text = Field(description="A hub name, or a folder with a config.json and safetensors weights.")
    served_model_name: Names = Field(
        (),
        description="The names that requests may use; replies carry the first. By default, `model` as given.",
    )
    revision: Text | None = Field(None, description="The hub branch, tag or commit. By default, main.")
    download_dir: Text | None = Field(
        None, description="Where to keep downloads. By default, the hub's cache."
    )
    tokenizer: Text | None = Field(
        None, description="A hub name or folder for the tokenizer, if not the model's."
    )
    hf_overrides: JsonObject = Field(
        {}, description="A JSON object whose keys replace those of the model's config.json."
    )
    generation_config: Text = Field(
        "auto",
        description="Where sampling defaults come from: `auto` for the model's generation_config.json, "
        "`vllm` for neutral defaults, or a folder that holds such a file.",
    )
    override_generation_config: JsonObject = Field(
        {},
        description="A JSON object whose keys replace those of that file. Its `max_new_tokens` limits every "
        "request.",
    )
    dtype: Dtype = Field(
        "auto",
        description="The type of the weights and the KV cache: auto, bfloat16, float16 or float32. "
        "`auto` is the checkpoint's own, except that float32 becomes bfloat16.",
    )
    quantization: Annotated[Text, AfterValidator(method_named)] | None = Field(
        None,
        description="The format that the weights must have, of [those served](quantization.md). By "
        "default, the checkpoint's own. `fp8` also quantises a 16-bit checkpoint as it loads.",
    )
    chat_template: Text | None = Field(
        None,
        description="A Jinja chat template, as a file's path or the text itself. By default, the model's.",
    )
    default_chat_template_kwargs: Annotated[JsonObject, AfterValidator(template_variables)] = Field(
        {}, description="A JSON object of variables for the chat template. A request's own win over them."
    )
    template_date: Date | None = Field(
        None,
        description="The date that chat templates are told, as 2030-01-31, unless a request gives its own. "
        "By default, today in UTC.",
    )
    allow_control_tokens_in_messages: bool = Field(
        False, description="Read a control token's spelling in a message as that token, and not as text."
    )
    reasoning_parser: ReasoningParserName = Field(
        "auto",
        description="How the model marks its reasoning: a parser that [Tools](tools.md) lists, or none. "
        "`auto` tells from its template and tokens.",
    )
    tool_call_parser: ToolParserName = Field(
        "auto",
        description="How the model calls tools: a parser that [Tools](tools.md) lists, or none. "
        "`auto` tells from its template and tokens.",
    )
    enable_auto_tool_choice: bool = Field(True, description="Let the model decide whether to call a tool.")
    response_store_bytes: Count = Field(
        512 << 20, description="The memory for stored responses. When it is full, the oldest go first."
    )
    response_store_ttl_s: float = Field(
        3600, gt=0, description="Seconds for which a response stays stored once it has ended."
    )
    structured_outputs_config: Annotated[
        StructuredOutputsConfig, BeforeValidator(json_object), AS_JSON_TEXT
    ] = Field(
        default_factory=StructuredOutputsConfig,
        description="A JSON object. Its `disable_any_whitespace` puts all constrained JSON on one line.",
    )
    grammar_timeout_s: float = Field(
        5, gt=0, le=3600, description="Seconds of processor time in which a schema or grammar must compile."
    )
    limit_mm_per_prompt: Media = Field(
        default_factory=MediaLimits,
        description="A JSON object. Its `image` is the most images in a prompt, by default 32. With 0, no "
        "vision tower is loaded.",
    )
    language_model_only: bool = Field(False, description="Load no vision tower, and refuse images.")
    mm_processor_kwargs: JsonObject = Field(
        {}, description="A JSON object of options for the image processor. A request's own win over them."
    )
    allowed_media_domains: Annotated[Names, AfterValidator(hosts)] = Field(
        (), description="The hosts from which images may be fetched. By default, none."
    )
    image_cache_bytes: Count = Field(
        2 << 30, description="The memory for encoded images. New ones wait while those in use fill it."
    )
    image_encoder_threads: Count = Field(
        2,
        description="The vision tower's threads on a CPU. They can change its bits, and so the fingerprint.",
    )
    image_timeout_s: float = Field(
        1800, gt=0, description="Seconds that one image may take to encode, before the encoder is restarted."
    )
    max_model_len: ModelLength | None = Field(
        None,
        description="The most tokens of prompt plus output. By default, the model's limit. With `auto` "
        "or -1, as much of that as the KV cache holds.",
    )
    max_logprobs: int = Field(
        20,
        ge=-1,
        description="The most alternatives a request may ask for at each token, or -1 for no limit.",
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        "raw_logprobs",
        description="Which logprobs a sampled token gets: raw_logprobs, the model's own, or "
        "processed_logprobs, those that it was drawn from.",
    )
    enable_return_routed_experts: bool = Field(
        False, description="Give each choice the experts that its tokens went to."
    )
    weight_transfer_config: (
        Annotated[WeightTransferConfig, BeforeValidator(json_object), AS_JSON_TEXT] | None
    ) = Field(
        None, description="A JSON object. With it, a trainer can pause the server and update its weights."
    )
    enable_sleep_mode: bool = Field(
        False, description="Let a trainer pause the server, and have it free its memory."
    )
    enable_lora: bool = Field(False, description="Serve LoRA adapters beside the model.")
    lora_modules: LoraModules = Field(
        (), description="The adapters to start with, each as NAME=PATH. A path is a folder or a hub name."
    )
    max_loras: Annotated[Count, Field(le=256)] = Field(
        8, description="The most adapters in one step. Others take turns. It changes no result."
    )
    max_lora_rank: Annotated[Count, Field(le=512)] = Field(
        16, description="The highest rank that an adapter may have. It changes no result."
    )
    max_cpu_loras: Count | None = Field(
        None, description="The most adapters in a worker's host memory. By default, 4 × `max_loras`."
    )
    allow_runtime_lora_updating: bool = Field(
        False,
        description="Let clients load and unload adapters, as `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1` does.",
    )
    return_tokens_as_token_ids: bool = Field(
        False, description="Name tokens `token_id:N` in logprobs, unless a request says otherwise."
    )
    enable_force_include_usage: bool = Field(
        False, description="Put the usage in every chunk of every stream."
    )
    max_num_seqs: Count = Field(256, description="The most sequences running at once. Others wait.")
    max_num_batched_tokens: Count | None = Field(
        None,
        description="The most tokens in one forward pass. Longer prompts are computed in chunks. "
        "By default, 8192 on a GPU of Hopper or later with 70 GiB, 2048 on another GPU, and 512 on a CPU.",
    )
    async_scheduling: bool = Field(True, description="Plan the next step while the last one runs.")
    max_decode_steps: Count = Field(
        32,
        description="The most decode steps in one call to the workers. Several are taken only when "
        "tokens come faster than they could be sent one by one.",
    )
    max_stream_delay_s: float | None = Field(
        None,
        ge=0,
        le=10,
        description="How long a stream's later tokens may be held, when streams are many, to send them in "
        "fewer messages. By default, 0.5 on a CPU and 0 on a GPU.",
    )
    speculative_config: Annotated[SpeculativeConfig, BeforeValidator(json_object), AS_JSON_TEXT] | None = (
        Field(
            None,
            description="A JSON object. With it, a pass also checks tokens guessed from earlier text, or by "
            "a smaller `model`. It changes no result.",
        )
    )
    enable_prefix_caching: bool = Field(
        True, description="Reuse the KV blocks of earlier prompts and outputs."
    )
    kv_cache_dtype: CacheDtype = Field(
        "auto",
        description="The type of the KV cache: `auto` for the model's, or fp8, which holds twice the tokens.",
    )
    block_size: Count = Field(16, description="Tokens in a KV block. Multiples of 16 are fastest.")
    num_gpu_blocks_override: Count | None = Field(
        None, description="The number of KV blocks, on CPUs too. It overrides `kv_cache_memory_bytes`."
    )
    kv_cache_memory_bytes: Count | None = Field(
        None,
        description="Each worker's KV cache size. By default, on a GPU, what `gpu_memory_utilization` "
        "leaves; on a CPU, 4 GiB or one full context, whichever is more, within half of the free memory.",
    )
    device: Literal["auto", "cuda", "cpu"] = Field(
        "auto", description="Where workers compute: auto, cuda or cpu. `auto` is cuda if Ray has a GPU."
    )
    gpu_memory_utilization: Share = Field(
        0.9,
        description="The part of its GPU's memory that a worker fills, with the model and then the cache.",
    )
    gpus_per_worker: Share = Field(
        1.0,
        description="The part of a GPU that each worker reserves from Ray. Below 1, other work can share the "
        "GPU, and `gpu_memory_utilization` applies to that part.",
    )
    enforce_eager: bool = Field(False, description="Do without CUDA graphs. It changes no result.")
    disable_custom_all_reduce: bool = Field(
        False,
        description="Gather through NCCL alone, and never through the other GPUs' memory. It changes no "
        "result.",
    )
    tensor_parallel_size: Count = Field(1, description="How many workers share the model.")
    pipeline_parallel_size: Count = Field(
        1,
        description="How many stages share the model's layers, each on `tensor_parallel_size` workers. "
        "It changes no result.",
    )
    enable_expert_parallel: bool = Field(
        False,
        description="Give each worker some whole experts, in place of some columns of every expert. "
        "It changes no result.",
    )
    threads_per_worker: Count | None = Field(
        None,
        description="A CPU worker's compute threads. By default, a node's cores divided among its workers.",
    )
    cpu_instructions: Literal["auto", "portable"] = Field(
        "auto",
        description="With `auto`, a bfloat16 model uses a CPU's AMX or AVX512-BF16, which the fingerprint "
        "names. With `portable`, every x86-64 CPU gives the same bits.",
    )
    cpus_per_worker: float = Field(
        0.01,
        ge=0.001,
        description="The Ray CPUs that each worker reserves. Raise it on a shared cluster to keep other work "
        "off the worker's cores, or to spread workers over nodes.",
    )
    data_parallel_size: Count = Field(
        1, description="How many engines, each with a copy of the model on workers of its own."
    )
    autoscaling_config: Annotated[Autoscaling, BeforeValidator(json_object)] | None = Field(
        None,
        description="A JSON object. With it, the number of engines follows the load, up to `max_replicas`.",
    )
    max_replicas_per_node: Annotated[Count, Field(le=100)] | None = Field(
        None, description="The most engines on one node. By default they are spread, but not strictly."
    )
    api_server_count: Count = Field(1, description="How many ingress replicas.")
    ingress_on_head: bool = Field(
        True,
        description="Let the ingress and the response store run on Ray's head. Without it, each reserves a "
        "little CPU, and so keeps off a head that has none.",
    )
    routing_policy: Literal["prefix", "round_robin"] = Field(
        "prefix",
        description="Which engine gets a request: by `prefix`, one that holds its prompt unless that one is "
        "much busier, or by `round_robin`.",
    )
    scheduling_policy: Literal["priority", "fcfs"] = Field(
        "priority", description="Whether a request's `priority` counts: priority, or fcfs to ignore it."
    )
    max_open_requests: Count = Field(
        2048, description="The most requests that an ingress replica works on. Others get a 429."
    )
    max_queued_seqs: Count = Field(
        4096,
        description="A request gets a 429 if so many of its key's sequences are ahead at every engine.",
    )
    max_reply_bytes: Count = Field(
        1 << 30,
        description="The largest reply, as reckoned from its request. An ingress replica makes twice as much "
        "at once, and further large replies wait.",
    )
    enable_event_ids: bool = Field(
        True, description="Give each event of a stream an `id`, from which a client can resume."
    )
    request_timeout_s: float | None = Field(
        None, gt=0, description="The most seconds that any request may take. By default, no limit."
    )
    max_failovers: int = Field(
        4,
        ge=0,
        description="How many times a request is resumed after an engine failed while running it. "
        "With 0, no failure of any kind is survived.",
    )
    failover_timeout_s: float = Field(
        600, gt=0, description="Seconds for which a request waits while no engine can take it."
    )
    health_timeout_s: float = Field(
        10,
        ge=1,
        description="Seconds of silence after which a worker, an engine or an output actor counts as frozen.",
    )
    step_timeout_s: float = Field(
        300,
        gt=0,
        description="Seconds in which workers that have work must finish a layer, or be replaced.",
    )
    shutdown_timeout: float = Field(
        20, ge=0, description="Seconds that a stopping server or replica gives its open requests."
    )
    api_key: Keys = Field(
        (),
        description="Keys, one of which every route but /health and /ping needs as a bearer token. "
        "By default, that of `SERIATIM_API_KEY` or `VLLM_API_KEY`, if either is set.",
    )
    allowed_origins: Annotated[Listed, AfterValidator(origins)] = Field(
        (), description="The origins whose pages a browser lets call the server, or `*`. By default, none."
    )
    allowed_methods: Listed = Field(
        ("*",), description="The methods that those pages may use. By default, any."
    )
    allowed_headers: Listed = Field(("*",), description="The headers that they may send. By default, any.")
    allow_credentials: bool = Field(False, description="Let them send cookies.")
    log_level: LogLevel = Field(
        "info", description="The least that is logged: debug, info, warning or error."
    )
    disable_log_stats: bool = Field(False, description="Log no line of throughput while requests run.")
    enable_log_requests: bool = Field(
        False, description="Log a line for each request, with its ids, counts and times and none of its text."
    )
    disable_fastapi_docs: bool = Field(False, description="Turn off /docs, /redoc and /openapi.json.")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), list(cls.model_fields), n=1)
                raise ValueError(
                    f"unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else "")
                )
        return {key: value for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _check_engines(self) -> "Settings":
        if not self.min_engines <= self.max_engines >= self.data_parallel_size:
            raise ValueError(
                "autoscaling_config's max_replicas is below its min_replicas or data_parallel_size"
            )
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> "Settings":
        names = [*self.model_names, *(module.name for module in self.lora_modules)]
        if (self.lora_modules or self.allow_runtime_lora_updating) and not self.enable_lora:
            raise ValueError("lora_modules and allow_runtime_lora_updating need enable_lora")
        if twice := next((each.name for each in self.lora_modules if names.count(each.name) > 1), None):
            raise ValueError(f"lora_modules has the name {twice!r}, which the model or another adapter has")
        if self.num_host_adapters < self.max_loras:
            raise ValueError("max_cpu_loras is below max_loras")
        return self

    @property
    def num_host_adapters(self) -> int:
        return self.max_cpu_loras or 4 * self.max_loras

    @property
    def is_controlled(self) -> bool:
        """Whether a trainer may pause it."""
        return self.weight_transfer_config is not None or self.enable_sleep_mode

    @property
    def workers_per_engine(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def min_engines(self) -> int:
        return (self.autoscaling_config and self.autoscaling_config.min_replicas) or self.data_parallel_size

    @property
    def max_engines(self) -> int:
        return self.autoscaling_config.max_replicas if self.autoscaling_config else self.data_parallel_size

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt.image

    @property
    def stream_delay_s(self) -> float:
        if self.max_stream_delay_s is not None:
            return self.max_stream_delay_s
        return 0.0 if self.device == "cuda" else 0.5

    @property
    def plans_in_flight(self) -> int:
        return max(self.pipeline_parallel_size, 2 if self.async_scheduling else 1)
