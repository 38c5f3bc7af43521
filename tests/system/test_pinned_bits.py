"""Tuning and refactoring move no bit. Whatever changes one of these digests has to raise NUMERICS_VERSION."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from seriatim.cluster.api.inputs import served_model
from seriatim.cluster.text import tokenizer
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.interface import NUMERICS_VERSION
from seriatim.workers.config.fingerprint import fingerprint_of
from tests.support import checkpoints, pinned, vision
from tests.support.in_process import InProcess
from tests.support.on_ray import ROOT

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="another architecture has its own fingerprint"
)
PINNED = json.loads(Path(__file__).with_name("pinned_bits.json").read_text())[str(NUMERICS_VERSION)]
_LONG = {"mistral", "granite", "phi3", "qwen3.5", "qwen3.5-moe", "kimi-k2, no query latent", "qwen3-vl-moe"}
WITHOUT_AVX_512 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def test_smollm2_gives_the_bits_of_this_numerics_version(smollm2):
    body = {"prompt": list(range(1000, 1150)), "max_tokens": 6, "seed": 3, "top_p": 0.9, "ignore_eos": True}
    body |= {"temperature": 1, "n": 2, "echo": True, "logprobs": 2, "return_tokens_as_token_ids": True}
    assert pinned.digest_of(InProcess(smollm2, max_model_len=256), body) == PINNED["SmolLM2"]


def test_smollm2s_fingerprint_changes_only_with_what_it_covers(smollm2, monkeypatch):
    for module in (served_model, tokenizer):
        monkeypatch.setattr(module, "version", lambda name: "any")
    monkeypatch.setattr(CpuKernels, "identity", lambda self: {"device": "any"})
    reply = InProcess(smollm2, max_model_len=256).ask({"prompt": [5], "max_tokens": 1})
    assert reply["system_fingerprint"] == PINNED["SmolLM2's fingerprint"]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=pytest.mark.long) if each in _LONG else each
        for each in (*checkpoints.FAMILIES, *checkpoints.QUANTIZED, *vision.FAMILIES)
    ],
)
def test_every_family_and_weight_format(checkpoint, tmp_path, family):
    """A vision tower's bits are torch's, so those models are given only text."""
    model = pinned.with_pinned_weights(checkpoint(family), tmp_path / "model")
    found = {}
    for dtype in ("bfloat16", "float16", "float32"):
        api = InProcess(model, max_model_len=256, dtype=dtype, max_num_batched_tokens=64)
        found[dtype] = pinned.digest_of(api, pinned.SCORED)
    spec = api.source.engine.runner.config.spec
    if not spec.vision:  # Its tower's config is whatever this transformers writes.
        found["spec"] = fingerprint_of(spec=spec)[:16]
    assert found == PINNED[family]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_the_sampler(tiny, tmp_path, mode):
    api = InProcess(
        pinned.with_pinned_weights(tiny, tmp_path / "model"), max_model_len=256, logprobs_mode=mode
    )
    assert {name: pinned.digest_of(api, body) for name, body in pinned.SAMPLER.items()} == PINNED[mode]


@pytest.mark.long
def test_kernels_compiled_for_avx2_give_them_too():
    others = [
        "tests/kernels/test_linear.py",
        "tests/kernels/test_four_bit.py",
        "tests/kernels/test_attention.py",
    ]
    command = [sys.executable, "-m", "pytest", "-q", __file__, *others]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | WITHOUT_AVX_512).returncode == 0
