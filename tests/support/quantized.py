"""Quantised checkpoints in the published layouts. Each has a twin of floats in `widened/`."""

import importlib
import json
import shutil
import sys
from types import ModuleType

import torch
from safetensors.torch import load_file, save_file

from seriatim.kernels.matrices import Encoding, Quantized, int4_scales, int8_scales
from tests.support.wheels import wheel


def rewrite(folder, convert, quantization):
    """`convert(name, tensor)` gives the tensors that replace one and its widened value, or else None."""
    packed = {}
    widened = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors, widened[name] = convert(name, tensor) or ({name: tensor}, tensor)
        packed |= tensors
    twin = shutil.copytree(folder, folder / "widened", ignore=shutil.ignore_patterns("*.safetensors"))
    for target, tensors in [(twin, widened), (folder, packed)]:
        copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, target / "new", metadata={"format": "pt"})
        (target / "new").replace(target / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": quantization}))


def to_mxfp4(folder):
    """Random codes and scales, at the size of the weights that they replace. transformers widens them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def convert(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        count, depth, width = tensor.shape
        blocks = torch.randint(0, 256, (count, width, depth // 32, 16), dtype=torch.uint8)
        middle = 127 + round(float(tensor[0].std().div(4).log2()))
        scales = torch.randint(middle - 1, middle + 2, blocks.shape[:3], dtype=torch.uint8)
        widened = convert_moe_packed_tensors(blocks, scales, dtype=tensor.dtype)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, widened

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(folder, convert, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def _words(codes, bits=4):
    """Packed along the last dimension, the first lowest."""
    return (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def round_to_integers(weight, group_size, sym, order=None, bits=4):
    """Codes [out, in], float16 scales and zero points [out, groups], and each input's group."""
    depth = weight.shape[1]
    groups = torch.arange(depth) // (depth if group_size == -1 else group_size)
    groups = groups if order is None else groups[order]
    parts = [weight[:, groups == group].float() for group in range(int(groups.max()) + 1)]
    high = torch.stack([(part.abs() if sym else part).amax(1).clamp(min=1e-4) for part in parts], 1)
    low = -high if sym else torch.stack([part.amin(1).clamp(max=0) for part in parts], 1)
    most = 2**bits - 1
    scales = ((high - low) / most).half()
    zeros = (
        torch.full(scales.shape, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, most).long()
    )
    codes = ((weight.float() / scales[:, groups]).round() + zeros[:, groups]).clamp(0, most)
    return codes, scales, zeros, groups


def gptq_tensors(codes, scales, zeros, groups, checkpoint_format="gptq", bits=4):
    """The stored tensors, and the weight that they stand for."""
    qzeros = _words(zeros.T, bits) - (
        _words(torch.ones(32 // bits), bits) if checkpoint_format == "gptq" else 0
    )
    tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float()


def to_gptq(folder, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", quirks=False, bits=4):
    """Rounded to nearest. With `quirks`, one layer cannot be fused, and biases of zero are stored."""

    def convert(name, weight):
        module = name.removesuffix(".weight")
        if not module.endswith("_proj") or (quirks and module.endswith("0.self_attn.k_proj")):
            return None
        # Projections of one input share their order, as they do from a quantiser.
        readers = (
            module.replace("up_proj", "gate_proj").replace("k_proj", "q_proj").replace("v_proj", "q_proj")
        )
        seed = sum((module if quirks and ".0." in module else readers).encode())
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
        if not sym:
            weight = torch.cat([weight[:1].abs(), weight[1:]])  # Its zero points are 0, the awkward case.
        rounded = round_to_integers(weight, group_size, sym, order if desc_act else None, bits)
        tensors, widened = gptq_tensors(*rounded, checkpoint_format, bits)
        if quirks and module.endswith("down_proj"):
            tensors["bias"] = torch.zeros(len(weight)).half()
        return {f"{module}.{key}": tensor for key, tensor in tensors.items()}, widened

    options = {
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
        "checkpoint_format": checkpoint_format,
    }
    rewrite(folder, convert, {"quant_method": "gptq", "bits": bits, **options})


def random_matrix(kind, columns, depth):
    """`kind` is a dtype, "mxfp4", GPTQ Int4's group size, or as in "fp8/128" another encoding's.

    The size is negative for shuffled inputs, and 0 for one group.
    """
    if "/" in str(kind):
        encoding, group_size = kind.split("/")
        return _random_codes(Encoding(encoding), int(group_size), columns, depth)
    if isinstance(kind, torch.dtype):
        return (torch.randn(columns, depth) * depth**-0.5).to(kind)
    words = _words(torch.randint(0, 16, (columns, depth)))
    if kind == "mxfp4":
        return Quantized(Encoding.MXFP4, words, torch.randint(120, 124, (columns, depth // 32)).byte(), 32)
    shape = (columns, -(-depth // abs(kind)))
    order = torch.randperm(depth).int() if kind < 0 else None
    scales = int4_scales((0.02 * torch.randn(shape)).half(), torch.randint(0, 16, shape).int())
    return Quantized(Encoding.GPTQ_INT4, words, scales, abs(kind), order)


def _random_codes(encoding, group_size, columns, depth):
    """Scales have 11 bits, so bfloat16 rounds them and float16 does not."""
    order = torch.randperm(depth).int() if group_size < 0 else None
    group_size = abs(group_size) or depth
    shape = (columns, -(-depth // group_size))
    codes = torch.randint(0, 256, (columns, depth)).byte()
    if encoding.bits == 4:
        codes = _words(codes % 16)
    if encoding is Encoding.NVFP4:
        return Quantized(
            encoding, codes, torch.randint(0, 127, shape).byte(), 16, None, torch.rand(columns) / 999
        )
    scales = (torch.randn(shape) / (50 if encoding is Encoding.INT4 else 999)).half().float()
    if encoding is Encoding.FP8:
        codes[codes % 128 == 127] = 1
    elif encoding is Encoding.INT4:
        scales = int4_scales(scales, torch.randint(0, 16, shape).int())
    elif encoding is Encoding.ASYMMETRIC_INT8:
        scales = int8_scales(scales, torch.randint(-128, 128, shape))
    return Quantized(encoding, codes, scales, group_size, order)


def autogptq(module):
    """A module of AutoGPTQ's, straight from its wheel. The package itself would import much that we lack."""
    parts = f"auto_gptq.{module}".split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(name := ".".join(parts[:depth]), ModuleType(name))
        package.__path__ = ["/".join([str(wheel("auto_gptq")), *parts[:depth]])]
    return importlib.import_module(".".join(parts))


def packed_by_autogptq(weight, scales, zeros, groups, group_size, bits=4):
    """Its own layer, which holds the stored tensors and can multiply by them."""
    width, depth = weight.shape
    layer = autogptq("nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group_size, depth, width, bias=False
    )
    source = torch.nn.Linear(depth, width, bias=False, dtype=torch.float16)
    source.weight.data = weight.half()
    layer.pack(source, scales.float(), zeros.float(), groups.int())
    return layer


def widened_by_autogptq(layer):
    """In float32, which holds every weight exactly."""
    stored = layer.scales
    layer.scales = layer.scales.float()
    weight = layer(torch.eye(layer.infeatures)).T
    layer.scales = stored
    return weight
