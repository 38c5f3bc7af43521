"""Checkpoints in FP8, compressed-tensors, ModelOpt, AWQ and 8-bit GPTQ. Each has its twin in `widened/`.

compressed-tensors rounds, packs and widens its own formats, and does the arithmetic of the other FP8 ones.
"""

import functools
import json
import re
import shutil
import zlib

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils import is_match
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, quantized

# No size is a multiple of 128, and most are more than it.
_SHAPE = checkpoints.SHAPE | {"hidden_size": 160, "intermediate_size": 288, "head_dim": 32}
BASES = {
    "dense": lambda: transformers.Qwen2Config(**_SHAPE),
    "experts": lambda: transformers.Qwen3MoeConfig(
        **_SHAPE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=160
    ),
    "stacked": lambda: transformers.GraniteMoeConfig(**checkpoints.SHAPE, num_local_experts=4),
}
# One of three fused projections stays as it is, so that layer's cannot be fused.
IGNORED = ["lm_head", "re:.*gate$", "re:.*router", "model.layers.0.self_attn.k_proj"]
_ANY_LINEAR = torch.nn.Linear(1, 1)


def scheme(preset, targets=("Linear",), **changes):
    """One of the library's presets, with some changes to its weights."""
    found = preset_name_to_scheme(preset, list(targets))
    weights = QuantizationArgs(**found.weights.model_dump() | changes)
    inputs = found.input_activations
    return QuantizationScheme(targets=found.targets, weights=weights, input_activations=inputs)


def _extremes(weight, args):
    """Each block's least and greatest, which is all that LLM Compressor's plain observer finds."""
    sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": args.block_structure}
    height, width = sizes.get(args.strategy, (1, args.group_size))
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
    return [each.flatten() for each in extremes] if args.strategy == "tensor" else extremes


def compress(weight, used):
    """The library's tensors for one layer, and their value in float32."""
    if weight.dim() == 3:
        each, widened = zip(*(compress(expert, used) for expert in weight), strict=True)
        return {key: torch.stack([own[key] for own in each]) for key in each[0]}, torch.stack(widened)
    args = used.weights
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
    factor = state.get("weight_global_scale")
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        *_extremes(weight, args), args, factor
    )
    compressor = BaseCompressor.get_value_from_registry(infer_module_format(torch.nn.Linear, used).value)
    tensors = compressor.compress(state, used)
    scales = tensors["weight_scale"].float()
    if factor is None:
        return tensors, compressor.decompress(tensors | {"weight_scale": scales}, used)["weight"]
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
    return tensors, dequantize(codes, scales, args=args, global_scale=factor)


def _is_matrix(name, weight):
    return weight.dim() > 1 and name.endswith(".weight") and not re.search("embed|conv", name)


def _rewrite(folder, convert, config):
    """`convert(module, weight)` gives a linear layer's tensors and their value."""

    def convert_linear(name, weight):
        module = name.removesuffix(".weight")
        if not _is_matrix(name, weight) or not is_match(module, _ANY_LINEAR, "Linear", IGNORED):
            return None
        tensors, widened = convert(module, weight)
        return {f"{module}.{key}": tensor for key, tensor in tensors.items()}, widened

    quantized.rewrite(folder, convert_linear, config)


def to_compressed_tensors(folder, *schemes):
    def convert(module, weight):
        used = next(each for each in schemes if is_match(module, _ANY_LINEAR, each.targets))
        tensors, widened = compress(weight, used)
        if (inputs := used.input_activations) and inputs.dynamic is not True:
            tensors["input_global_scale" if inputs.num_bits == 4 else "input_scale"] = torch.ones(1)
        return tensors, widened

    for each in schemes:
        each.format = infer_module_format(torch.nn.Linear, each).value
    config = QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(schemes)},
        format=schemes[0].format if len(schemes) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=IGNORED,
    )
    _rewrite(
        folder, convert, config.model_dump(mode="json") | {"sparsity_config": {}, "transform_config": {}}
    )


def to_fp8(folder, is_blocked):
    """As DeepSeek and Qwen publish blocks, or as AutoFP8 writes one scale."""

    def convert(module, weight):
        tensors, widened = compress(weight.float(), scheme("FP8_BLOCK" if is_blocked else "FP8"))
        scale = tensors.pop("weight_scale")
        if is_blocked:
            return tensors | {"weight_scale_inv": scale}, widened
        return tensors | {"weight_scale": scale[0], "input_scale": torch.tensor(0.5)}, widened

    config = {"activation_scheme": "static", "ignored_layers": IGNORED}
    if is_blocked:
        config = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    _rewrite(folder, convert, {"quant_method": "fp8", **config})


def modelopt_tensors(weight, algorithm):
    presets = {"FP8_PER_CHANNEL_PER_TOKEN": "FP8_DYNAMIC", "FP8_PB_WO": "FP8_BLOCK"}
    tensors, widened = compress(weight.float(), scheme(presets.get(algorithm, algorithm)))
    scale = tensors["weight_scale"]
    if algorithm == "NVFP4":
        factor = 1 / tensors["weight_global_scale"][0]
        return {"weight": tensors["weight_packed"], "weight_scale": scale, "weight_scale_2": factor}, widened
    return tensors | {
        "weight_scale": scale[:, None, :, None] if "PB" in algorithm else scale.squeeze()
    }, widened


