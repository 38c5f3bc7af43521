import json
from types import SimpleNamespace

import pytest
import torch
import yaml
from ray.serve.schema import ServeDeploySchema
from safetensors.torch import load_file, save_file

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.kernels.reference.backend import ReferenceKernels
from seriatim.workers.config.cache_size import Room, count_blocks
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.distributed.stage import StageShare
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import WeightReader
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.startup.host_memory import free_memory
from tests.support.checkpoints import edit_json
from tests.support.in_process import InProcess, local_engine
from tests.support.on_ray import ROOT


def start(folder, **settings):
    return local_engine(Settings(model=str(folder), **settings))


def config_of(folder, **settings):
    return open_checkpoint(Settings(model=str(folder), **settings)).config


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "gguf"}}, "quant_method 'gguf'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 101}, r"gate_proj.weight has shape \(100, 72\)"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not call for: model.layers.1"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_what_cannot_be_computed_faithfully_is_refused_by_name(own_tiny, change, named):
    edit_json(own_tiny / "config.json", **change)
    with pytest.raises(StartupError, match=named):
        start(own_tiny)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tensor_parallel_size": 7}, "at most 6 ways"),
        ({"max_model_len": "5k"}, "--max-model-len 5000 is more than .* 4096"),
        ({"num_gpu_blocks_override": 10}, "holds 160 tokens.*--num-gpu-blocks-override"),
        ({"kv_cache_memory_bytes": "1K"}, "Lower --max-model-len or raise --kv-cache-memory-bytes"),
        ({"kv_cache_memory_bytes": "1T"}, "does not fit"),
        ({"hf_overrides": {"rope_thetta": 1}}, "rope_thetta"),
    ],
)
def test_settings_that_contradict_the_model_are_refused(tiny, settings, named):
    with pytest.raises(StartupError, match=named):
        start(tiny, **settings)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_truncated_file_is_named(own_tiny, file):
    path = own_tiny / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StartupError, match=file):
        start(own_tiny)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StartupError, match="neither a folder nor"):
        start(tmp_path / "absent")


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert free_memory(tmp_path) == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(tmp_path) > 10**6


def test_cache_bytes_become_blocks(tiny):
    config = config_of(tiny, kv_cache_memory_bytes="1M", max_model_len=64)
    assert count_blocks(config, StageShare(config, 0, 0, 1).footprint, Room(10**9)) == 2**20 // (
        2 * 2 * 3 * 12 * 16 * 2
    )


@pytest.mark.parametrize(("stored", "served"), [("float32", "bfloat16"), ("float16", "float16")])
def test_auto_dtype_means_what_it_does_in_vllm(own_tiny, stored, served):
    edit_json(own_tiny / "config.json", dtype=stored)
    assert config_of(own_tiny).dtype == served


