"""The arguments of the commands that test a running server."""

import argparse
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seriatim.cluster.cli.target import Target


def positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 15 or int(text) < 1:
        raise argparse.ArgumentTypeError(
            f"must be a whole number of at least 1, in up to 15 digits, not {text!r}"
        )
    return int(text)


def add_target(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="The server, with or without /v1.")
    add("--model", help="By default, the first that the server lists.")
    add("--api-key", help="Sent as a bearer token. By default, $SERIATIM_API_KEY.")
    add("--timeout", type=positive, default=600, help="Seconds that one request may take. Default: 600.")


def read_target(arguments: argparse.Namespace) -> "Target":
    from seriatim.cluster.cli.target import Target

    api_key = arguments.api_key or os.environ.get("SERIATIM_API_KEY")
    return Target(arguments.url, arguments.model, api_key, arguments.timeout)
