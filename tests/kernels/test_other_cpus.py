"""The kernels compile for CPUs that are not here, and stay vector code."""

import re
import subprocess
import sys

import pytest

from tests.support.on_ray import ROOT


def assembly(cpu):
    return subprocess.check_output(
        [sys.executable, "-m", "tests.support.cross_compile", cpu], cwd=ROOT, text=True
    )


@pytest.mark.long
def test_for_aarch64_every_product_is_fused_multiply_adds_of_four_lanes():
    kernels = [each.split("\n", 1) for each in assembly("aarch64").split("KERNEL ")[1:]]
    assert {"linear", "attention", "add_rms_norm", "rope_and_cache", "sample", "route"} <= dict(
        kernels
    ).keys()
    for name, code in kernels:
        assert not re.search(r"bl\s+(fmaf?|expf?|__extendhfsf2)\b", code), name
        if name in ("linear", "attention"):
            assert len(re.findall(r"fmla\s+v\d+\.4s", code)) > 100
            assert not re.search(r"fmadd\s+s", code)


@pytest.mark.parametrize(
    ("cpu", "instructions"),
    [("znver4", ["vdpbf16ps"]), ("sapphirerapids", ["ldtilecfg", "tileloadd", "tdpbf16ps", "tilestored"])],
)
def test_the_matrix_instructions_are_emitted(cpu, instructions):
    code = assembly(cpu)
    assert [name for name in instructions if not re.search(rf"\s{name}\s", code)] == []
    assert "vfmadd" not in "".join(re.findall(r"(?s)\n_ZN\S+compressed7product.*?\.Lfunc_end", code))
