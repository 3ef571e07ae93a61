"""Every kernel compiles for chips that are not here, fits them, and reaches their driver."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import voxtile

pytest.importorskip("triton")
SOURCE = "".join(path.read_text() for path in Path(voxtile.__file__).parent.rglob("*.py"))


def run(script, *arguments):
    """What it prints as JSON. A warning that a user would see is a failure."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # to save time
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is at hand")
def test_sm_90_driver_gets_what_triton_would_send():
    assert {"pad_tiles", "product_tiles", "write_header"} <= set(run("stand_in_driver.py"))


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_120", "gfx942", "small"])
def test_kernels_compile_and_fit(chip):
    is_whole = chip in os.environ.get("VOXTILE_COMPILE_ALL", "").split()
    if chip in ("sm_80", "small") and not is_whole:
        pytest.skip(f"sm_120 has the same matrix instructions. Name {chip} in VOXTILE_COMPILE_ALL")
    report = run("compile_kernels.py", chip, *[] if is_whole else ["sample"])
    compiled = {variant.split()[0] for variant in report["spare_memory"]}
    unused = set() if chip == "sm_90" else {"sum_row_products"}
    assert compiled == set(re.findall(r"@Kernel\ndef (\w+)", SOURCE)) - unused
    assert not {variant: spare for variant, spare in report["spare_memory"].items() if spare < 0}
    assert not [variant for variant, used in report["matrix_units"].items() if not used]
    assert not report["at_risk"]
    assert not report["recompiled"], "only sizes changed"
