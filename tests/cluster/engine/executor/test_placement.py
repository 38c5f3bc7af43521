import pytest

from seriatim.cluster import Settings, build_app
from seriatim.cluster.engine.executor.placement import (
    HEAD,
    check_fit,
    engine_placement,
    idle_settings,
    machine_has_gpu,
    with_device,
    worker_bundle,
)
from seriatim.workers.errors import StartupError


@pytest.mark.parametrize(
    ("given", "gpus", "bundle"),
    [
        ({}, 0, {"CPU": 0.01}),
        ({}, 2, {"CPU": 0.01, "GPU": 1}),
        ({"gpus_per_worker": 0.25}, 1, {"CPU": 0.01, "GPU": 0.25}),
        ({"device": "cpu"}, 2, {"CPU": 0.01}),
        ({"device": "cuda"}, 0, {"CPU": 0.01, "GPU": 1}),  # An autoscaler may yet bring one.
    ],
)
def test_workers_take_gpus_when_ray_has_them(given, gpus, bundle):
    assert worker_bundle(with_device(Settings(model="m", **given), {"GPU": gpus}, gpus > 0)) == bundle


def test_auto_never_falls_to_the_cpu_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": 1})
    monkeypatch.setattr("ray.nodes", list)
    settings, *_ = build_app({"model": "m"})._bound_deployment.init_args
    assert settings.device == "cuda"  # So a replacement waits for a GPU, if the only one has gone.
    with pytest.raises(StartupError, match="Ray does not list it"):
        with_device(Settings(model="m"), {}, True)


def test_settings_for_the_other_device_are_noticed():
    settings = Settings(model="m", enforce_eager=True, threads_per_worker=2)
    assert idle_settings(with_device(settings, {}, False)) == ["enforce_eager"]
    assert idle_settings(with_device(settings, {"GPU": 1}, True)) == ["threads_per_worker"]


@pytest.mark.parametrize(
    ("given", "gpus", "has_gpu", "message", "cure"),
    [
        ({}, 0, True, "Ray does not list it", {"device": "cpu"}),
        ({"device": "cuda"}, 0, False, "finds no GPU", {"device": "auto"}),
        (
            {"tensor_parallel_size": 4},
            2,
            True,
            "needs 4 × 1 GPUs, and this machine has 2",
            {"gpus_per_worker": 0.5},
        ),
        ({"tensor_parallel_size": 3, "gpus_per_worker": 0.6}, 2, True, "3 × 0.6", {"device": "cpu"}),
        ({"cpus_per_worker": 5}, 0, False, "5 CPUs of 4", {"cpus_per_worker": 4}),
    ],
)
def test_what_one_machine_cannot_place_is_refused(given, gpus, has_gpu, message, cure):
    with pytest.raises(StartupError, match=message):
        check_fit(Settings(model="m", **given), {"CPU": 4, "GPU": gpus}, has_gpu)
    check_fit(Settings(model="m", **given | cure), {"CPU": 4, "GPU": gpus}, has_gpu)


def test_a_gpu_is_seen_by_its_device_file_unless_the_user_hid_it(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert not machine_has_gpu(tmp_path)
    (tmp_path / "nvidia3").touch()
    assert machine_has_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not machine_has_gpu(tmp_path)


@pytest.mark.parametrize(("limit", "gpus", "is_kept_off"), [(1, 0, True), (1, 1, False), (None, 0, False)])
def test_engines_that_are_kept_apart_stay_off_a_head_that_has_no_room_for_a_worker(limit, gpus, is_kept_off):
    nodes = [
        {"NodeID": "dead", "Alive": False, "Resources": {HEAD: 1}},
        {"NodeID": "other", "Alive": True, "Resources": {"CPU": 8, "GPU": 8}},
        {"NodeID": "head", "Alive": True, "Resources": {HEAD: 1, "CPU": 8, "GPU": gpus}},
    ]
    options = engine_placement(Settings(model="m", device="cuda", max_replicas_per_node=limit), nodes)
    assert options == ({"label_selector": {"ray.io/node-id": "!head"}} if is_kept_off else {})
