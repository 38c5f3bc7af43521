"""gpt-oss at its real sizes, as far as that goes without its weights."""

import json
import math
from collections import defaultdict

import pytest
import torch
import transformers
import yaml

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.workers.config.cache_size import Room, count_blocks
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.distributed.stage import StageShare
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.rope import make_rope
from seriatim.workers.runner.model_runner import ModelRunner
from tests.support import checkpoints, interpreter, quantized
from tests.support.in_process import InProcess
from tests.support.on_ray import ROOT
from tests.support.oracle import errors

# The values of openai/gpt-oss-120b's config.json, and the shapes of its tensors.
CONFIG = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "initial_context_length": 4096,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "tie_word_embeddings": False,
    "eos_token_id": 200002,
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
_WIDTHS = {"q": 4096, "k": 512, "v": 512}
_LAYER = {
    **dict.fromkeys(
        ["input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.o_proj.bias"], (2880,)
    ),
    **{f"self_attn.{name}_proj.weight": (width, 2880) for name, width in _WIDTHS.items()},
    **{f"self_attn.{name}_proj.bias": (width,) for name, width in _WIDTHS.items()},
    "self_attn.o_proj.weight": (2880, 4096),
    "self_attn.sinks": (64,),
    "mlp.router.weight": (128, 2880),
    "mlp.router.bias": (128,),
    **{
        f"mlp.experts.{name}_proj_{part}": (128, width, *rest)
        for name, width in [("gate_up", 5760), ("down", 2880)]
        for part, rest in [("blocks", (90, 16)), ("scales", (90,)), ("bias", ())]
    },
}
PUBLISHED = {
    **dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (201088, 2880)),
    "model.norm.weight": (2880,),
    **{f"model.layers.{index}.{name}": shape for index in range(36) for name, shape in _LAYER.items()},
}
PUBLISHED_BYTES = 65_248_815_744


def dtype_of(name):
    return torch.uint8 if name.endswith(("_blocks", "_scales")) else torch.bfloat16


class Noted:
    """A tensor with no storage, which notes the leading indices that are read, and their bytes."""

    def __init__(self, name, weights):
        self.shape = PUBLISHED[name]
        self.dtype = dtype_of(name)
        self._name = name
        self._weights = weights
        self._tensor = torch.empty(self.shape, dtype=self.dtype, device="meta")

    def __getitem__(self, index):
        leading = range(self.shape[0])[index[0] if isinstance(index, tuple) else index]
        self._weights.rows[self._name] += [leading] if isinstance(leading, int) else leading
        self._weights.bytes_read += (part := self._tensor[index]).nbytes
        return part


class Manifest:
    def __init__(self):
        self.left = dict(PUBLISHED)
        self.rows = defaultdict(list)
        self.bytes_read = 0

    def take(self, name, shape, dtype=None):
        assert (self.left.pop(name), dtype_of(name)) == (shape, dtype or torch.bfloat16)
        return Noted(name, self)

    def has(self, name):
        return name in self.left

    def ignore(self, name):
        assert name not in PUBLISHED

    def ignore_under(self, prefixes):
        assert not any(name.startswith(prefixes) for name in PUBLISHED)

    def check_nothing_left(self):
        assert not self.left

    def digest(self):
        return ""


def held_bytes(thing, seen):
    if id(thing) in seen:
        return 0
    seen[id(thing)] = thing
    if isinstance(thing, torch.Tensor):
        return thing.nbytes if thing._base is None else held_bytes(thing._base, seen)
    parts = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
    parts = (
        getattr(thing, "__dict__", {}).values()
        if "seriatim" in type(thing).__module__ and not parts
        else parts
    )
    return sum(held_bytes(part, seen) for part in parts)


