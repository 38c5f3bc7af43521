"""The two files of a batch, in OpenAI's format, and which of its lines are done.

The output file is its own record of progress. A result's id is a hash of its request, so a later run
knows what is done however the input's lines have been moved or added to. What has to be looked up is in a
temporary database on disk, so memory does not grow with the files.
"""

import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES, decode_json
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.json_text import Json
from seriatim.workers.errors import StartupError

VERSION = 1
_OPENING = b'{"id": "batch_req_'
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT, custom_id TEXT, text BLOB);
    CREATE INDEX by_id ON lines (id, number);
    CREATE INDEX by_custom_id ON lines (custom_id, number);
    CREATE TABLE results (number INTEGER PRIMARY KEY, offset INTEGER);
    CREATE TABLE sorted (number INTEGER PRIMARY KEY, offset INTEGER);
"""


class Line(NamedTuple):
    """One line of the input that is not blank."""

    number: int
    id: str
    text: bytes
    first_number: int  # Of the first line that has its custom_id.


def read_lines(file: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    """In UTF-8, with their numbers. Bytes that are not text, or too many, spoil only their own line."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(file, encoding, errors)
    for number, line in enumerate(iter(lambda: text.readline(MAX_BODY_BYTES + 1), ""), 1):
        rest = line
        while len(rest) > MAX_BODY_BYTES and not rest.endswith("\n"):
            rest = text.readline(MAX_BODY_BYTES + 1)
        # Files that were joined have a byte order mark in the middle.
        if line := line.lstrip("\ufeff").strip() if rest is line else line:
            yield number, line.encode(errors=errors)


class BatchFiles:
    """An input that has been read, and an output that has the results so far. Close it when done.

    Results are appended as they come, and `sort` puts them in the input's order. Failures that an earlier run
    left are dropped, so that they are tried again.
    """

    def __init__(self, source: Path, target: Path, model: str, overwrite: bool = False) -> None:
        if target.exists() and not target.is_file():
            raise StartupError(f"the output {target} must be an ordinary file, since a run resumes from it")
        if target.exists() and source.exists() and target.samefile(source):
            raise StartupError("the output must be another file than the input")
        self._target = target.resolve()
        self._index = sqlite3.connect("")
        self._index.executescript(_TABLES)
        self.fingerprint: str | None = None  # Of an earlier run's results.
        with source.open("rb") as file:
            self._read_input(file, model)
        self._output = _locked(self._target)
        try:
            if overwrite:
                self._output.truncate(0)
            if self._read_output():
                self.sort()
        except BaseException:
            self.close()
            raise

    def count(self) -> tuple[int, int]:
        """The lines that have a result, and all of them."""
        query = "SELECT (SELECT count(*) FROM results), (SELECT count(*) FROM lines)"
        num_done, total = self._index.execute(query).fetchone()
        return num_done, total

    def remaining(self) -> Iterator[Line]:
        query = """
            SELECT number, id, text, (SELECT min(number) FROM lines WHERE custom_id = own.custom_id)
            FROM lines AS own WHERE number NOT IN (SELECT number FROM results) ORDER BY number
        """
        for number, line_id, text, first_number in self._index.execute(query):
            yield Line(number, line_id, text, first_number or number)

    def add(self, line: Line, custom_id: Any, outcome: Json | RequestError) -> None:
        """The result has left this process when this returns."""
        response = {"status_code": 200, "request_id": line.id.removeprefix("batch_"), "body": outcome}
        error = None
        if isinstance(outcome, RequestError):
            response |= {"status_code": outcome.status, "body": outcome.body()}
            message = f"line {line.number}: {outcome.message}"
            error = {"code": outcome.code, "message": message, "param": outcome.param, "line": line.number}
        result = {"id": line.id, "custom_id": custom_id, "response": response, "error": error}
        text = json.dumps({**result, "version": VERSION}, ensure_ascii=False)
        offset = self._output.seek(0, os.SEEK_END)
        self._output.write(text.encode(errors="backslashreplace") + b"\n")
        self._output.flush()
        self._index.execute("INSERT INTO results VALUES (?, ?)", (line.number, offset))

    def sort(self) -> None:
        """The sorted file takes the other's place only when it is whole."""
        path = self._target.with_name(f".{self._target.name}.sorting")
        ordered = _locked(path)
        ordered.truncate(0)
        ordered.seek(0)
        for number, offset in self._index.execute("SELECT number, offset FROM results ORDER BY number"):
            self._index.execute("INSERT INTO sorted VALUES (?, ?)", (number, ordered.tell()))
            self._output.seek(offset)
            ordered.write(self._output.readline())
        ordered.flush()
        os.fsync(ordered.fileno())
        shutil.copymode(self._target, path)
        path.replace(self._target)
        self._output.close()
        self._output = ordered
        self._index.executescript(
            "DELETE FROM results; INSERT INTO results SELECT * FROM sorted; DELETE FROM sorted"
        )

    def close(self) -> None:
        self._output.close()
        self._index.close()

    def _read_input(self, file: io.BufferedReader, model: str) -> None:
        for index, (number, text) in enumerate(read_lines(file)):
            if not index and re.match(rb"\[\s*($|\{)", text):
                raise StartupError("the input is a JSON list.\nWrite one request a line, as jq -c '.[]' does")
            try:
                request = decode_json(text)
                custom_id = json.dumps(request["custom_id"])
                content = json.dumps(request).encode()  # How the line is spaced and escaped does not count.
            except (RequestError, LookupError, TypeError):
                custom_id, content = None, text
            digest = hashlib.sha256(os.fsencode(model) + b"\0" + content).hexdigest()
            row = number, f"batch_req_{digest[:32]}", custom_id, text
            self._index.execute("INSERT INTO lines VALUES (?, ?, ?, ?)", row)

    def _read_output(self) -> bool:
        """Returns whether the file has anything but results that stand."""
        self._output.seek(0)
        offset = num_dropped = 0
        for number, text in enumerate(self._output, 1):
            is_cut = not text.endswith(b"\n") and text.startswith(_OPENING[: len(text)])
            num_dropped += is_cut or not text.strip(b"\0 \r\n") or not self._keep(number, text, offset)
            offset += len(text)
        return num_dropped > 0

    def _keep(self, number: int, text: bytes, offset: int) -> bool:
        advice = "Choose another output file, or add --overwrite"
        try:
            result = json.loads(text)
            version, result_id, has_failed = result["version"], str(result["id"]), result["error"] is not None
        except (ValueError, LookupError, TypeError):
            raise StartupError(
                f"line {number} of {self._target} is no result of run-batch.\n{advice}"
            ) from None
        if version != VERSION:
            raise StartupError(
                f"{self._target} has the version {version!r}, and this is {VERSION}.\n{advice}"
            )
        if has_failed:
            return False
        (line,) = self._index.execute("SELECT min(number) FROM lines WHERE id = ?", (result_id,)).fetchone()
        if line is None:
            raise StartupError(
                f"line {number} of {self._target} answers {result.get('custom_id')!r} for another model, or "
                f"for a request that the input does not have.\n{advice}"
            )
        self.fingerprint = result["response"]["body"].get("system_fingerprint") or self.fingerprint
        return self._index.execute("INSERT OR IGNORE INTO results VALUES (?, ?)", (line, offset)).rowcount > 0


def _locked(path: Path) -> BinaryIO:
    """For reading and appending. The lock goes with the process, however that ends."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())  # It has just been sorted.
    except BlockingIOError:
        is_taken = True
    except OSError:  # Some network file systems have no locks.
        is_taken = False
    if is_taken:
        file.close()
        raise StartupError(f"another run is writing {path}")
    return file
