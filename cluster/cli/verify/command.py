"""The `seriatim verify` command."""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

from seriatim.cluster.cli.remote import add_target, positive, read_target

CHECK_NAMES = ("cache", "load", "stream", "choices", "json", "stop", "characters")
_MAX_CLIENTS = 1024


class _Unusable(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    add = parser.add_argument
    add(
        "--checks",
        nargs="*",
        choices=CHECK_NAMES,
        metavar="NAME",
        help=f"Any of {', '.join(CHECK_NAMES)}. By default all, or with --record or --against, none.",
    )
    add("--clients", type=positive, default=16, help="Requests at once, where there is load. Default: 16.")
    add("--no-logprobs", action="store_true", help="Compare text alone.")
    add("--wait", type=positive, default=0, metavar="SECONDS", help="Wait up to so long for the server.")
    add("--json", type=Path, metavar="FILE", help="Also write the report there, or with -, print only that.")
    add("--record", type=Path, metavar="FILE", help="Keep this deployment's answers there.")
    add("--against", type=Path, metavar="FILE", help="Compare this deployment's answers with a recording.")


def run(arguments: argparse.Namespace) -> int:
    from seriatim.cluster.cli.target import TargetError
    from seriatim.cluster.cli.verify.recording import RecordingError, read_recording
    from seriatim.cluster.cli.verify.report import printable
    from seriatim.cluster.cli.verify.run import Options, Run

    is_piped = str(arguments.json) == "-"
    compares = arguments.record or arguments.against
    checks = [name for name in CHECK_NAMES if name in (arguments.checks or (() if compares else CHECK_NAMES))]
    try:
        if arguments.clients > _MAX_CLIENTS:
            raise _Unusable(f"--clients can be at most {_MAX_CLIENTS}")
        _check_files(arguments, is_piped)
        against = read_recording(arguments.against) if arguments.against else None
        options = Options(
            checks,
            arguments.clients,
            not arguments.no_logprobs,
            arguments.wait,
            bool(arguments.record),
            against,
        )
        try:
            report, recording = asyncio.run(Run(read_target(arguments), options, _show_progress).finish())
        finally:
            _show_progress("", 0)
        table = report.as_text().encode(sys.stdout.encoding or "ascii", "backslashreplace")
        print(
            json.dumps(report.as_json(), indent=2)
            if is_piped
            else table.decode(sys.stdout.encoding or "ascii")
        )
        if arguments.json and not is_piped:
            _write(arguments.json, report.as_json())
        if recording and report.count("fail") and arguments.record.exists():
            print(f"seriatim: a check failed, so {arguments.record} is left as it was", file=sys.stderr)
        elif recording:
            _write(arguments.record, recording.model_dump())
        if not report.count("pass") and not report.count("fail"):
            raise _Unusable("the server refused every check, so nothing was tested")
    except (TargetError, RecordingError, _Unusable) as error:
        print(f"seriatim: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 1 if report.count("fail") else 0


def _check_files(arguments: argparse.Namespace, is_piped: bool) -> None:
    """Before the run, whose results would otherwise be lost."""
    written = list(filter(None, (arguments.record, None if is_piped else arguments.json)))
    paths = [path.resolve() for path in filter(None, (*written, arguments.against))]
    if len(set(paths)) < len(paths):
        raise _Unusable("--json, --record and --against each need a file of their own")
    for path in written:
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK | os.X_OK):
            raise _Unusable(f"cannot write {path}: it must be a file in a folder that can be written to")


def _write(path: Path, data: Any) -> None:
    """An earlier file stays whole until the new one is."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(data, indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise _Unusable(f"cannot write {path}: {error.strerror}") from None


def _show_progress(step: str, num_replies: int) -> None:
    if sys.stderr.isatty():
        count = f": {num_replies} replies" if num_replies else ""
        print(f"\r\x1b[K{step}{count}", end="", file=sys.stderr, flush=True)
    elif step and not num_replies:
        print(step, file=sys.stderr, flush=True)