@pytest.fixture
def config(tmp_path):
    """As configs/gpt-oss-120b.yaml has it."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | MXFP4))
    (app,) = yaml.safe_load((ROOT / "configs" / "gpt-oss-120b.yaml").read_text())["applications"]
    return open_checkpoint(Settings(**app["args"] | {"model": tmp_path})).config


def test_120b_at_four_ranks_has_an_owner_for_every_tensor_and_fits(config):
    sizes = [math.prod(shape) * dtype_of(name).itemsize for name, shape in PUBLISHED.items()]
    assert (len(sizes), sum(sizes)) == (687, PUBLISHED_BYTES)
    assert (config.max_model_len, config.expert_parallel, config.max_num_batched_tokens) == (
        131072,
        True,
        8192,
    )

    manifests = [Manifest() for _ in range(4)]
    for rank, manifest in enumerate(manifests):
        ranks = SingleRank()
        kernels = TritonKernels(torch.device("meta"), torch.bfloat16, interpreter.CHIP)
        ranks.rank = rank
        ranks.size = 4
        runner = ModelRunner(config, Host(kernels), ranks, manifest)
        assert manifest.bytes_read < 1.002 * PUBLISHED_BYTES / 4
        # Four-bit rows are padded to whole tiles, from 2,880 inputs to 2,944.
        assert (
            held_bytes([runner.model.linears, runner.model.expert_stacks], {}) < 1.025 * PUBLISHED_BYTES / 4
        )

        room = Room(int(config.gpu_memory_utilization * 80e9) - held_bytes(runner, {}))
        runner.allocate_cache(count_blocks(config, runner.model.footprint, room))
        assert 0.89 * 80e9 < held_bytes(runner, {}) <= 0.9 * 80e9
        # Every sequence can hold the longest context.
        assert runner.num_blocks > 32 * config.min_cache_blocks

    for name, shape in PUBLISHED.items():
        copies = 4 if "norm" in name or "router" in name else 1
        assert sorted(row for each in manifests for row in each.rows[name]) == sorted(
            [*range(shape[0])] * copies
        )


def test_windowed_layers_add_little_to_a_long_contexts_cache(config):
    full_layers = 18 * 131072 * 2 * 2 * 64 * 2
    assert (
        full_layers
        < config.min_cache_blocks * StageShare(config, 0, 0, 4).footprint.block_bytes
        < 1.07 * full_layers
    )


def test_experts_are_not_spread_over_more_ranks_than_ranges(config):
    assert {len(share.ids) for share in shard(config.spec, 16).experts} == {128}
    with pytest.raises(StartupError, match="cannot give each of 16 ranks"):
        shard(config.spec, 16, expert_parallel=True)


def test_yarn_agrees_with_transformers_to_the_last_position(config):
    theirs = transformers.models.gpt_oss.modeling_gpt_oss.GptOssRotaryEmbedding(
        transformers.GptOssConfig(**CONFIG)
    )
    ours = make_rope(config.spec, 131072, "cpu")
    positions = torch.tensor([0, 1, 127, 4096, 99999, 131071])
    cos, sin = theirs(torch.zeros(1), positions[None])
    allowed = 1e-6 + positions[:, None] * 2.0**-23  # A frequency's last bit is up to torch's own pow.
    assert ((ours.cos[positions] - cos[0]).abs() < allowed).all()
    assert ((ours.sin[positions] - sin[0]).abs() < allowed).all()


def test_one_layer_at_its_real_width_agrees_with_transformers(tmp_path):
    smaller = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "num_local_experts": 5}
    torch.manual_seed(0)
    config = transformers.GptOssConfig(**CONFIG | smaller | {"vocab_size": 300, "eos_token_id": 2})
    checkpoints.draw_model(config).bfloat16().save_pretrained(tmp_path)
    quantized.to_mxfp4(tmp_path)
    assert errors(tmp_path, list(range(150)), output=3, dtype="float32").max() < 1e-4


def test_stop_ids_come_from_the_checkpoint(checkpoint, tmp_path):
    """Its tokenizer is not the published one, and has none of harmony's tokens."""
    (tmp_path / "model").mkdir()
    for path in checkpoint("gpt-oss").iterdir():
        (tmp_path / "model" / path.name).write_bytes(path.read_bytes())
    checkpoints.edit_json(tmp_path / "model" / "generation_config.json", eos_token_id=[200002, 70, 71])
    api = InProcess(tmp_path / "model", max_model_len=64)
    for token, finish in [(70, "stop"), (71, "stop"), (72, "length")]:
        (choice,) = api.ask({"prompt": "a", "max_tokens": 3, "logit_bias": {str(token): 100}})["choices"]
        assert choice["finish_reason"] == finish
