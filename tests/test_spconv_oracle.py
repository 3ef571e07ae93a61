"""voxtile.spconv against the real spconv: whichever build is installed."""

import json
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
import spconv_cases as cases
import torch
from conftest import HAS_GPU
from filelock import FileLock

BUILDS = {each.name for each in distributions() if each.name.startswith("spconv")}
REAL_DEVICE = "cpu" if "spconv" in BUILDS else "cuda"
pytestmark = pytest.mark.skipif(
    not BUILDS or (REAL_DEVICE == "cuda" and not HAS_GPU), reason="needs the real spconv"
)
needs_cuda_build = pytest.mark.skipif(REAL_DEVICE != "cuda", reason="needs spconv's CUDA build")


@pytest.fixture(scope="session")
def real(tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    path = (folder if worker_id == "master" else folder.parent) / "spconv_results.pt"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            command = [sys.executable, Path(cases.__file__), path, REAL_DEVICE]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[-3000:]
    return torch.load(path, map_location="cpu")


@pytest.mark.parametrize("name", cases.models(REAL_DEVICE))
def test_models(backend, real, name):
    expected = dict(real[name])
    state, lib = expected.pop("state"), cases.library("voxtile.spconv", backend.device)
    found = cases.train(lib, *cases.models(REAL_DEVICE)[name], weights=state)
    seeded = found.pop("state")
    assert list(seeded) == list(state)
    assert all(torch.equal(seeded[key], state[key]) for key in state)
    assert found.keys() == expected.keys()
    assert found.pop("shape", None) == expected.pop("shape", None)
    if "indices" in expected:
        assert found["indices"].dtype == torch.int32
        assert torch.equal(found.pop("indices").cpu(), expected.pop("indices"))
    # A bias before a norm has a gradient of pure rounding, so all gradients share one scale.
    gradients = [value.abs().max() for key, value in expected.items() if key != "features"]
    for key, theirs in expected.items():
        scale = theirs.abs().max() if key == "features" else max(gradients)
        torch.testing.assert_close(found[key].cpu(), theirs, rtol=0, atol=2e-5 * float(scale))
    assert bool(backend.launches) == (backend.name != "cpu")


@pytest.mark.parametrize("name", cases.EXACT)
def test_same_bits(real, name):
    found = cases.EXACT[name](cases.library("voxtile.spconv"))
    torch.testing.assert_close(found, real[f"exact {name}"], rtol=0, atol=0)


@needs_cuda_build
def test_average_pool(gpu, real):
    found = cases.average_pool(cases.library("voxtile.spconv"))
    torch.testing.assert_close(found, real["average pool"], check_device=False)


@needs_cuda_build
def test_reference_networks_on_real_scans(roomy, scans):
    """Each library's error is measured from the portable path in float64."""
    command = [sys.executable, Path(__file__).with_name("spconv_on_scans.py"), scans]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    print(result.stdout)
    for name, errors in json.loads(result.stdout.splitlines()[-1]).items():
        assert errors["voxtile"] < errors["spconv"], (name, errors)
        if "float32" in name:  # this also vouches for the float64 result
            assert errors["apart"] < 1e-4, (name, errors)
        else:  # spconv sums in float16, and is no oracle here
            assert errors["voxtile"] < 5e-2, (name, errors)
