"""The command's entry point."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from seriatim.cluster.cli import run_batch
from seriatim.cluster.cli.bench import command as bench
from seriatim.cluster.cli.gpu_check import command as check_gpu
from seriatim.cluster.cli.serve import command as serve
from seriatim.cluster.cli.serve import flags
from seriatim.cluster.cli.serve.spellings import dashed
from seriatim.cluster.cli.verify import command as verify
from seriatim.workers.errors import StartupError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """With no usage, which for `serve` is a screen long."""
        raise StartupError(f"{message.removeprefix('argument ')}.\nSee {self.prog} --help")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="seriatim", description="LLM serving on Ray: same request, same bytes.")
    parser.add_argument("--version", action="version", version=version("seriatim"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in (
        ("serve", serve, "serve a model behind the OpenAI API"),
        ("run-batch", run_batch, "answer a file of requests in OpenAI's batch format, with no server"),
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


def parse(given: Sequence[str]) -> argparse.Namespace:
    respell = {"serve": serve.plain_words, "run-batch": run_batch.plain_words}.get("".join(given[:1]))
    words = respell(given[1:]) if respell else list(map(dashed, given[1:]))
    arguments, unknown = make_parser().parse_known_args([*given[:1], *words])
    if unknown:
        raise StartupError(flags.explain_unknown(unknown, arguments))
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(list(sys.argv[1:] if argv is None else argv))
    except StartupError as error:
        print(f"seriatim: {error}", file=sys.stderr)
        return 2
    return int(arguments.run(arguments))
