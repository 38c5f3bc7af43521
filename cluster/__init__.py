"""Seriatim's Python API. Names load on first use, so the scheduler imports without Ray or pydantic."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seriatim.cluster.api.chat.protocol import ChatCompletion as ChatCompletion
    from seriatim.cluster.api.chat.protocol import ChatCompletionChunk as ChatCompletionChunk
    from seriatim.cluster.api.chat.protocol import ChatRequest as ChatRequest
    from seriatim.cluster.api.completions.protocol import Completion as Completion
    from seriatim.cluster.api.completions.protocol import CompletionRequest as CompletionRequest
    from seriatim.cluster.api.generate.protocol import GenerateRequest as GenerateRequest
    from seriatim.cluster.api.generate.protocol import GenerateResponse as GenerateResponse
    from seriatim.cluster.api.responses.protocol import Response as Response
    from seriatim.cluster.api.responses.protocol import ResponseEvent as ResponseEvent
    from seriatim.cluster.api.responses.protocol import ResponsesRequest as ResponsesRequest
    from seriatim.cluster.config.settings import Settings as Settings
    from seriatim.cluster.deploy.app import build_app as build_app
    from seriatim.cluster.deploy.handle import Handle as Handle
    from seriatim.cluster.protocol.errors import RequestError as RequestError
    from seriatim.cluster.runtime.private_ray import local_ray as local_ray

_HOMES = {
    "ChatCompletion": "api.chat.protocol",
    "ChatCompletionChunk": "api.chat.protocol",
    "ChatRequest": "api.chat.protocol",
    "Completion": "api.completions.protocol",
    "CompletionRequest": "api.completions.protocol",
    "GenerateRequest": "api.generate.protocol",
    "GenerateResponse": "api.generate.protocol",
    "Handle": "deploy.handle",
    "RequestError": "protocol.errors",
    "Response": "api.responses.protocol",
    "ResponseEvent": "api.responses.protocol",
    "ResponsesRequest": "api.responses.protocol",
    "Settings": "config.settings",
    "build_app": "deploy.app",
    "local_ray": "runtime.private_ray",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
