"""The arguments of the control routes, as vLLM names them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from seriatim.cluster.api.inputs.fields import Fields, Int, Items
from seriatim.cluster.protocol.state import PauseMode

Label = Annotated[
    str, Field(min_length=1, max_length=256), BeforeValidator(lambda v: str(v) if type(v) is int else v)
]
Name = Annotated[str, Field(min_length=1, max_length=4096)]
BufferBytes = Annotated[Int, Field(ge=16)]
DEFAULT_BUFFER_BYTES = 1 << 30


class Pause(Fields):
    """Of /pause."""

    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # Older clients' way to say `wait`.


class Sleep(Fields):
    """Of /sleep."""

    level: Int = Field(1, ge=0, le=2)
    mode: PauseMode = "abort"


class WakeUp(Fields):
    """Of /wake_up."""

    tags: Annotated[
        Items[Literal["weights", "kv_cache", "scheduling"]],
        BeforeValidator(lambda v: [v] if isinstance(v, str) else v),
    ] = []


class Labelled(Fields):
    """Of /finish_weight_update."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"baseline": ()}

    weight_version: Label | None = None


class NewLabel(Fields):
    """Of /update_weight_version."""

    new_version: Label


class Reload(Labelled):
    """The keyword arguments of reload_weights."""

    is_strict = True
    unsupported = {"is_checkpoint_format": (True,)}

    weights_path: Name | None = None


class CollectiveRpc(Fields):
    """Of /collective_rpc."""

    method: Literal["reload_weights"]
    args: Items[Any] = Field([], max_length=0)
    kwargs: Reload = Field(default_factory=lambda: Reload.model_validate({}))


class InitInfo(Fields):
    """How to join the trainer's NCCL group."""

    unsupported = {"use_load_plan": (False,)}

    master_address: Name | None = None
    master_port: Int | None = Field(None, ge=1, le=65535)
    nccl_unique_id_b64: Name | None = None
    rank_offset: Int = Field(ge=1)
    world_size: Int = Field(ge=2)
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES


class InitTransfer(Fields):
    """Of /init_weight_transfer_engine."""

    init_info: InitInfo


class UpdateInfo(Fields):
    """The tensors that the trainer is about to broadcast."""

    unsupported = {"is_checkpoint_format": (True,)}

    names: Items[Name] = Field(min_length=1)
    dtype_names: Items[str]
    shapes: Items[Items[Annotated[Int, Field(ge=0)]]]
    src: Int = Field(0, ge=0)
    packed: bool = False
    packed_buffer_size_bytes: BufferBytes = DEFAULT_BUFFER_BYTES


class UpdateWeights(Fields):
    """Of /update_weights."""

    update_info: UpdateInfo


class UnloadAdapter(Fields):
    """Of /v1/unload_lora_adapter."""

    lora_name: Name


class LoadAdapter(UnloadAdapter):
    """Of /v1/load_lora_adapter."""

    lora_path: Name
    load_inplace: bool = False
