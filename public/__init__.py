"""Seriatim: same request, same bytes. Names load on first use, so importing this costs nothing."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seriatim.cluster.cli.llm import LLM as LLM
    from seriatim.cluster.offline.data import generate_dataset as generate_dataset
    from seriatim.cluster.offline.outputs import CompletionOutput as CompletionOutput
    from seriatim.cluster.offline.outputs import Logprob as Logprob
    from seriatim.cluster.offline.outputs import RequestOutput as RequestOutput
    from seriatim.cluster.offline.params import LoRARequest as LoRARequest
    from seriatim.cluster.offline.params import PromptType as PromptType
    from seriatim.cluster.offline.params import SamplingParams as SamplingParams
    from seriatim.cluster.offline.params import StructuredOutputsParams as StructuredOutputsParams
    from seriatim.cluster.offline.params import TextPrompt as TextPrompt
    from seriatim.cluster.offline.params import TokensPrompt as TokensPrompt

# kernels/ has no __init__.py, so an editable install finds it only through setuptools' own entry.
__path__.extend(entry for entry in sys.path if entry.startswith("__editable__.seriatim-"))

_HOMES = {
    "CompletionOutput": "offline.outputs",
    "LLM": "cli.llm",
    "LoRARequest": "offline.params",
    "Logprob": "offline.outputs",
    "PromptType": "offline.params",
    "RequestOutput": "offline.outputs",
    "SamplingParams": "offline.params",
    "StructuredOutputsParams": "offline.params",
    "TextPrompt": "offline.params",
    "TokensPrompt": "offline.params",
    "generate_dataset": "offline.data",
}
# Programs written for vLLM import the same names from these modules of its.
_VLLM_MODULES = ("inputs", "logprobs", "lora", "lora.request", "outputs", "sampling_params")
__all__ = [name for name in _HOMES if name != "generate_dataset"]  # That one needs the `data` extra.


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.cluster.{_HOMES[name]}"), name)


def _add_vllm_module(name: str) -> None:
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(__file__=__file__, __getattr__=__getattr__)
    parent, _, own = name.rpartition(".")
    setattr(sys.modules[parent], own, module)


for _name in _VLLM_MODULES:
    _add_vllm_module(f"{__name__}.{_name}")
