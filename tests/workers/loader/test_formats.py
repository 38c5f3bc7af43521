"""Reading single layers of FP8, compressed-tensors, ModelOpt and AWQ, and what is refused."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.kernels.matrices import Quantized
from seriatim.kernels.reference.weights import pack, widen
from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.expert_stack import ExpertStack
from seriatim.workers.loader.projections import read_projection
from seriatim.workers.loader.quantization.fp8_on_load import Fp8OnLoad
from seriatim.workers.loader.quantization.registry import read_quantization
from seriatim.workers.loader.reader import WeightReader
from tests.support import formats, quantized
from tests.support.checkpoints import edit_json

FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
MODELOPT = {"quant_method": "modelopt"}
INT4 = {"num_bits": 4, "group_size": 32}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def compressed(weights=INT4, group=(), **options):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **dict(group)}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **options}


@pytest.fixture
def reader(tmp_path):
    torch.manual_seed(0)

    def of(tensors, layer="w"):
        save_file({f"{layer}.{key}": each.contiguous() for key, each in tensors.items()}, tmp_path / "w")
        return WeightReader([tmp_path / "w"], torch.bfloat16)

    return of


def read(weights, config, shape, rows):
    """It has to use up every tensor."""
    matrix, _ = read_projection(weights, read_quantization(config), "w", shape, rows, False)
    weights.check_nothing_left()
    assert isinstance(matrix, Quantized)
    return widen(pack(matrix))


def test_blocks_are_read_as_transformers_writes_and_reads_them(reader):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    written = Fp8Quantize(owner).convert({"w.weight": torch.randn(384, 256)})
    tensors = {name.removeprefix("w."): each for name, each in written.items()}
    expected = Fp8Dequantize(owner).convert(tensors)["weight"]
    config = owner.quantization_config.to_dict() | FP8
    config = {key: value for key, value in config.items() if value is not None}
    assert torch.equal(read(reader(tensors), config, (384, 256), range(100, 300)), expected[100:300])


@pytest.mark.parametrize("shape", [(), (1,), (40,), (40, 1)], ids=str)
@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_a_scale_for_the_tensor_or_for_each_output_has_several_spellings(reader, shape, scale):
    tensors = {"weight": torch.randn(40, 20).to(torch.float8_e4m3fn), scale: torch.rand(shape)}
    expected = tensors["weight"].float() * tensors[scale].view(-1, 1)
    tensors["activation_scale"] = torch.tensor(1.0)
    assert torch.equal(read(reader(tensors), FP8, (40, 20), range(3, 30)), expected[3:30])


def test_awq_is_read_in_several_parts_and_from_inside_a_word(reader):
    tensors, expected = formats.awq_tensors(*quantized.round_to_integers(torch.randn(40, 1120), 32, False))
    assert torch.equal(read(reader(tensors), AWQ, (40, 1120), range(11, 29)), expected[11:29])


@pytest.mark.parametrize("bits", [4, 8])
def test_an_older_library_shuffled_its_groups_and_left_zero_points_unpacked(reader, bits):
    used = formats.scheme(f"W{bits}A16", group_size=32, symmetric=False)
    tensors, widened = formats.compress(torch.randn(24, 96).bfloat16(), used)
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    order = torch.randperm(96)
    codes = unpack_from_int32(tensors["weight_packed"], bits, (24, 96))
    tensors["weight_packed"] = pack_to_int32(codes[:, order], bits)
    tensors["weight_g_idx"] = (order // 32).int()
    tensors["weight_zero_point"] = unpack_from_int32(tensors["weight_zero_point"], bits, (24, 3), 0)
    config = compressed({"num_bits": bits, "group_size": 32, "symmetric": False, "actorder": "group"})
    assert torch.equal(read(reader(tensors), config, (24, 96), range(5, 22)), widened[5:22, order])


def test_a_stack_may_be_transposed_with_its_scales(reader):
    tensors, widened = formats.compress(torch.randn(3, 200, 300), formats.scheme("FP8_BLOCK"))
    weights = reader({"up": tensors["weight"].mT, "up_scale_inv": tensors["weight_scale"].mT})
    stack = ExpertStack(weights, read_quantization(BLOCKS), "w.up", 3, (200, 300), is_transposed=True)
    for expert in (2, 0):
        assert torch.equal(widen(pack(stack.read(expert, range(100, 150)))), widened[expert, 100:150])
    weights.check_nothing_left()


@pytest.mark.parametrize(
    ("layer", "is_rounded"),
    [
        *((f"model.layers.0.{name}", True) for name in ("mlp.gate_proj", "mlp.experts.1.up_proj")),
        *((f"model.layers.0.{name}", False) for name in ("mlp.gate", "mlp.router", "router.proj")),
        ("lm_head", False),
    ],
)
def test_fp8_on_load_leaves_routers_and_the_output_layer_alone(reader, layer, is_rounded):
    weight = torch.randn(8, 50).bfloat16()
    weight[2] = 0
    weights = reader({"weight": weight}, layer)
    matrix, _ = read_projection(weights, Fp8OnLoad.from_config({}), layer, (8, 50), range(1, 8), False)
    expected = formats.compress(weight.float(), formats.scheme("FP8_DYNAMIC"))[1] if is_rounded else weight
    assert torch.equal(widen(pack(matrix)), expected[1:].float())


def test_a_weight_that_is_not_a_number_is_named(reader):
    for value in (torch.nan, -torch.nan):
        weight = torch.ones(4, 8).index_fill(1, torch.tensor([3]), value)
        tensors = {"weight": weight.to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
        with pytest.raises(StartupError, match=r"w\.weight holds a NaN"):
            read(reader(tensors), FP8, (4, 8), range(4))
    with pytest.raises(StartupError, match="cannot round w,"):
        Fp8OnLoad.from_config({}).read_linear(reader({"weight": weight}), "w", (4, 8), range(4))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({}, "w is quantised, but no quantization_config"),
        (compressed(), "w is quantised, but no quantization_config"),
        (FP8 | {"weight_block_size": [64, 128]}, r"weight_scale has shape \(2, 1\), but .* \(4, 1\)"),
        (FP8, r"weight_scale has shape \(2, 1\)"),
    ],
)
def test_tensors_that_are_not_as_the_config_says_are_named(reader, config, named):
    tensors, _ = formats.compress(torch.randn(200, 32), formats.scheme("FP8_BLOCK"))
    with pytest.raises(StartupError, match=named):
        read(reader(tensors), config, (200, 32), range(200))


def _transforms(*locations):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"location": each} for each in locations]}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (FP8 | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size="),
        (FP8 | {"weight_block_size": [128, 100]}, "weight_block_size="),
        (FP8 | {"weight_block_size": "128x128"}, "weight_block_size="),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (FP8 | {"activation_scheme": "other"}, "activation_scheme="),
        (AWQ | {"bits": 8}, "bits=8"),
        (AWQ | {"version": "gemv"}, "version='gemv'"),
        (AWQ | {"zero_point": False}, "zero_point=False"),
        (AWQ | {"backend": "llm-awq"}, "backend="),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quant_algo='MIXED_PRECISION'"),
        (
            MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "quant_algo='MXFP8'",
        ),
        (compressed(INT4 | {"num_bits": 3}), "num_bits=3"),
        (compressed(INT4 | {"type": "codebook"}), "type='codebook'"),
        (compressed(INT4 | {"group_size": 12}), "group_size=12"),
        (compressed(INT4 | {"dynamic": True}), "dynamic=True"),
        (compressed(NVFP4 | {"strategy": "group", "group_size": 32}), "strategy='group'"),
        (compressed(NVFP4 | {"symmetric": False}), "symmetric=False"),
        (compressed({"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"}), "scale_dtype="),
        (compressed({"strategy": "block"}), "block_structure=None"),
        (compressed(format="marlin-24"), "format='marlin-24'"),
        (compressed(format="dense"), "format='dense'"),
        (compressed(group={"targets": ["Embedding"]}), "targets="),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config="),
        (compressed(moe_sparsity_config={"method": "prune"}), "moe_sparsity_config="),
        (compressed(transform_config=_transforms("weight_input", "input")), "transform_config="),
    ],
)
def test_an_option_that_is_not_honoured_is_refused_by_name(config, named):
    with pytest.raises(StartupError, match=named):
        read_quantization(config)


def test_options_that_leave_the_weights_as_they_are_change_nothing():
    cache = {"num_bits": 8, "type": "float"}
    options = {"kv_cache_scheme": cache, "sparsity_config": {"format": "dense"}, "ignore": ["lm_head"]}
    options["transform_config"] = _transforms("weight_input", "weight_output")
    assert read_quantization(compressed(**options)) == read_quantization(compressed())
    only_the_cache = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": cache}
    assert read_quantization(only_the_cache).schemes == ()


def method_served(folder, flag=None):
    return open_checkpoint(Settings(model=str(folder), quantization=flag)).config.spec.quantization


def test_the_flag_takes_vllms_names_and_rounds_only_floats(own_tiny):
    on_load = method_served(own_tiny, "fp8")
    assert on_load == method_served(own_tiny, "fp8_per_channel") == Fp8OnLoad.from_config({})
    edit_json(own_tiny / "config.json", quantization_config=FP8)
    assert fingerprint_of(method=method_served(own_tiny, "fp8")) != fingerprint_of(method=on_load)
    edit_json(own_tiny / "config.json", quantization_config=AWQ)
    assert {method_served(own_tiny, flag).method for flag in ("awq", "awq_marlin", "moe_wna16")} == {"awq"}
    with pytest.raises(StartupError, match="is fp8, but the checkpoint's weights are awq"):
        method_served(own_tiny, "fp8")


def test_older_checkpoints_keep_their_options_elsewhere(own_tiny):
    (own_tiny / "quant_config.json").write_text(
        json.dumps({"w_bit": 4, "q_group_size": 32, "version": "GEMM"})
    )
    assert (method_served(own_tiny), method_served(own_tiny, "awq")) == (None, read_quantization(AWQ))
    (own_tiny / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert method_served(own_tiny).has_nvfp4
    assert method_served(own_tiny, "modelopt_fp4") == method_served(own_tiny)
    edit_json(own_tiny / "config.json", compression_config=compressed())
    assert method_served(own_tiny) == read_quantization(compressed())
