"""A Ray of our own, which stays on loopback, contacts nothing and leaves nothing running."""

import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from seriatim.cluster.runtime import reaper
from seriatim.workers.errors import StartupError

# Ray reads a process's token once, so every cluster that this process starts has to share it.
_TOKEN = secrets.token_hex(32)
_CONFIG_FILE = "ray_bootstrap_config.yaml"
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
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # Serve replaces a proxy only after three have failed.
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "600",
    "PYTHONWARNINGS": "ignore:::ray.runtime_context",
}
# What polls in a Ray of one machine that nobody watches. On a small machine it comes out of the model's time.
_IDLE = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_report_worker_backlog_interval_ms": "5000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_get_check_signal_interval_milliseconds": "1000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "60",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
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
        (Path(home) / _CONFIG_FILE).write_text("{}\n")
        import ray
        from ray._private import ray_constants

        _check_guards()
        ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable already if it was imported earlier.
        sessions: set[int] = set()
        with _reaper(home) as watcher:
            try:
                with (
                    _environment({**_TUNING, **_IDLE, **os.environ, "HOME": home}),
                    _own_sessions(sessions, watcher),
                    _without_daemons("start_monitor", *([] if dashboard_port else ["start_api_server"])),
                ):
                    context = ray.init(
                        address="local",
                        num_cpus=num_cpus,
                        resources={"TPU": 0},  # Finding one would also send Ray to a metadata service.
                        include_dashboard=dashboard_port is not None,
                        dashboard_port=dashboard_port,
                        logging_level=logging.WARNING,
                    )
                if not sessions:
                    raise _unknown_ray("its processes could outlive this one")
                check_loopback(reaper.members_of(sessions))
                yield str(context.address_info["gcs_address"])  # type: ignore[attr-defined]
            finally:
                started = reaper.members_of(sessions)
                ray.shutdown()
                reaper.end(started)  # Actors outlive the daemons by a moment, or by a whole step.


def check_loopback(processes: set[psutil.Process], except_port: int | None = None) -> None:
    """Raise if any of them listens where another machine could reach it."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port != except_port:
                    address = ipaddress.ip_address(each.laddr.ip)
                    if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                        raise _unknown_ray(f"{process.name()} listens on {address} port {each.laddr.port}")


def _unknown_ray(consequence: str) -> StartupError:
    from seriatim.cluster.runtime.serve_internals import moved

    return moved(consequence)


def _check_guards() -> None:
    """Before Ray starts, since by then it would have made its requests."""
    import ray
    from ray._private import ray_constants

    reporter = Path(ray.__file__).parent / "dashboard" / "modules" / "usage_stats" / "usage_stats_head.py"
    if not reporter.is_file() or f"~/{_CONFIG_FILE}".encode() not in reporter.read_bytes():
        raise _unknown_ray("it cannot be kept from contacting cloud metadata services")
    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise _unknown_ray("it cannot be kept on loopback")


def _block_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _reaper(home: str) -> "subprocess.Popen[bytes]":
    """Ray's agents would outlive a killed parent by a minute. Leaving the `with` waits for it."""
    command = [sys.executable, "-P", reaper.__file__, home]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True, preexec_fn=_block_sigterm
    )


@contextlib.contextmanager
def _own_sessions(sessions: set[int], watcher: Any) -> Iterator[None]:
    """Start each of Ray's daemons in a session of its own, with SIGTERM blocked for it and its children.

    `timeout` or a closed terminal signals our whole process group, and systemd every process. Ray must be
    the last to go, so that open requests can finish.
    """
    from ray._private import services

    popen: Any = services.ConsolePopen

    def start(*arguments: Any, preexec_fn: Any = None, **options: Any) -> Any:
        def prepare() -> None:
            _block_sigterm()
            if preexec_fn:
                preexec_fn()

        process = popen(*arguments, preexec_fn=prepare, start_new_session=True, **options)
        process.terminate = process.kill  # Or `ray.shutdown` would wait a second for each.
        sessions.add(process.pid)
        watcher.stdin.write(b"%d\n" % process.pid)
        return process

    vars(services)["ConsolePopen"] = start
    try:
        yield
    finally:
        vars(services)["ConsolePopen"] = popen


@contextlib.contextmanager
def _without_daemons(*starters: str) -> Iterator[None]:
    """Skip those methods of Ray's node.

    `ray.init` starts an autoscaler and a dashboard even if neither is used.
    """
    from ray._private.node import Node

    kept = {name: getattr(Node, name) for name in starters if hasattr(Node, name)}
    for name in kept:
        setattr(Node, name, lambda *arguments, **options: None)
    try:
        yield
    finally:
        for name, method in kept.items():
            setattr(Node, name, method)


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
