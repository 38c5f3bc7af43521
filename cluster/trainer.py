"""The exact trainer as users make it: from the server's settings, able to save and push its weights."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.sources import as_tensor_data
from seriatim.cluster.text.tokenizer import Tokenizer
from seriatim.kernels.interface import Kernels
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.peft_files import CONFIG_FILE, TENSOR_FILE, read_adapter
from seriatim.workers.loader.reader import LazyTensor
from seriatim.workers.protocol.tensors import AdapterFiles
from seriatim.workers.train.module import ExactModule
from seriatim.workers.train.new_adapter import new_adapter

_PUSH_BYTES = 256 << 20  # In one call.
_SHARD_BYTES = 4 << 30
_COPIED = (".json", ".jinja", ".txt", ".model")  # The config, the tokenizer and the like.
_INDEX = "model.safetensors.index.json"


class Model(ExactModule):
    """A torch module that gives per-token logprobs, equal to those of a server on the same kind of device."""

    _adapter_config: dict[str, Any]

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        """It takes the server's settings. Those that change a server's logprobs change these alike."""
        device = "cuda" if torch.cuda.is_available() else "cpu"
        given = Settings.model_validate({"model": os.fspath(model), "device": device, **settings})
        alone = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "enable_expert_parallel": False}
        checkpoint = open_checkpoint(given.model_copy(update=alone))
        config = replace(checkpoint.config, lora=None, speculation=None, returns_routed_experts=False)
        tokenizer = Tokenizer(checkpoint.tokenizer, given.chat_template, config.spec.vision is not None)
        checkpoint.config.source.find("generation_config.json")  # Fetched, to be saved with the rest.
        vocab_limit = min(config.spec.vocab_size, len(tokenizer.vocabulary.pieces))
        return cls(config, _kernels(config, given.threads_per_worker), vocab_limit)

    def add_adapter(
        self,
        rank: int = 16,
        alpha: float | None = None,
        target_modules: Collection[str] | None = None,
        seed: int = 0,
    ) -> Self:
        """Freeze the model, and train a new LoRA adapter. By default it is on every dense projection."""
        if not (isinstance(rank, int) and rank > 0):
            raise ValueError(f"rank must be a whole number from 1, not {rank!r}")
        config = self.config
        self._allow_adapter(rank)
        sites = self._new_pass([1]).decoder.lora_sites
        self.config = config
        tensors = new_adapter(
            sites, rank, [target_modules] if isinstance(target_modules, str) else target_modules, seed
        )
        alpha = rank if alpha is None else alpha
        self._take_adapter(AdapterFiles({}, float(alpha), {}, False), tensors)
        targets = sorted({name.split(".")[-3] for name in tensors})
        self._adapter_config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha}
        self._adapter_config |= {"target_modules": targets, "base_model_name_or_path": config.source.name}
        return self

    def load_adapter(self, path: str | os.PathLike[str]) -> Self:
        """The same for one that PEFT saved, which may also be on the experts."""
        source = ModelSource(os.fspath(path), None, self.config.source.download_dir)
        _, files = read_adapter(source)
        tensors = {name: LazyTensor(each, torch.float32)[()] for name, each in files.tensors.items()}
        self._take_adapter(replace(files, tensors={}), tensors)
        self._adapter_config = read_json(source.require(CONFIG_FILE))
        return self

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """A checkpoint for transformers and for a server.

        With an adapter it is only that, as PEFT saves it.
        """
        (target := Path(folder)).mkdir(parents=True, exist_ok=True)
        if adapter := self.adapter_tensors():
            _save(adapter.items(), target / TENSOR_FILE)
            (target / CONFIG_FILE).write_text(json.dumps(self._adapter_config, indent=2))
            return
        own = self.config.source.require("config.json").parent
        if target.samefile(own):
            raise ValueError(f"{target} is the checkpoint that the model reads; save it to another folder")
        for path in own.iterdir():
            if path.suffix in _COPIED and not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)
        shards: dict[str, str] = {}
        for number, part in enumerate(_in_parts(self.checkpoint_tensors(), _SHARD_BYTES), 1):
            _save(part.items(), target / (file := f"model-{number:05}.safetensors"))
            shards |= dict.fromkeys(part, file)
        if len(set(shards.values())) == 1:
            (target / file).replace(target / "model.safetensors")
            (target / _INDEX).unlink(missing_ok=True)
        else:
            (target / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}, indent=2))
            (target / "model.safetensors").unlink(missing_ok=True)

    def push(self, handle: Any, weight_version: str | None = None) -> None:
        """Update a server through its Python handle, all or nothing.

        It returns once every engine has switched.
        """
        if self.adapter_tensors():
            raise StartupError(
                "an adapter is served from its files: call save_pretrained, and load_lora_adapter"
            )
        handle.start_weight_update.remote().result()
        for part in _in_parts(self.model_tensors().items(), _PUSH_BYTES):
            handle.update_weights.remote(as_tensor_data(part)).result()
        handle.finish_weight_update.remote(weight_version=weight_version).result()


def _kernels(config: WorkerConfig, threads: int | None) -> Kernels:
    if config.device == "cuda":
        from seriatim.workers.devices.gpu import Gpu

        return Gpu(getattr(torch, config.dtype), torch.cuda.current_device()).kernels
    from seriatim.kernels.cpu.choice import choose_kernels

    return choose_kernels(
        threads or torch.get_num_threads(), config.matrix_instructions and config.dtype == "bfloat16"
    )[0]


def _in_parts(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > most_bytes:
            yield part
            part, size = {}, 0
        part[name] = tensor
        size += tensor.nbytes
    yield part


def _save(tensors: Iterable[tuple[str, Tensor]], path: Path) -> None:
    """Under another name first, so that no reader finds half a file."""
    partial = path.with_suffix(".partial")
    save_file({name: each.detach().cpu().contiguous() for name, each in tensors}, partial, {"format": "pt"})
    partial.replace(path)
