"""The `seriatim run-batch` command."""

import argparse
import os
import signal
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from seriatim.cluster.cli.serve import flags, spellings
from seriatim.workers.errors import StartupError

_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", required=True, help="The requests, in OpenAI's batch format.")
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        help="The results. A run goes on from those that it has already.",
    )
    parser.add_argument("--overwrite", action="store_true", help="Drop the results that the output file has.")
    parser.add_argument(
        "--config", help="A YAML file of flags and their values. The command line wins over it."
    )
    parser.add_argument(
        "--hf-token", nargs="?", help="The hub's token. By default, HF_TOKEN or the stored one."
    )
    for unused in ("--host", "--port", "--output-tmp-dir"):  # The server's or vLLM's, in a shared --config.
        parser.add_argument(unused, help=argparse.SUPPRESS)
    flags.add_settings(parser)


def plain_words(words: Sequence[str]) -> list[str]:
    add_arguments(parser := argparse.ArgumentParser())
    switches = {flag for action in parser._actions if action.nargs == 0 for flag in action.option_strings}
    return spellings.plain_words(words, switches)


def run(arguments: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run(arguments)
    except (StartupError, OSError, UnicodeError, sqlite3.Error) as error:
        print(f"seriatim: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("seriatim: stopped. The same command goes on from here", file=sys.stderr)
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, before)


def _run(arguments: argparse.Namespace) -> int:
    from seriatim.cluster.offline.batch import run_batch  # The other commands need none of this.
    from seriatim.cluster.offline.batch_files import BatchFiles
    from seriatim.cluster.offline.start import start
    from seriatim.cluster.runtime.log import logger

    if not (arguments.model or arguments.named_model):
        raise StartupError("name a model, as in: seriatim run-batch -i IN.jsonl -o OUT.jsonl --model MODEL")
    settings = flags.read_settings(arguments)
    logger.setLevel(settings.log_level.upper())
    if arguments.hf_token and arguments.hf_token.lower() != "true":
        os.environ["HF_TOKEN"] = arguments.hf_token
    for notice in arguments.notices:
        logger.warning("%s", notice)
    source, target = map(_local_path, (arguments.input_file, arguments.output_file))
    with closing(BatchFiles(source, target, settings.model_names[0], arguments.overwrite)) as files:
        num_earlier, total = files.count()
        statuses = run_batch(files, lambda: start(settings), use_tqdm=True)
    num_failed = statuses.total() - statuses[200]
    earlier = f" ({num_earlier} from an earlier run)" if num_earlier else ""
    print(f"{target}: {total - num_failed} of {total} lines done{earlier}, {num_failed} failed")
    return int(any(status >= 429 for status in statuses))


def _local_path(given: str) -> Path:
    if given.startswith(("http://", "https://", "s3://", "gs://")):
        raise StartupError(f"{given} is a URL, and run-batch reads and writes only local files")
    return Path("/dev/stdin" if given == "-" else given).expanduser()
