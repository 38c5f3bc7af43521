"""The chart on a real Kubernetes API server, with KubeRay's definition of a RayService if that is at hand."""

import json
import shlex

import pytest

from tests.support.kubernetes import (
    CHART,
    CRD,
    VALUES,
    api_server,
    output,
    pod_templates,
    render,
    serve_config,
    values_flags,
)

AWKWARD = "a: \"b\" 'c' #d\n---\n  {{ e }} <no value> $f \\n\t 🦉\n\n"
EVERYTHING = {
    "replicas": 2,
    "autoscaling": {"enabled": True},
    "image": {"repository": "registry.example:5000/seriatim", "tag": "007", "pullSecrets": ["1234"]},
    "apiKey": {"secretName": "true"},
    "hubToken": {"secretName": "hub"},
    "faultTolerance": {
        "redisAddress": "redis:6379",
        "redisUsername": "1",
        "redisPassword": {"secretName": "r"},
    },
    "rayToken": {"secretName": "ray"},
    "cache": {"createClaim": True, "storageClassName": "shared"},
    "head": {"nodeSelector": {"pool": "no"}, "tolerations": [{"operator": "Exists"}]},
    "workers": {"nodeSelector": {"nvidia.com/gpu.count": "8"}},
    "service": {"type": "LoadBalancer", "proxies": "EveryNode", "annotations": {"note": AWKWARD}},
    "ingress": {
        "enabled": True,
        "host": "*.example.com",
        "tlsSecretName": "tls",
        "className": "nginx",
        "annotations": {"note": AWKWARD},
    },
    "networkPolicy": {"enabled": True},
    "monitoring": {"podMonitor": True, "rules": True, "dashboard": True, "labels": {"release": "1"}},
    "pods": {
        "labels": {"team": "on"},
        "annotations": {"note": AWKWARD},
        "env": [{"name": "NOTE", "value": AWKWARD}],
        "volumes": [{"name": "extra", "emptyDir": {}}],
        "volumeMounts": [{"name": "extra", "mountPath": "/extra: files"}],
    },
    "model": AWKWARD,
    "settings": {
        "chat_template": AWKWARD + "\x85\x7f\u2028",  # Helm itself refuses these anywhere else.
        "served_model_name": ["on", "1e3", "0o7", "null"],
        "hf_overrides": {AWKWARD: AWKWARD},
        "kv_cache_memory_bytes": 40_000_000_000,
        "async_scheduling": False,
    },
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


def as_pods(service):
    """As KubeRay would make them. A RayService's definition checks far less of a pod than this does."""
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": each["metadata"] | {"name": f"p{i}"},
            "spec": each["spec"],
        }
        for i, each in enumerate(pod_templates(service))
    ]


@pytest.mark.parametrize("file", VALUES)
def test_each_values_file_is_accepted_and_its_pods_are_restricted(api, file):
    found = render(file)
    output(api.try_out(*found.values(), *as_pods(found["RayService"])))


def test_the_server_would_refuse_an_unknown_field_and_a_pod_that_runs_as_root(api):
    service = render(pods={"securityContext": {"runAsNonRoot": False}})["RayService"]
    assert "runAsNonRoot" in api.try_out(*as_pods(service)).stderr
    service["spec"]["rayClusterConfig"]["authOptions"]["kind"] = "token"
    assert ("unknown field" in api.try_out(service).stderr) == CRD.exists()  # A stand-in takes any field.


def test_a_release_with_every_option_installs_and_upgrades_and_its_text_stays_text(api):
    def stored(kind):
        return json.loads(output(api.kubectl("get", kind, "all-seriatim", "--output=json")))

    notes = output(api.helm("install", "all", CHART, *values_flags("defaults"), **EVERYTHING))
    assert "http://all-seriatim-serve-svc.default:8000/v1" in notes
    service = stored("rayservice")
    ingress = stored("ingress")
    output(api.try_out(*as_pods(service)))
    (application,) = serve_config(service)["applications"]
    expected = EVERYTHING["settings"] | {"model": AWKWARD}
    assert repr([application["args"][name] for name in expected]) == repr(list(expected.values()))
    for each in (ingress, service["spec"]["serveService"], *pod_templates(service)):
        assert each["metadata"]["annotations"]["note"] == AWKWARD
    for pod in pod_templates(service):
        assert pod["spec"]["containers"][0]["env"][-1] == {"name": "NOTE", "value": AWKWARD}
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
    backend = ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"]
    assert backend == service["spec"]["serveService"]["metadata"]["name"]

    output(api.helm("upgrade", "all", CHART, *values_flags("defaults"), **EVERYTHING | {"replicas": 3}))
    assert stored("rayservice")["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["minReplicas"] == 3
    output(api.helm("uninstall", "all"))
    left = output(api.kubectl("get", "rayservices,persistentvolumeclaims", "--output=name"))
    assert left.split() == ["persistentvolumeclaim/all-seriatim-cache"]


def test_an_upgrade_cannot_open_a_keyless_cluster_or_change_the_service_unseen(api):
    def upgrade(**values):
        return api.helm("upgrade", "--install", "late", CHART, *values_flags("defaults"), **values)

    keyless = {"apiKey": {"generate": False}}
    output(upgrade(**keyless))
    head, _ = as_pods(render(release="late", **keyless)["RayService"])
    output(api.kubectl("create", "-f", "-", objects=[head]))
    opened = {"apiKey": {"secretName": "keys"}, "ingress": {"enabled": True}}
    assert "p0 still serves with no key" in upgrade(**opened).stderr
    output(api.kubectl("delete", "pod", "p0"))
    output(upgrade(**opened))
    for service in ({"annotations": {"internal": "true"}}, {"type": "NodePort"}):
        assert "kubectl delete service late-seriatim-serve-svc" in upgrade(**opened, service=service).stderr
    output(upgrade(**opened, service={"type": "NodePort", "willRecreate": True}))


def test_an_upgrade_keeps_the_key_that_the_notes_tell_how_to_print(api):
    def key_after_upgrade(**values):
        notes = output(api.helm("upgrade", "--install", "keyed", CHART, *values_flags("defaults"), **values))
        (command,) = (line for line in notes.splitlines() if "kubectl get secret" in line)
        return output(api.kubectl(*shlex.split(command)[1:]))

    assert len(key := key_after_upgrade()) == 48
    assert key_after_upgrade(replicas=2) == key
