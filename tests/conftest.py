"""One body of tests runs on every path: the CPU's, kernels under the interpreter, and the GPU."""

import os
from collections import Counter
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from product_oracle import forget_plans, prefer_kernels

from voxtile.dtypes import COMMON
from voxtile.runtime import device as devices
from voxtile.runtime.operator import is_plain

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = find_spec("triton") is not None
# Triton reads this when it is imported, so a process either interprets or compiles.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

KERNELS = ["gpu"] if HAS_GPU else ["interpreter"] * HAS_TRITON
COMPILED_ON_A_CPU = "combine", "conv", "pool", "rulebook", "tensor", "voxelize"
# The H100's tile choices, with few multiprocessors to keep the interpreter quick.
INTERPRETED_CHIP = devices.Chip("sm_90", 232448, 4)


@dataclass
class Backend:
    name: str
    device: torch.device
    launches: Counter = field(default_factory=Counter)
    constants: dict = field(default_factory=dict)  # of each kernel's latest launch

    def assert_ran(self, *kernels):
        """The named kernels ran, or on the CPU no Triton kernel did."""
        if self.name == "cpu":
            assert not self.launches
        else:
            assert set(kernels) <= set(self.launches)

    def require(self, dtype):
        if self.name == "interpreter" and dtype == torch.bfloat16:
            pytest.skip("the interpreter's bfloat16 arithmetic is not the GPU's")


def _poison_new_buffers(monkeypatch):
    """Fill fresh buffers with bad values, which exposes what a kernel leaves unwritten."""

    def poison(owner, name):
        allocate = getattr(owner, name)

        def poisoned(*args, **kwargs):
            buffer = allocate(*args, **kwargs)
            if buffer.dtype not in COMMON or not is_plain(buffer):
                return buffer
            bad = torch.nan if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max // 2
            return buffer.fill_(bad)

        monkeypatch.setattr(owner, name, poisoned)

    poison(torch.Tensor, "new_empty")
    poison(torch.Tensor, "new_empty_strided")


def _interpret(monkeypatch):
    import interpreter_patches

    from voxtile.sparse.rulebook import sorting

    interpreter_patches.apply(monkeypatch)
    # Its time goes by the number of programs.
    monkeypatch.setattr(sorting.SCANNED_DIGITS, "value", 1024)
    monkeypatch.setattr("voxtile.sparse.conv.weight_layout.BLOCK", 128)
    monkeypatch.setattr(devices, "kernel_chip", lambda device: INTERPRETED_CHIP)


def _backend(name, monkeypatch):
    backend = Backend(name, torch.device("cuda:0" if name == "gpu" else "cpu"))
    if name == "interpreter":
        _interpret(monkeypatch)
    if HAS_TRITON:
        from voxtile.runtime.launch import Variant

        launch = Variant.launch

        def counted(variant, *args):
            backend.launches[variant.kernel.name] += 1
            backend.constants[variant.kernel.name] = variant.constants
            launch(variant, *args)

        monkeypatch.setattr(Variant, "launch", counted)
    _poison_new_buffers(monkeypatch)
    torch.manual_seed(0)
    return backend


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        is_compiled = metafunc.module.__name__.removeprefix("test_").startswith(COMPILED_ON_A_CPU)
        names = ["cpu", *["no_numba"] * is_compiled, *KERNELS]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    if request.param == "no_numba":
        request.getfixturevalue("no_numba")
        return _backend("cpu", monkeypatch)
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    return _backend(request.param, monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return _backend("gpu", monkeypatch)


@pytest.fixture
def eager_kernels(monkeypatch):
    """Small products take the kernels too."""
    prefer_kernels(monkeypatch)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def no_numba(monkeypatch):
    monkeypatch.setattr("voxtile.runtime.cpu.has_cpu_kernels", lambda: False)


@pytest.fixture(params=["numba", "no_numba"])
def with_and_without_numba(request):
    if request.param == "no_numba":
        request.getfixturevalue("no_numba")


@pytest.fixture
def short_bands(monkeypatch):
    """The portable path cuts even a small tensor's rows into several."""
    for name, value in ("CPU_WINDOWS", 1), ("CPU_BAND", 1), ("LEAST_BAND", 64):
        monkeypatch.setattr(f"voxtile.sparse.conv.portable.{name}", value)
    monkeypatch.setattr("voxtile.sparse.rulebook.portable.CPU_ENTRIES", 1000)


@pytest.fixture
def roomy(gpu, tmp_path_factory):
    """One huge test at a time, whatever the number of workers."""
    if torch.cuda.get_device_properties().total_memory < 48 * 2**30:
        pytest.skip("needs 48 GiB of GPU memory")
    with FileLock(tmp_path_factory.getbasetemp().parent / "huge_tests.lock"):
        yield gpu
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", *["cuda:0"] * HAS_GPU])
def device(request):
    """For code that is plain PyTorch, or too large for the interpreter."""
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture
def scans():
    if "VOXTILE_SCANS" not in os.environ:
        pytest.skip("set VOXTILE_SCANS to the folder of real scans")
    return Path(os.environ["VOXTILE_SCANS"])


@pytest.fixture
def write_survey(tmp_path):
    laspy = pytest.importorskip("laspy")

    def write(name, positions, classes):
        scan = laspy.create(point_format=3)
        scan.header.offsets, scan.header.scales = positions.min(0).round(), [0.01] * 3
        scan.x, scan.y, scan.z = positions.T
        scan.classification = classes
        scan.write(tmp_path / name)
        return tmp_path / name

    return write
