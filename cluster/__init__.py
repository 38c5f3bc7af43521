"""Seriatim's Python API. Names load on first use, so the scheduler imports without Ray or pydantic."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seriatim.cluster.api.chat_types import ChatCompletion as ChatCompletion
    from seriatim.cluster.api.chat_types import ChatCompletionChunk as ChatCompletionChunk
    from seriatim.cluster.api.chat_types import ChatRequest as ChatRequest
    from seriatim.cluster.api.completion_types import Completion as Completion
    from seriatim.cluster.api.completion_types import CompletionRequest as CompletionRequest
    from seriatim.cluster.api.generate_types import GenerateRequest as GenerateRequest
    from seriatim.cluster.api.generate_types import GenerateResponse as GenerateResponse
    from seriatim.cluster.api.responses_types import Response as Response
    from seriatim.cluster.api.responses_types import ResponseEvent as ResponseEvent
    from seriatim.cluster.api.responses_types import ResponsesRequest as ResponsesRequest
    from seriatim.cluster.app import build_app as build_app
    from seriatim.cluster.errors import RequestError as RequestError
    from seriatim.cluster.handle import Handle as Handle
    from seriatim.cluster.private_ray import local_ray as local_ray
    from seriatim.cluster.settings import Settings as Settings

_HOMES = {
    "ChatCompletion": "api.chat_types",
    "ChatCompletionChunk": "api.chat_types",
    "ChatRequest": "api.chat_types",
    "Completion": "api.completion_types",
    "CompletionRequest": "api.completion_types",
    "GenerateRequest": "api.generate_types",
    "GenerateResponse": "api.generate_types",
    "Handle": "handle",
    "RequestError": "errors",
    "Response": "api.responses_types",
    "ResponseEvent": "api.responses_types",
    "ResponsesRequest": "api.responses_types",
    "Settings": "settings",
    "build_app": "app",
    "local_ray": "private_ray",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
