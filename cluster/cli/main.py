"""The command's entry point."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from seriatim.cluster.cli import bench, flags, serve, verify
from seriatim.cluster.gpu_check import command as check_gpu


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="seriatim", description="LLM serving on Ray: same request, same bytes."
    )
    parser.add_argument("--version", action="version", version=version("seriatim"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in (
        ("serve", serve, "serve a model behind the OpenAI API"),
        ("bench", bench, "measure any OpenAI-compatible server"),
        ("verify", verify, "test any OpenAI-compatible server for same request, same bytes"),
        ("check-gpu", check_gpu, "check and time this machine's GPUs, with a report to paste into a bug"),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:], allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = [flags.dashed(word) for word in (sys.argv[1:] if argv is None else argv)]
    arguments, unknown = make_parser().parse_known_args(words)
    if unknown:
        print(f"seriatim: {flags.explain_unknown(unknown, arguments)}", file=sys.stderr)
        return 2
    return int(arguments.run(arguments))