@pytest.mark.parametrize("ranks", range(1, 7))
def test_ranks_hold_each_output_once_and_the_kv_heads_they_need(tiny, ranks):
    config = config_of(tiny)
    sharding = shard(config.spec, ranks)
    assert [head for part in sharding.heads for head in part] == list(range(6))
    for heads, kv_heads in zip(sharding.heads, sharding.kv_heads, strict=True):
        assert sorted({head // 2 for head in heads}) == list(kv_heads)

    def load(rank):
        reader = WeightReader(config.source.weight_files(), torch.float32)
        return CausalLM(config, reader, ReferenceKernels(), SimpleNamespace(rank=rank, size=ranks))

    shards = [load(rank) for rank in range(ranks)]
    whole = load_file(tiny / "model.safetensors")
    assert torch.equal(
        torch.cat([s.decoder.embedding.table.packed for s in shards]), whole["model.embed_tokens.weight"]
    )
    down = torch.cat([s.decoder.layers[1].mlp.down.weights[0].packed for s in shards])
    assert torch.equal(down, whole["model.layers.1.mlp.down_proj.weight"])


def test_the_fingerprint_follows_what_changes_results_and_nothing_else(tiny, own_tiny):
    def fingerprint(folder, **settings):
        return InProcess(folder, **settings).ask({"prompt": "a", "max_tokens": 1})["system_fingerprint"]

    plain = fingerprint(tiny)
    assert fingerprint(own_tiny, block_size=8, max_num_seqs=2, threads_per_worker=1) == plain
    others = [
        fingerprint(tiny, dtype="float16"),
        fingerprint(tiny, chat_template="{{ messages }}"),
        fingerprint(tiny, hf_overrides={"rms_norm_eps": 1e-3}),
        fingerprint(tiny, allow_control_tokens_in_messages=True),
    ]
    weights = load_file(own_tiny / "model.safetensors")
    save_file({**weights, "model.norm.weight": 2 * weights["model.norm.weight"]}, own_tiny / "changed")
    (own_tiny / "changed").replace(own_tiny / "model.safetensors")
    others.append(fingerprint(own_tiny))
    (own_tiny / "generation_config.json").write_text(json.dumps({"top_k": 3}))
    others.append(fingerprint(own_tiny))
    assert len({plain, *others}) == 7


def test_a_row_that_overflows_fails_alone(own_tiny, checkpoint):
    weights = load_file(checkpoint("llama3") / "model.safetensors")
    weights["model.embed_tokens.weight"][99] = 1e30  # Infinite in float16.
    save_file(weights, own_tiny / "model.safetensors")
    (own_tiny / "config.json").write_text((checkpoint("llama3") / "config.json").read_text())
    api = InProcess(own_tiny, dtype="float16")
    healthy = {"prompt": [5, 6], "seed": 1, "temperature": 0, "logprobs": 1, "logit_bias": {"99": -100}}
    before = api.ask(healthy)["choices"]
    for options in ({}, {"echo": True, "logprobs": 1, "max_tokens": 0}):
        response = api.post({"prompt": [99, 6], **options})
        assert response.status_code == 500
        assert "--dtype bfloat16" in response.json()["error"]["message"]
    assert api.ask(healthy)["choices"] == before


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gpt-oss", {"layer_types": ["sliding_attention"]}, "lists 1 of its 3 layers"),
        ("gpt-oss", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("gpt-oss", {"sliding_window": 0}, "sliding_window"),
        ("gpt-oss", {"sliding_window": None}, "needs a sliding_window"),
        ("gpt-oss", {"sliding_window": 1e12}, "below 2.31 for sliding_window"),
        ("gpt-oss", {"rope_scaling": {"rope_type": "yarn", "factor": 1e308}}, "for factor"),
        ("gpt-oss", {"num_experts_per_tok": 13}, "13, of only 12 experts"),
        ("gpt-oss", {"rope_scaling": {"rope_type": "yarn", "factor": 4, "mscale": 2}}, "mscale"),
        ("qwen3-moe", {"mlp_only_layers": []}, "no tensor model.layers.1.mlp.gate.weight"),
        ("qwen3-moe", {"mlp_only_layers": 1}, "a list for mlp_only_layers"),
        ("granite-moe", {"num_local_experts": 4}, r"input_linear.weight has shape \(5, 200, 72\)"),
        ("granite-moe", {"logits_scaling": "six"}, "logits_scaling"),
    ],
)
def test_the_same_goes_for_models_with_experts(checkpoint, family, change, named):
    with pytest.raises(StartupError, match=named):
        start(checkpoint(family), hf_overrides=change)


def test_yarn_lengthens_the_context(checkpoint):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert config_of(checkpoint("qwen2"), hf_overrides={"rope_scaling": yarn}).max_model_len == 16384


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.stem)
def test_every_example_config_has_valid_settings(path):
    (app,) = ServeDeploySchema(**yaml.safe_load(path.read_text())).applications
    assert Settings(**app.args).model_fields_set == set(app.args)