def to_modelopt(folder, algorithms, has_own_file=False):
    """`algorithms` has one for each pattern of names. The cache is quantised too."""
    layers = {}

    def convert(module, weight):
        algorithm = next(each for pattern, each in algorithms.items() if re.search(pattern, module))
        layers[module] = {"quant_algo": algorithm} | ({"group_size": 16} if algorithm == "NVFP4" else {})
        tensors, widened = modelopt_tensors(weight, algorithm)
        unused = ["input_scale", *(f"{part}_scale" for part in "kv" if module.endswith(f"{part}_proj"))]
        return tensors | dict.fromkeys(unused, torch.tensor(0.5)), widened

    _rewrite(folder, convert, None)
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    options = mixed if len(algorithms) > 1 else next(iter(layers.values()))
    producer = {"producer": {"name": "modelopt", "version": "0.49.0"}}
    if has_own_file:
        options |= {"kv_cache_quant_algo": "FP8", "exclude_modules": IGNORED}
        (folder / "hf_quant_config.json").write_text(json.dumps(producer | {"quantization": options}))
    else:
        options |= {"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
        checkpoints.edit_json(folder / "config.json", quantization_config=producer | options)


def awq_tensors(codes, scales, zeros, groups):
    def words(values):
        in_turn = values.T.long().unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (in_turn << torch.arange(0, 32, 4)).sum(-1).int()

    tensors = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


def to_awq(folder):
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    _rewrite(folder, lambda _, weight: awq_tensors(*quantized.round_to_integers(weight, 32, False)), config)


def _by_library(preset, **changes):
    return lambda folder: to_compressed_tensors(folder, scheme(preset, **changes))


WRITERS = {
    "fp8, blocks": functools.partial(to_fp8, is_blocked=True),
    "fp8, tensors": functools.partial(to_fp8, is_blocked=False),
    "compressed FP8": _by_library("FP8"),
    "compressed FP8_DYNAMIC": _by_library("FP8_DYNAMIC"),
    "compressed FP8_BLOCK": _by_library("FP8_BLOCK"),
    "compressed W4A16": _by_library("W4A16", group_size=32),
    "compressed W4A16_ASYM": _by_library("W4A16_ASYM", group_size=32),
    "compressed W8A16": _by_library("W8A16", group_size=32),
    "compressed W8A8": _by_library("W8A8"),
    "compressed NVFP4": _by_library("NVFP4"),
    "compressed, mixed": lambda folder: to_compressed_tensors(
        folder,
        scheme("W8A16", ["re:.*q_proj"], group_size=32, symmetric=False),
        scheme("W4A16", ["re:.*(k|v)_proj"], group_size=32),
        scheme("W8A8", ["re:.*o_proj"], symmetric=False),
        scheme("FP8_DYNAMIC", ["re:.*down_proj"]),
        scheme("W4A16", group_size=-1, strategy="channel"),
    ),
    "ModelOpt FP8": functools.partial(to_modelopt, algorithms={"": "FP8"}),
    "ModelOpt NVFP4": functools.partial(to_modelopt, algorithms={"": "NVFP4"}, has_own_file=True),
    "ModelOpt, mixed": functools.partial(
        to_modelopt, algorithms={"attn": "FP8_PER_CHANNEL_PER_TOKEN", "down": "FP8_PB_WO", "": "NVFP4"}
    ),
    "AWQ": to_awq,
    "GPTQ Int8": functools.partial(quantized.to_gptq, bits=8),
    "GPTQ Int8, desc_act": functools.partial(quantized.to_gptq, bits=8, sym=False, desc_act=True),
}
ON_LOAD = "fp8 on load"


def write(source, folder, name):
    """A copy of a checkpoint in that format. Returns the settings that serve it."""
    shutil.copytree(source, folder)
    if name != ON_LOAD:
        WRITERS[name](folder)
        return {}

    def convert(name, weight):
        if name.endswith("_proj"):  # gpt-oss stacks its experts as [experts, in, out].
            return {name: weight}, compress(weight.float().mT.contiguous(), scheme("FP8_DYNAMIC"))[1].mT
        is_kept = not _is_matrix(name, weight) or re.search(r"lm_head|[._]gate\.|router", name)
        return None if is_kept else ({name: weight}, compress(weight.float(), scheme("FP8_DYNAMIC"))[1])

    quantized.rewrite(folder, convert, None)
    return {"quantization": "fp8"}


def build_base(folder, name):
    torch.manual_seed(0)
    config = BASES[name]()
    checkpoints.draw_model(config).bfloat16().save_pretrained(folder)
    checkpoints.byte_level_tokenizer().save_pretrained(folder)
    return folder


def _redrawn(name, tensor):
    draw = np.random.default_rng(zlib.crc32(name.encode()))

    def integers(low, high):
        return torch.tensor(draw.integers(low, high, tuple(tensor.shape)))

    if name.endswith("g_idx") or (name.endswith("qzeros") and len(tensor.unique()) == 1):
        return tensor
    if tensor.dtype == torch.float8_e4m3fn:
        return (
            (integers(0, 256) & 0xBF if name.endswith("weight") else integers(48, 64))
            .byte()
            .view(tensor.dtype)
        )
    if not tensor.is_floating_point():
        return integers(torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max)
    if "scale" in name:
        return integers(2**19, 2**20) / (2**14 if "global" in name else 2**27)
    return integers(-(2**20), 2**20) / 2**22 + float("norm" in name)


def with_pinned_tensors(checkpoint, folder):
    """Every byte comes from integers, so no library's version and no CPU changes one."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors", "widened"))
    tensors = load_file(checkpoint / "model.safetensors").items()
    save_file(
        {name: _redrawn(name, each).to(each.dtype) for name, each in tensors}, folder / "model.safetensors"
    )
    return folder
