"""What the chart renders."""

import re

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from seriatim.cluster import Settings
from seriatim.cluster.deploy.chart_schema import with_settings
from seriatim.cluster.runtime import private_ray
from tests.support.kubernetes import (
    CHART,
    VALUES,
    output,
    pod_templates,
    render,
    run,
    serve_config,
    template,
    values_flags,
)
from tests.support.on_ray import ROOT

KEYED = {"apiKey": {"secretName": "keys"}}
KEYLESS = {"apiKey": {"generate": False}}


def settings_of(config):
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert set(config) <= set(ServeDeploySchema.model_fields)  # Ray would ignore a misspelt key.
    return Settings.model_validate(application.args)


def cluster_of(**values):
    return render(**values)["RayService"]["spec"]["rayClusterConfig"]


@pytest.mark.parametrize("file", VALUES)
def test_each_values_file_lints_and_passes_rays_schema_and_ours(file):
    output(run("helm", "lint", "--strict", CHART, *values_flags(file), text="{}"))
    service = render(file)["RayService"]
    settings = settings_of(serve_config(service))
    (group,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    gpus = group["template"]["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0)
    assert gpus == {"gpt-oss-120b": 4, "cpu-demo": 0}.get(file, 1)
    assert (settings.device, settings.tensor_parallel_size) == ("cuda" if gpus else "cpu", gpus or 1)


@pytest.mark.parametrize("name", ["gpt-oss-120b", "qwen3-8b"])
def test_a_values_file_serves_what_the_config_of_its_name_does(name):
    config = settings_of(yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text()))
    rendered = settings_of(serve_config(render(name)["RayService"]))
    assert config.model_dump(exclude_unset=True).items() <= rendered.model_dump().items()


def test_pods_are_counted_and_sized_from_the_degree_and_the_replicas():
    scaling = {"enabled": True, "maxReplicas": 5, "targetOngoingRequests": 12}
    service = render(tensorParallelSize=16, replicas=2, autoscaling=scaling, workers={"ranksPerPod": 8})[
        "RayService"
    ]
    cluster = service["spec"]["rayClusterConfig"]
    settings = settings_of(serve_config(service))
    (group,) = cluster["workerGroupSpecs"]
    assert (group["replicas"], group["minReplicas"], group["maxReplicas"]) == (4, 4, 10)
    limits = {"memory": "128Gi", "nvidia.com/gpu": 8}
    assert group["template"]["spec"]["containers"][0]["resources"] == {
        "limits": limits,
        "requests": limits | {"cpu": 32},
    }
    assert (
        settings.min_engines,
        settings.max_engines,
        settings.autoscaling_config.target_ongoing_requests,
    ) == (2, 5, 12)
    assert (
        cluster["enableInTreeAutoscaling"] and cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
    )


def test_each_stage_has_a_pod_and_adapters_are_settings():
    adapters = {"enable_lora": True, "lora_modules": ["sql=org/sql-lora", {"name": "b", "path": "/cache/b"}]}
    service = render(tensorParallelSize=8, pipelineParallelSize=3, settings=adapters)["RayService"]
    (group,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert (group["replicas"], group["rayStartParams"]["num-gpus"]) == (3, "8")
    settings = settings_of(serve_config(service))
    assert settings.workers_per_engine == 24
    assert [(each.name, each.path) for each in settings.lora_modules] == [
        ("sql", "org/sql-lora"),
        ("b", "/cache/b"),
    ]


def test_what_kuberay_cannot_change_in_place_makes_a_new_cluster():
    def head(**values):
        return cluster_of(**values)["headGroupSpec"]

    longer = {"max_model_len": 99}
    strict = {"newClusterForSettings": True}
    assert head(replicas=2) != head() == head(settings=longer)
    assert head(upgrade=strict) != head(upgrade=strict, settings=longer)


def test_secrets_reach_every_pod_by_reference():
    found = render(**KEYED, hubToken={"secretName": "hub"}, monitoring={"podMonitor": True})
    key, token = ({"secretKeyRef": {"name": n, "key": k}} for n, k in (("keys", "api-key"), ("hub", "token")))
    for pod in (*pod_templates(found["RayService"]), found["Pod"]):
        env = {each["name"]: each.get("valueFrom") for each in pod["spec"]["containers"][0]["env"]}
        assert (env["SERIATIM_API_KEY"], env.get("HF_TOKEN")) == (key, None if pod is found["Pod"] else token)
    (endpoint,) = found["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"] == key["secretKeyRef"]
    assert found["RayService"]["spec"]["rayClusterConfig"]["authOptions"] == {"mode": "token"}


def test_by_default_there_is_a_random_key_and_a_network_policy():
    found = render(monitoring={"podMonitor": True})
    reference = {"name": found["Secret"]["metadata"]["name"], "key": "api-key"}
    for pod in (*pod_templates(found["RayService"]), found["Pod"]):
        variable = {"name": "SERIATIM_API_KEY", "valueFrom": {"secretKeyRef": reference}}
        assert variable in pod["spec"]["containers"][0]["env"]
    assert found["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"] == reference
    assert found["Secret"]["data"] != render()["Secret"]["data"]
    assert all(rule["from"] for rule in found["NetworkPolicy"]["spec"]["ingress"])
    assert "Secret" not in render(**KEYED) | render(**KEYLESS)


def test_an_api_that_is_opened_on_purpose_is_let_through_unless_its_clients_are_named():
    def open_ports(**values):
        rules = render(ingress={"enabled": True}, **values)["NetworkPolicy"]["spec"]["ingress"]
        return [rule["ports"] for rule in rules if "from" not in rule]

    assert open_ports() == [[{"port": 8000}]]
    assert open_ports(networkPolicy={"clients": [{"namespaceSelector": {}}]}) == []


@pytest.mark.parametrize("size", [None, "1.5G", "20g", "3_000_000", 40_000_000_000])
def test_the_object_store_holds_the_image_cache_and_fits_in_shared_memory(size):
    service = render(settings={"image_cache_bytes": size} if size else {})["RayService"]
    (group,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    store = int(group["rayStartParams"]["object-store-memory"])
    assert store == settings_of(serve_config(service)).image_cache_bytes + 10**9
    volumes = {each["name"]: each for each in group["template"]["spec"]["volumes"]}
    number, unit = re.fullmatch(r"(\d+)(\w+)", volumes["shared-memory"]["emptyDir"]["sizeLimit"]).groups()
    assert int(number) * {"Gi": 1 << 30, "M": 10**6}[unit] >= store


def test_with_a_redis_nothing_that_a_stream_needs_is_on_the_head():
    redis = {"redisAddress": "redis:6379", "redisPassword": {"secretName": "redis"}}
    service = render(replicas=2, faultTolerance=redis)["RayService"]
    assert service["spec"]["rayClusterConfig"]["gcsFaultToleranceOptions"] == {
        "redisAddress": "redis:6379",
        "redisPassword": {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}},
    }
    assert service["spec"]["excludeHeadPodFromServeSvc"]
    config = serve_config(service)
    assert config["proxy_location"] == "EveryNode"
    assert (settings_of(config).ingress_on_head, settings_of(config).api_server_count) == (False, 2)


def test_selectors_pick_the_pods_that_they_are_meant_for():
    monitoring = {"podMonitor": True, "rules": True}
    found = render(monitoring=monitoring, networkPolicy={"enabled": True, "clients": []})
    pods = [*pod_templates(found["RayService"]), found["Pod"]]

    def picked(selector):
        return [selector["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods]

    policy = found["NetworkPolicy"]["spec"]
    assert picked(found["PodMonitor"]["spec"]["selector"]) == [True, False, False]
    assert picked(policy["podSelector"]) == [True, True, False]
    assert picked(policy["ingress"][1]["from"][0]["podSelector"]) == [False, False, True]
    assert all(rule["from"] for rule in policy["ingress"])
    jobs = re.findall(
        r'job=~?"[^"]*"',
        " ".join(rule["expr"] for rule in found["PrometheusRule"]["spec"]["groups"][0]["rules"]),
    )
    assert set(jobs) == {'job="default/demo-seriatim"'}


def test_pods_run_ray_as_quietly_and_as_tuned_as_the_command_does():
    found = render(pods={"env": [{"name": "HF_HOME", "value": "/elsewhere"}]})
    assert found["ConfigMap"]["data"] == {"ray_bootstrap_config.yaml": "{}"}
    for pod in pod_templates(found["RayService"]):
        (container,) = pod["spec"]["containers"]
        env = {each["name"]: each.get("value") for each in container["env"]}
        assert len(env) == len(container["env"]) and env["HF_HOME"] == "/elsewhere"
        assert private_ray._TUNING.items() <= env.items() and env["RAY_USAGE_STATS_ENABLED"] == "0"
        assert f"{env['HOME']}/ray_bootstrap_config.yaml" in [
            each["mountPath"] for each in container["volumeMounts"]
        ]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"replica": 2}, "replica"),
        ({"replicas": 0}, "replicas"),
        ({"settings": {"max_model_length": 9}}, "max_model_length"),
        ({"settings": {"max_model_len": "banana"}}, "max_model_len"),
        ({"settings": {"dtype": "int8"}}, "dtype"),
        ({"settings": {"enforce_eager": 3}}, "enforce_eager"),
        ({"settings": {"api_key": "in plain sight"}}, "api_key"),
        ({"image": {"tag": 1.1}}, "tag"),
        ({"tensorParallelSize": 4, "workers": {"ranksPerPod": 3}}, "must divide"),
        ({"replicas": 5, "autoscaling": {"enabled": True}}, "below replicas"),
        ({"cache": {"existingClaim": "models", "createClaim": True}}, "not both"),
        ({"ingress": {"enabled": True}, **KEYLESS}, "with no key"),
        ({"service": {"type": "LoadBalancer"}, **KEYLESS}, "with no key"),
        ({"ingress": {"enabled": True, "tlsSecretName": "tls"}, **KEYED}, "needs ingress.host"),
        ({"monitoring": {"rules": True}}, "needs monitoring.podMonitor"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, said):
    result = template(**values)
    assert result.returncode and said in result.stderr


def test_names_fit_kuberay_and_stay_apart():
    releases = ["seriatim", "7b.chat", "7b-chat", "a" * 52 + "1", "a" * 52 + "2"]
    names = [render(release=release)["RayService"]["metadata"]["name"] for release in releases]
    assert len(set(names)) == len(names) and all(re.fullmatch("[a-z][a-z0-9-]{0,46}", name) for name in names)


def test_the_schema_versions_and_image_follow_the_code():
    schema = (CHART / "values.schema.json").read_text()
    assert schema == with_settings(schema), "run make schema"
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    values, chart = (yaml.safe_load((CHART / name).read_text()) for name in ("values.yaml", "Chart.yaml"))
    assert values["image"]["rayVersion"] == pins["ray"]
    assert f'\nversion = "{chart["appVersion"]}"' in (ROOT / "pyproject.toml").read_text()
    image = (ROOT / "Dockerfile").read_text()
    assert re.findall(r"FROM \S+:([\d.]+)-cuda", image) == [pins["torch"]] * 2
    assert f"USER {values['pods']['securityContext']['runAsUser']}\n" in image
