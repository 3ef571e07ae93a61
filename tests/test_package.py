"""What works without a GPU, Triton or the extras."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from voxtile.runtime import device


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_import_starts_nothing():
    result = run(
        "import sys, torch; before = set(sys.modules); import voxtile\n"
        "added = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "print(added & {'triton', 'numba', 'laspy', 'trimesh', 'pypcd4'})\n"
        "print(torch.cuda.is_initialized())"
    )
    assert result.stdout == "set()\nFalse\n", result.stderr


def test_trains_without_compilers_and_names_a_missing_extra(tmp_path):
    (tmp_path / "scan.las").write_text("LASF")
    result = run(
        "import sys; sys.modules.update(triton=None, numba=None, laspy=None)\n"
        "import torch, voxtile as vt\n"
        "layer = vt.nn.SubmanifoldConv(3, 2)\n"
        "layer(vt.voxelize(torch.eye(3), 0.5).tensor).features.sum().backward()\n"
        "print(layer.bias.grad.tolist())\n"
        f"vt.read_points({str(tmp_path / 'scan.las')!r})"
    )
    assert result.stdout == "[3.0, 3.0]\n", result.stderr
    assert "needs laspy: pip install 'voxtile[tools]'" in result.stderr


@pytest.mark.parametrize(("major", "chip"), [(7, None), (12, ("sm_120", 49152, 20))])
def test_unlisted_card(monkeypatch, major, chip):
    pytest.importorskip("triton")
    card = SimpleNamespace(
        major=major, minor=0, shared_memory_per_block_optin=49152, multi_processor_count=20
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "hip", None)
    assert device.kernel_chip.__wrapped__(torch.device("cuda:0")) == chip
