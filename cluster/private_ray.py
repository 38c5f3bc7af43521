"""A Ray of our own, which stays on loopback, contacts nothing and leaves nothing running."""

import contextlib
import functools
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

# Ray reads a process's token once, so every cluster that this process starts has to share it.
_TOKEN = secrets.token_hex(32)
_EXIT_WAIT_S = 3
_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_DEFAULT_HTTP_HOST": "127.0.0.1",
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",  # Or two servers could share one port, and split its requests.
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_PLAIN_LOGS = {
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
}  # Or Ray would fold two replicas' lines into one.
# Defaults that cut what Ray costs, holds and prints. The user's environment overrides them.
# Only Ray's processes get them: without its own router loop, a caller could not block on a result.
_TUNING = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "seriatim.cluster.slow_readers.middleware",
    "RAY_SERVE_STOP_FAILED_ROLLING_UPDATES": "0",  # Or a few crashes in a redeploy end all restarts.
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "600",
    "PYTHONWARNINGS": "ignore:::ray.runtime_context",
}


@contextlib.contextmanager
def local_ray(num_cpus: int | None = None, dashboard_port: int | None = None) -> Iterator[str]:
    """Start Ray, connect this process to it and give its address. Leaving stops everything it started.

    The dashboard, which `serve deploy` talks to, runs only if it is given a port.
    """
    with (
        tempfile.TemporaryDirectory(prefix="seriatim-home-") as home,
        _environment({**_PLAIN_LOGS, **os.environ, **_QUIET, **_token(), **_real_folders()}),
    ):
        # A head node asks cloud metadata services where it runs, unless its home holds this file.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        import ray
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable already if it was imported earlier.
        others = set(psutil.Process().children())
        daemons: set[psutil.Process] | None = None
        try:
            with _environment({**_TUNING, **os.environ, "HOME": home}), _own_sessions():
                context = ray.init(
                    address="local",
                    num_cpus=num_cpus,
                    resources={"TPU": 0},  # Finding one would also send Ray to a metadata service.
                    include_dashboard=dashboard_port is not None,
                    dashboard_port=dashboard_port,
                    logging_level=logging.WARNING,
                )
            daemons = set(psutil.Process().children()) - others
            yield str(context.address_info["gcs_address"])  # type: ignore[attr-defined]
        finally:
            started = _with_descendants(
                set(psutil.Process().children()) - others if daemons is None else daemons
            )
            ray.shutdown()
            _end(started)


@contextlib.contextmanager
def _own_sessions() -> Iterator[None]:
    """`timeout` or a closed terminal signals our whole process group, and Ray must be the last to go.

    The kernel still ends Ray's daemons if we are killed. Where it cannot, Ray needs the shared group.
    """
    from ray._private import services, utils

    popen = services.ConsolePopen
    if utils.detect_fate_sharing_support():
        vars(services)["ConsolePopen"] = functools.partial(popen, start_new_session=True)
    try:
        yield
    finally:
        vars(services)["ConsolePopen"] = popen


def _token() -> dict[str, str]:
    """The user's own token if there is one, so that their Ray clients can connect."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    own = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(own)} if own.is_file() else {"RAY_AUTH_TOKEN": _TOKEN}


def _real_folders() -> dict[str, str]:
    """Caches and packages that Ray's processes must still find from their private home."""
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {"XDG_CACHE_HOME": cache, "PYTHONUSERBASE": site.getuserbase()}


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name, value in values.items() if os.environ.get(name) != value}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def _end(processes: set[psutil.Process]) -> None:
    """Ray's actors outlive its daemons by a moment, or by a whole step if they are computing."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_WAIT_S)
