"""Runs the lines of a batch that have no result yet."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from seriatim.cluster.api.endpoints import ROUTES
from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES, decode_json
from seriatim.cluster.offline.batch_files import BatchFiles, Line
from seriatim.cluster.offline.progress import Progress, ProgressBar
from seriatim.cluster.offline.session import Session
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.runtime.log import logger

_METHODS = {path: endpoint.method for path, endpoint in ROUTES.items() if endpoint.method and endpoint.chunk}
_MOST_LOGGED = 10


def run_batch(files: BatchFiles, start: Callable[[], Session], use_tqdm: Progress) -> Counter[int]:
    """Returns how many of this run's lines ended with each status. `start` is called only if one needs it."""
    statuses = Counter[int]()
    bar = ProgressBar(False, 0)

    def note(line: Line, custom_id: Any, outcome: Json | RequestError) -> None:
        files.add(line, custom_id, outcome)
        if isinstance(outcome, RequestError):
            statuses[outcome.status] += 1
            if statuses.total() - statuses[200] <= _MOST_LOGGED:
                logger.warning("Line %d failed: %s", line.number, outcome.message)
            bar.add(0, 0)
            return
        if not statuses[200] and files.fingerprint not in (None, outcome["system_fingerprint"]):
            logger.warning("The earlier results have another system_fingerprint than this run's")
        statuses[200] += 1
        bar.add(*_token_counts(outcome.get("usage") or {}))

    requests = _requests(files, note)
    if first := next(requests, None):
        num_done, total = files.count()
        with (
            closing(start()) as session,
            closing(bar := ProgressBar(use_tqdm, total, num_done)),
            closing(session.answers(chain([first], requests))) as answers,
        ):
            for (line, custom_id), outcome in answers:
                note(line, custom_id, outcome)
    files.sort()
    return statuses


def _requests(
    files: BatchFiles, refuse: Callable[[Line, Any, RequestError], None]
) -> Iterator[tuple[tuple[Line, Any], str, Json]]:
    for line in files.remaining():
        custom_id = None
        try:
            request = _decoded(line)
            if isinstance(given := request.get("custom_id"), bool) or not isinstance(given, str | int):
                raise bad_field("custom_id", "is required, as a string", "missing_required_parameter")
            custom_id = given
            if line.first_number != line.number:
                raise bad_field("custom_id", f"is that of line {line.first_number}", "duplicate_custom_id")
            method = _method_of(request)
            yield (line._replace(text=b""), custom_id), method, _body_of(request, method)
        except RequestError as error:
            refuse(line, custom_id, error)


def _decoded(line: Line) -> Json:
    if len(line.text) > MAX_BODY_BYTES:
        raise RequestError(f"the line is longer than {MAX_BODY_BYTES} bytes", status=413)
    try:
        request = decode_json(line.text, "utf-8")
    except RequestError as error:  # JSON's own count of lines would contradict the file's.
        message = error.message.replace("the body", "the line", 1).replace("line 1 column", "column", 1)
        raise RequestError(message, status=error.status, code=error.code) from None
    if not isinstance(request, dict):
        raise RequestError(
            "the line must be one JSON object, with custom_id, url and body", code="invalid_json"
        )
    return request


def _method_of(request: Json) -> str:
    """The URL may have a host before its path, or lack the /v1, as Azure's does."""
    if str(request.get("method") or "POST").strip().upper() != "POST":
        raise bad_field("method", "must be POST")
    path = "/" + re.sub(r"^\w+://[^/]*|\?.*", "", str(request.get("url")).strip()).strip("/")
    if (method := _METHODS.get(path) or _METHODS.get(f"/v1{path}")) is None:
        raise bad_field("url", f"must be one of {', '.join(_METHODS)}", "invalid_url")
    return method


def _body_of(request: Json, method: str) -> Json:
    """A reply is never streamed, and nothing could fetch one that was stored."""
    if not isinstance(body := request.get("body"), dict):
        raise bad_field("body", "is required, as an object", "missing_required_parameter")
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return body | {"store": False, "background": False} if method == "responses" else body


def _token_counts(usage: Json) -> tuple[int, int]:
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["completion_tokens"]
    return usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0), usage.get(
        "output_tokens", 0
    )
