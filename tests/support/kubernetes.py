"""Helm, and a real API server on loopback. Nothing runs pods there, and no operator."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

import pytest
import yaml

from seriatim.cluster.runtime.ports import free_port
from tests.support.on_ray import BIN, ROOT, wait_until

CHART = ROOT / "helm"
VALUES = {"defaults": None} | {path.stem: path for path in sorted((CHART / "values").iterdir())}
CRD = ROOT.parent / "shared" / "data" / "ray.io_rayservices.yaml"


def program(name):
    if not (path := shutil.which(name, path=f"{BIN.parent}/tools/bin:{os.environ['PATH']}")):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed; `make tools` installs it")
    return path


def run(name, *arguments, kubeconfig=os.devnull, text=None):
    """It never sees the user's own clusters."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HELM_", "KUBE"))}
    command = [program(name), *map(str, arguments)]
    env["KUBECONFIG"] = str(kubeconfig)
    return subprocess.run(command, env=env, input=text, capture_output=True, encoding="utf-8", timeout=120)


def output(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class _Quoting(yaml.SafeDumper):
    """PyYAML would leave 1e3 bare, which Helm reads as a number."""


_Quoting.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


def _as_yaml(values):
    return yaml.dump(values, Dumper=_Quoting)


def values_flags(file):
    """Any further values come on standard input."""
    return [*(["--values", VALUES[file]] if VALUES[file] else []), "--values", "-"]


def template(file="defaults", release="demo", **values):
    return run("helm", "template", release, CHART, *values_flags(file), text=_as_yaml(values))


def render(file="defaults", release="demo", **values):
    """By kind, and for a second of a kind, by name."""
    found = {}
    for each in filter(None, yaml.safe_load_all(output(template(file, release, **values)))):
        found[each["metadata"]["name"] if each["kind"] in found else each["kind"]] = each
    return found


def serve_config(service):
    return yaml.safe_load(service["spec"]["serveConfigV2"])


def pod_templates(service):
    cluster = service["spec"]["rayClusterConfig"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


@contextlib.contextmanager
def running(folder, name, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen([program(name), *map(str, arguments)], cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class ApiServer:
    def __init__(self, folder, port, token):
        self._config = folder / "kubeconfig"
        self._cache = folder / "cache"
        cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self._config.touch(0o600)
        self._config.write_text(
            json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | config)
        )

    def kubectl(self, *arguments, objects=()):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return run("kubectl", "--cache-dir", self._cache, *arguments, kubeconfig=self._config, text=text)

    def try_out(self, *objects):
        return self.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", objects=objects)

    def helm(self, *arguments, **values):
        return run("helm", *arguments, kubeconfig=self._config, text=_as_yaml(values))


def _stand_in(kind, group="monitoring.coreos.com"):
    """For an operator's own definition of a kind. It checks the metadata alone."""
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
            ],
        },
    }


@contextlib.contextmanager
def api_server(folder):
    """Its default namespace admits only pods that meet the restricted security standard."""
    (folder / "tokens.csv").write_text(f"{(token := secrets.token_hex(16))},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=folder, check=True)
    clients = f"http://127.0.0.1:{free_port()}"
    peers = f"http://127.0.0.1:{free_port()}"
    port = free_port()
    etcd = [
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
    ]
    flags = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": "certificates",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "test",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",
    }
    api = ApiServer(folder, port, token)
    with (
        running(folder, "etcd", *etcd),
        running(folder, "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())) as server,
    ):
        label = ("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        wait_until(lambda: server.poll() is not None or not api.kubectl(*label).returncode, "it answers")
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
        others = [_stand_in("PodMonitor"), _stand_in("PrometheusRule")]
        files = ["-f", CRD] if CRD.exists() else []
        others += [] if files else [_stand_in("RayService", "ray.io")]
        output(api.kubectl("apply", "--server-side", *files, "-f", "-", objects=others))
        wait_until(
            lambda: not api.kubectl("get", "rayservices,podmonitors,prometheusrules").returncode,
            "they are served",
        )
        yield api
