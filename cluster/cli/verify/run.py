"""Running the checks, one after another, so that none is load for the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from seriatim.cluster.cli.target import Target
from seriatim.cluster.cli.verify import sameness, text
from seriatim.cluster.cli.verify.recording import Recording, record, replay
from seriatim.cluster.cli.verify.report import Report
from seriatim.cluster.cli.verify.server import Server
from seriatim.cluster.cli.verify.verdict import Verdict

CHECKS = {
    "cache": ("Cold against warm", sameness.check_cache),
    "load": ("Alone against under load", sameness.check_load),
    "stream": ("Streamed against whole", sameness.check_streams),
    "choices": ("n choices", sameness.check_choices),
    "json": ("JSON under concurrency", text.check_json),
    "stop": ("Stop strings", text.check_stops),
    "characters": ("Split characters", text.check_characters),
}


@dataclass(frozen=True)
class Options:
    """What the command was asked to check."""

    checks: Sequence[str]
    clients: int
    with_logprobs: bool
    wait_s: float
    is_recording: bool
    against: Recording | None


class Run:
    """One run of the checks.

    `progress` is told the step that is under way, and how many replies it has had.
    """

    def __init__(self, target: Target, options: Options, progress: Callable[[str, int], None]) -> None:
        self._target = target
        self._options = options
        self._progress = progress
        self._step = ""
        self._num_replies = 0

    async def finish(self) -> tuple[Report, Recording | None]:
        options = self._options
        recording = None
        num_steps = len(options.checks) + options.is_recording + bool(options.against)

        def begin(name: str, title: str) -> Verdict:
            report.checks.append((name, title, verdict := Verdict()))
            self._show(f"[{len(report.checks)}/{num_steps}] {title}")
            return verdict

        async with self._target.session() as session:
            self._show("Waiting for the server")
            server = Server(self._target, session, self._count_reply)
            await server.connect(options.wait_s, options.with_logprobs)
            report = Report(server.model, any("logprobs" in fields for fields in server.routes.values()))
            for name in options.checks:
                title, check = CHECKS[name]
                await check(server, begin(name, title), options.clients)
            if options.against:
                verdict = begin("against", "Against the recording")
                await replay(server, verdict, options.against, options.with_logprobs)
            if options.is_recording:
                recording = await record(server, begin("record", "Recording"))
        report.fingerprints = sorted(server.fingerprints)
        return report, recording

    def _show(self, step: str) -> None:
        self._step = step
        self._num_replies = 0
        self._progress(step, 0)

    def _count_reply(self) -> None:
        self._num_replies += 1
        self._progress(self._step, self._num_replies)
