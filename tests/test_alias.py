"""The second distribution, built and installed into a folder of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ALIAS = Path(__file__).parent.parent / "spconv-alias"
USER = """
import importlib.util, multiprocessing, sys
import numpy as np, torch

def voxelise(batch):
    import cumm.tensorview as tv
    from spconv.utils import Point2VoxelCPU3d
    import spconv.pytorch, voxtile.spconv.pytorch
    assert spconv.pytorch is voxtile.spconv.pytorch
    voxeliser = Point2VoxelCPU3d([1, 1, 1], np.array([0, 0, 0, 4, 4, 4]), 3, 10, 2)
    points = np.array([[batch[0], 1, 2]], np.float32)
    return voxeliser.point_to_voxel(tv.from_numpy(points))[1].numpy().tolist()

if __name__ == "__main__":
    assert importlib.util.find_spec("spconv") and "voxtile" not in sys.modules
    from spconv.pytorch.conv import SparseConvolution
    import spconv, cumm.tensorview, voxtile.spconv.tensorview
    from spconv.core import ConvAlgo
    from spconv.utils import rbbox_iou, rbbox_intersection
    assert importlib.util.find_spec("spconv") and float(spconv.__version__[2:]) == 3.8
    assert spconv.SPCONV_VERSION_NUMBERS == [2, 3, 8] and not hasattr(spconv, "SubMConv3d")
    assert not hasattr(spconv.utils, "VoxelGenerator") and spconv.pytorch.ConvAlgo is ConvAlgo
    assert cumm.tensorview is voxtile.spconv.tensorview and spconv.constants.SPCONV_USE_DIRECT_TABLE
    for name in "conv modules ops functional core pool tables identity hash constants".split():
        module = getattr(spconv.pytorch, name)
        assert module is sys.modules[f"voxtile.spconv.pytorch.{name}"]
        assert module is importlib.import_module(f"spconv.pytorch.{name}")
    assert isinstance(spconv.pytorch.SparseInverseConv2d(1, 1, 3, "key"), SparseConvolution)
    for start in multiprocessing.get_all_start_methods()[:2]:
        options = {"num_workers": 1, "collate_fn": voxelise, "multiprocessing_context": start}
        assert list(torch.utils.data.DataLoader([0, 3], **options)) == [[[2, 1, 0]], [[2, 1, 3]]]
    from voxtile.cli.bench import _peer
    assert _peer(torch.device("cpu")) is None
"""


def run(*arguments, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_alias_gives_the_same_objects(tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site, ALIAS)
    (tmp_path / "user.py").write_text(USER)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    assert "voxtile's alias" in run(tmp_path / "user.py", PYTHONPATH=path)


def test_voxtile_alone_takes_no_name_of_spconv():
    code = "import sys, voxtile.spconv.pytorch; print({'spconv', 'cumm'} & set(sys.modules))"
    assert run("-c", code) == "set()\n"
