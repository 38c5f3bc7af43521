"""Tuning a kernel moves no bit. Whatever changes this digest has to raise NUMERICS_VERSION."""

import hashlib
import os
import platform
import subprocess
import sys

import pytest

from seriatim.kernels.interface import NUMERICS_VERSION
from tests.support.in_process import InProcess
from tests.support.on_ray import ROOT

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="another architecture has its own fingerprint"
)
DIGESTS = {1: "ba54adf2018d0f00"}
WITHOUT_AVX_512 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+f16c,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def test_smollm2_gives_the_bits_of_this_numerics_version(smollm2):
    body = {"prompt": list(range(1000, 1150)), "max_tokens": 6, "seed": 3, "top_p": 0.9, "ignore_eos": True}
    body |= {"temperature": 1, "n": 2, "echo": True, "logprobs": 2, "return_tokens_as_token_ids": True}
    choices = InProcess(smollm2, max_model_len=256).ask(body)["choices"]
    seen = [
        [each["logprobs"][key] for key in ("tokens", "token_logprobs", "top_logprobs")] for each in choices
    ]
    assert hashlib.sha256(repr(seen).encode()).hexdigest()[:16] == DIGESTS[NUMERICS_VERSION]


@pytest.mark.long
def test_kernels_compiled_for_avx2_give_them_too():
    others = [
        "tests/kernels/test_linear.py",
        "tests/kernels/test_four_bit.py",
        "tests/kernels/test_attention.py",
    ]
    command = [sys.executable, "-m", "pytest", "-q", __file__, *others]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | WITHOUT_AVX_512).returncode == 0
