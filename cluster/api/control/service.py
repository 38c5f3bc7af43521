"""The control routes, apart from how they are reached. Each is a method here and on the Python handle."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NamedTuple

from seriatim.cluster.api.control import protocol
from seriatim.cluster.api.inputs.parsing import parse
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.coordinator import refused_update
from seriatim.cluster.control.follower import Call
from seriatim.cluster.control.sources import as_tensor_data
from seriatim.cluster.protocol.errors import RequestError, bad_field, brief, unavailable
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.protocol.state import Adapter
from seriatim.workers.distributed.weight_receiver import Announced, Rendezvous
from seriatim.workers.protocol.tensors import STORED_TYPES

Feature = Literal["trainer", "weights", "sleep", "adapters"]
_SWITCHES: dict[Feature, tuple[Callable[[Settings], object], str]] = {
    "trainer": (lambda settings: settings.is_controlled, "--weight-transfer-config or --enable-sleep-mode"),
    "weights": (lambda settings: settings.weight_transfer_config, "--weight-transfer-config"),
    "sleep": (lambda settings: settings.enable_sleep_mode, "--enable-sleep-mode"),
    "adapters": (
        lambda settings: settings.allow_runtime_lora_updating,
        "--enable-lora and --allow-runtime-lora-updating",
    ),
}


class Route(NamedTuple):
    """A method of `Controls`. Its arguments are those of the query and of any JSON body."""

    verb: str
    path: str
    feature: Feature

    @property
    def method(self) -> str:
        return self.path.rpartition("/")[2]


ROUTES = (
    Route("POST", "/pause", "trainer"),
    Route("POST", "/resume", "trainer"),
    Route("GET", "/is_paused", "trainer"),
    Route("POST", "/reset_prefix_cache", "trainer"),
    Route("GET", "/server_info", "trainer"),
    Route("GET", "/get_world_size", "trainer"),
    Route("POST", "/sleep", "sleep"),
    Route("POST", "/wake_up", "sleep"),
    Route("GET", "/is_sleeping", "sleep"),
    Route("POST", "/collective_rpc", "weights"),
    Route("POST", "/init_weight_transfer_engine", "weights"),
    Route("POST", "/shutdown_weight_transfer_engine", "weights"),
    Route("POST", "/start_weight_update", "weights"),
    Route("POST", "/update_weights", "weights"),
    Route("POST", "/finish_weight_update", "weights"),
    Route("POST", "/update_weight_version", "weights"),
    Route("GET", "/weight_info", "weights"),
    Route("POST", "/v1/load_lora_adapter", "adapters"),
    Route("POST", "/v1/unload_lora_adapter", "adapters"),
)
_STORED_TYPE = {name: stored for stored, (name, _) in STORED_TYPES.items()}


class Controls:
    """Validates a call, and has the coordinator carry it out.

    `check_adapter` has an engine try one, and `refresh` waits until the ingress has heard from the engines.
    """

    def __init__(
        self,
        model: ServedModel,
        coordinator: Call,
        check_adapter: Callable[[Adapter], Awaitable[None]],
        refresh: Callable[[], Awaitable[None]],
    ) -> None:
        self._model = model
        self._coordinator = coordinator
        self._check_adapter = check_adapter
        self._refresh = refresh

    def check_on(self, route: Route) -> None:
        is_on, flags = _SWITCHES[route.feature]
        if not is_on(self._model.settings):
            raise RequestError(
                f"{route.path} is off; start the server with {flags}", status=404, code="unknown_url"
            )

    async def run(self, route: Route, arguments: Any) -> Json | str:
        self.check_on(route)
        reply: Json | str = await getattr(self, route.method)(arguments)
        return reply

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            answer = await self._coordinator(method, *arguments)
        except Exception as error:
            raise unavailable(f"the coordinator was lost ({brief(error)})") from None
        if isinstance(answer, RequestError):
            raise answer
        return answer

    async def _change_weights(self, method: str, *arguments: Any) -> None:
        await self._call(method, *arguments)
        await self._refresh()

    async def pause(self, given: Any) -> Json:
        asked, _ = parse(protocol.Pause, given)
        await self._call(
            "pause", "wait" if asked.wait_for_inflight_requests else asked.mode, asked.clear_cache
        )
        return {"status": "paused"}

    async def resume(self, given: Any) -> Json:
        await self._call("resume")
        return {"status": "resumed"}

    async def is_paused(self, given: Any) -> Json:
        return {"is_paused": (await self._call("state")).halt is not None}

    async def reset_prefix_cache(self, given: Any) -> Json:
        await self._call("reset_prefix_cache")
        return {"success": True}

    async def server_info(self, given: Any) -> Json:
        """The parts of vLLM's that trainers read. Every engine takes every update, so they count as one."""
        model = self._model
        settings = model.settings
        transfer = settings.weight_transfer_config
        lora = {"max_lora_rank": settings.max_lora_rank, "max_loras": settings.max_loras}
        served = {
            "model": settings.model,
            "dtype": f"torch.{model.dtype}",
            "max_model_len": model.max_model_len,
        }
        degrees = settings.model_dump(include={"tensor_parallel_size", "pipeline_parallel_size"})
        config = {
            "model_config": served | settings.model_dump(include={"logprobs_mode", "enable_sleep_mode"}),
            "parallel_config": degrees | {"data_parallel_size": 1},
            "weight_transfer_config": transfer.model_dump() if transfer else None,
            "lora_config": lora | {"max_cpu_loras": settings.num_host_adapters}
            if settings.enable_lora
            else None,
        }
        return {"vllm_config": config}

    async def get_world_size(self, given: Any) -> Json:
        """One process joins a trainer's NCCL group, for all the workers."""
        return {"world_size": 1}

    async def sleep(self, given: Any) -> Json:
        asked, _ = parse(protocol.Sleep, given)
        await self._call("sleep", asked.level, asked.mode)
        return {"status": "sleeping", "level": asked.level}

    async def wake_up(self, given: Any) -> Json:
        tags = parse(protocol.WakeUp, given)[0].tags
        return {"status": "awake" if await self._call("wake_up", tags) else "sleeping", "tags": tags or None}

    async def is_sleeping(self, given: Any) -> Json:
        return {"is_sleeping": (await self._call("state")).sleep is not None}

    async def collective_rpc(self, given: Any) -> Json:
        asked = parse(protocol.CollectiveRpc, given)[0].kwargs
        await self._change_weights("reload_weights", asked.weights_path, asked.weight_version)
        return {"results": [None] * self._model.settings.workers_per_engine}

    async def init_weight_transfer_engine(self, given: Any) -> Json:
        info = parse(protocol.InitTransfer, given)[0].init_info
        if bool(info.nccl_unique_id_b64) == bool(info.master_address and info.master_port):
            raise bad_field("init_info", "needs either nccl_unique_id_b64, or master_address and master_port")
        if info.world_size != info.rank_offset + 1:
            problem = f"must be {info.rank_offset + 1}: this server is one rank, as /get_world_size says"
            raise bad_field("init_info.world_size", problem)
        place = (info.nccl_unique_id_b64, info.master_address, info.master_port)
        buffer_bytes = info.packed_buffer_size_bytes if info.packed else None
        await self._call("join_trainer", Rendezvous(info.rank_offset, info.world_size, *place), buffer_bytes)
        return {"message": "Weight transfer initialized"}

    async def shutdown_weight_transfer_engine(self, given: Any) -> Json:
        await self._call("leave_trainer")
        return {"message": "Weight transfer shut down"}

    async def start_weight_update(self, given: Any) -> Json:
        await self._call("start_weight_update")
        return {"message": "Weight update started"}

    async def update_weights(self, given: Any) -> Json:
        """On the handle, `tensors` may be given in place of `update_info`.

        A failure spoils the open update.
        """
        try:
            if isinstance(given, Mapping) and "tensors" in given:
                await self._add_tensors(**given)
            else:
                await self._receive(parse(protocol.UpdateWeights, given)[0].update_info)
        except RequestError as error:
            await self._call("fail_weight_update", f"an earlier part failed: {error}")
            raise
        return {"message": "Weights updated"}

    async def _add_tensors(self, tensors: Any, **others: Any) -> None:
        label = parse(protocol.Labelled, others)[0].weight_version
        try:
            converted = await asyncio.to_thread(as_tensor_data, tensors)
        except (TypeError, ValueError) as error:
            raise refused_update(str(error)) from None
        await self._change_weights("add_tensors", converted, label)

    async def _receive(self, info: protocol.UpdateInfo) -> None:
        if not len(info.names) == len(info.dtype_names) == len(info.shapes):
            raise bad_field("update_info", "needs as many dtype_names and shapes as names")
        kinds = [name.removeprefix("torch.") for name in info.dtype_names]
        if unknown := set(kinds) - _STORED_TYPE.keys():
            raise bad_field(
                "update_info.dtype_names", f"{min(unknown)[:50]!r} is not one of {', '.join(_STORED_TYPE)}"
            )
        tensors = list(
            map(Announced, info.names, map(tuple, info.shapes), map(_STORED_TYPE.__getitem__, kinds))
        )
        buffer_bytes = info.packed_buffer_size_bytes if info.packed else None
        await self._change_weights("receive_tensors", tensors, buffer_bytes, info.src)

    async def finish_weight_update(self, given: Any) -> Json:
        await self._change_weights("finish_weight_update", parse(protocol.Labelled, given)[0].weight_version)
        return {"message": "Weight update finished"}

    async def update_weight_version(self, given: Any) -> Json:
        label = parse(protocol.NewLabel, given)[0].new_version
        await self._call("set_label", label)
        return {"success": True, "new_version": label}

    async def weight_info(self, given: Any) -> Json:
        return {"weight_version": (await self._call("state")).label}

    async def load_lora_adapter(self, given: Any) -> str:
        asked, _ = parse(protocol.LoadAdapter, given)
        adapter = await self._call("read_adapter", asked.lora_name, asked.lora_path, asked.load_inplace)
        await self._check_adapter(adapter)
        await self._call("add_adapter", adapter, asked.load_inplace)
        return f"Success: LoRA adapter '{asked.lora_name}' added successfully."

    async def unload_lora_adapter(self, given: Any) -> str:
        name = parse(protocol.UnloadAdapter, given)[0].lora_name
        await self._call("remove_adapter", name)
        return f"Success: LoRA adapter '{name}' removed successfully."
