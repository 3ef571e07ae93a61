"""Triton's cache folder, shared or damaged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

COMPILE = """
import sys, torch, triton, compile_kernels as offline
from voxtile.sparse.rulebook import header
triton.runtime.driver.set_active(offline._Driver(offline.CHIPS["sm_90"]))
given = torch.zeros(16, dtype=torch.int64)
for folder in sys.argv[1:]:
    triton.knobs.cache.dir = folder
    header.write_header.jit.device_caches.clear()
    try:
        print(len(header._WRITE.compile((given, 1, 1, 1, 1, 1, 1, given, 1, 1)).kernel))
    except RuntimeError as error:
        print(error)
"""
TRAIN = """
import torch, oracle
oracle.check_layer(oracle.Layer.usual("submanifold"), "cuda", torch.float16, 4, 16)
print("right")
"""


def start(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | {"TRITON_INTERPRET": "0"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_a_damaged_or_unwritable_cache_is_named(tmp_path):
    damages = {"*.cubin": 0.9, "write_header.json": 0.5, "__grp__*": 0}
    folders = [tmp_path / str(number) for number in range(len(damages))]
    sizes = start(COMPILE, *folders).communicate()[0].split()
    assert len(sizes) == 3 and min(map(int, sizes)) > 1000
    for folder, (pattern, kept) in zip(folders, damages.items(), strict=True):
        (path,) = folder.rglob(pattern)
        os.truncate(path, int(path.stat().st_size * kept))
    folders.append(path / "inside a file")  # root could write to a read-only folder
    messages = start(COMPILE, *folders).communicate()[0].splitlines()
    for folder, message in zip(folders, messages, strict=True):
        is_repaired = message == sizes[0] and folder in folders[1:3]  # Triton 3.8 can, for some
        assert is_repaired or message.startswith(f"Triton cannot use its cache in {folder} ")


def test_eight_processes_share_an_empty_cache(gpu, tmp_path):
    processes = [start(TRAIN, TRITON_CACHE_DIR=str(tmp_path)) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["right\n"] * 8
    assert list(tmp_path.rglob("gather_tiles.json"))
