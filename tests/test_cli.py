"""The commands, as users run them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import voxtile as vt
from voxtile.cli.demo import scores
from voxtile.cli.main import main
from voxtile.cli.occupancy import describe


def table_row(output, name):
    (line,) = (line for line in output.splitlines() if line.startswith(name))
    return [float(word.rstrip("x")) for word in line.removeprefix(name).split()]


def test_scores():
    truth, guess = torch.tensor([0, 0, 0, 1]), torch.tensor([0, 2, 1, 1])
    expected = {"a": 1 / 3, "b": 1 / 2, "mean IoU": 5 / 12, "accuracy": 1 / 2}
    assert scores(truth, guess, ["a", "b", "c"]) == pytest.approx(expected)


def test_demo_learns_a_street(tmp_path, capsys):
    assert main(["demo", "--steps", "40", "--out", str(tmp_path / "demo.png")]) == 0
    learned, commonest = table_row(capsys.readouterr().out, "mean IoU")
    assert learned > 0.4 > 0.1 > commonest
    with Image.open(tmp_path / "demo.png") as image:
        truth, prediction = np.hsplit(np.asarray(image), 2)
    assert truth.std() > 10 and prediction.std() > 10


def test_demo_learns_a_survey(write_survey, tmp_path, capsys):
    random = np.random.default_rng(0)
    trees = random.random(6000) < 0.3
    height = np.where(trees, random.uniform(3, 9, 6000), 0)
    positions = np.c_[random.uniform(0, 80, (6000, 2)), height] + [600_000, 5_000_000, 300]
    scan = write_survey("wood.LAZ", positions, np.where(trees, 5, 2))
    assert main(["demo", str(scan), "--steps", "40", "--out", str(tmp_path / "demo.png")]) == 0
    learned, commonest = table_row(capsys.readouterr().out, "high vegetation")
    assert (learned > 0.9, commonest) == (True, 0)


def test_demo_learns_a_real_survey(scans, tmp_path, capsys):
    scan = str(scans / "autzen.laz")
    assert main(["demo", scan, "--steps", "80", "--out", str(tmp_path / "demo.png")]) == 0
    learned, commonest = table_row(capsys.readouterr().out, "mean IoU")
    assert learned > commonest + 0.1


def test_bench(tmp_path, capsys):
    np.random.default_rng(0).random((800, 4), np.float32).tofile(tmp_path / "cube.bin")
    assert main(["bench", str(tmp_path / "cube.bin"), "--repeats", "1", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "read as 4 float32 columns: 800 points" in output
    assert table_row(output, "unet     fp32 inference")[0] > 0
    assert table_row(output, "encoder  fp32 inference")[0] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "missing.ply"], "No such file"),
        (["bench", "short.bin"], "not a whole number of rows"),
        (["bench", "empty.pcd"], "empty.pcd is empty"),
        (["bench", "cut.las"], "cut.las"),
        (["bench", "wide.bin"], "read as 4 float32 columns: voxel_size [0.05, 0.05, 0.05] is too"),
        (["demo", "--voxel-size", "500"], "give a smaller --voxel-size"),
        (["demo", "short.bin"], "LAS or LAZ"),
        (["demo", "plain.las"], "two classes"),
        (["demo", "--out", "plain.las"], "--out must name a .png"),
    ],
)
def test_errors_are_one_line(write_survey, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.bin").write_bytes(bytes(20))
    (tmp_path / "empty.pcd").touch()
    (np.eye(4, dtype=np.float32) * 1e9).tofile("wide.bin")
    survey = write_survey("plain.las", np.eye(3), [1, 1, 1])
    (tmp_path / "cut.las").write_bytes(survey.read_bytes()[:-5])
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("size", "advice"), [(0.25, "a smaller"), (0.001, "a larger"), (0.05, "")])
def test_a_voxel_size_that_does_not_suit_says_so(size, advice):
    points = torch.rand(10_000, 3, generator=torch.Generator().manual_seed(0))
    text = describe(len(points), vt.voxelize(points, size).tensor, size)
    assert text.partition(": try ")[2].removesuffix(" --voxel-size") == advice


def test_runs_as_a_module():
    command = [sys.executable, "-m", "voxtile", "bench", "--voxel-size", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "must be above 0" in result.stderr
