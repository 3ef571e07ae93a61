"""Readers, on files that the tests write and on real scans."""

import numpy as np
import pytest
import torch

import voxtile as vt

POINTS = np.array([[1.5, -2, 3, 7], [4, 5.25, np.nan, 8], [0, 0, 1, 9]], np.float32)


def rows_of_text(points):
    return "".join(" ".join(map(str, row)) + "\n" for row in points).encode()


def ply(encoding, points=POINTS):
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "heat"))
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    binary = points.astype(">f4" if "big" in encoding else "<f4").tobytes()
    return header.encode() + (rows_of_text(points) if encoding == "ascii" else binary)


def pcd(encoding, points=POINTS, last="heat"):
    header = (
        f"VERSION 0.7\nFIELDS x y z {last}\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
        f"WIDTH {len(points)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\n"
        f"DATA {encoding}\n"
    )
    return header.encode() + (rows_of_text(points) if encoding == "ascii" else points.tobytes())


FILES = {
    "ascii.ply": ply("ascii"),
    "windows.PLY": ply("ascii").replace(b"\n", b"\r\n"),
    "little.ply": ply("binary_little_endian"),
    "big.ply": ply("binary_big_endian"),
    "ascii.pcd": pcd("ascii"),
    "windows.PCD": pcd("ascii").replace(b"\n", b"\r\n"),
    "spaced.pcd": pcd("ascii").replace(b"\n", b" \n").replace(b"5 ", b"5\t"),
    "binary.pcd": pcd("binary"),
    "header.ply": ply("binary_big_endian").replace(b"\n", b"\r\n"),
    "header.pcd": pcd("binary").replace(b"\n", b"\r\n"),
    "latin.ply": ply("binary_little_endian").replace(b"element", b"comment Cr\xe9\xe9\nelement"),
    "latin.pcd": b"# Cr\xe9\xe9\n" + pcd("binary"),
    "blank.ply": ply("ascii").replace(b"\n4.0", b"\n\n4.0"),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content)
        return vt.read_points(tmp_path / name, **options)

    return read


def assert_same(found, expected):
    torch.testing.assert_close(found, torch.from_numpy(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FILES)
def test_formats(read, name):
    assert_same(read(name, FILES[name]), POINTS)


@pytest.mark.parametrize("name", FILES)
def test_truncated(read, name):
    content = FILES[name]
    without_a_row = content[: content.rindex(b"0.0 0.0") if b"ascii" in content else -16]
    for part in b"", content[:30], content[:-9], without_a_row:
        with pytest.raises(ValueError, match=name) as refusal:
            read(name, part)
        assert "\n" not in str(refusal.value)


def test_what_follows_the_vertices_of_a_binary_ply_is_left_alone(read):
    content = FILES["little.ply"]
    faces = b"element face 2\nproperty list uchar uchar vertex_indices\nend_header"
    triangle_and_quad = bytes([3, 0, 1, 2, 4, 0, 1, 2, 0])
    assert_same(read("a.ply", content.replace(b"end_header", faces) + triangle_and_quad), POINTS)
    assert_same(read("a.ply", content + b"\r\n"), POINTS)
    with pytest.raises(ValueError, match="unexpected length"):
        read("a.ply", content.replace(b"property float heat\n", b""))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b" 9.0", b"", "lack their heat"), (b"heat", b"body heat", "name has a space")],
)
def test_no_field_of_a_ply_is_dropped(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read("a.ply", FILES["ascii.ply"].replace(old, new))


def test_one_point(read):
    assert_same(read("a.ply", ply("ascii", POINTS[:1])), POINTS[:1])
    assert_same(read("a.pcd", pcd("ascii", POINTS[:1])), POINTS[:1])


def test_packed_colour(read):
    points = POINTS[:1].copy()
    points.view(np.uint32)[0, 3] = 0x102030
    assert read("a.pcd", pcd("binary", points, "rgb")).tolist() == [[1.5, -2, 3, 16, 32, 48]]


def test_mesh_keeps_every_vertex_once(read):
    mesh = b"mtllib a.mtl\nv 0 0 0\nv  1 0 0 # note\nv\t0 1 0\nv 5 5 5\nvt 0 0\nvt 1 1\n"
    mesh += b"usemtl a\nf 1/1 2/1 3/1\nusemtl b\nf 3/2 2/2 1/2\n"
    assert read("a.obj", mesh).tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [5, 5, 5]]
    assert read("a.obj", b"v 1 2 3 1 0.5 0\n").tolist() == [[1, 2, 3, 1, 0.5, 0]]
    with pytest.raises(ValueError, match="fewer than 3 coordinates"):
        read("a.obj", b"v 1 2 3\nv 4 5")


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_survey(write_survey, suffix):
    positions = np.array([[5000000.01, 700000.5, 12], [5000000.11, 700001.25, 13]])
    path = write_survey(f"a.{suffix}", positions, [2, 6])
    points = vt.read_points(path, fields=["classification"])
    np.testing.assert_allclose(points, np.c_[positions, [2, 6]], rtol=0, atol=1e-8)
    path.write_bytes(path.read_bytes()[:-34])
    with pytest.raises(ValueError, match=f"a.{suffix}"):
        vt.read_points(path)


def test_numpy(tmp_path):
    columns = dict(zip(("heat", "z", "y", "x"), POINTS.T[::-1], strict=True))
    np.save(tmp_path / "matrix.npy", POINTS)
    np.save(tmp_path / "records.npy", np.rec.fromarrays(columns.values(), names=list(columns)))
    np.savez(tmp_path / "one.npz", points=POINTS)
    np.savez(tmp_path / "columns.npz", **columns)
    for path in tmp_path.iterdir():
        assert_same(vt.read_points(path), POINTS)
    for wrong in POINTS[:, :2], np.array([None]):
        np.save(tmp_path / "wrong.npy", wrong)
        with pytest.raises(ValueError, match=r"wrong\.npy"):
            vt.read_points(tmp_path / "wrong.npy")


def test_raw(read):
    assert_same(read("a.bin", POINTS.tobytes(), columns=4), POINTS)
    assert_same(read("a.bin", POINTS.astype("f2").tobytes(), columns=4, dtype="float16"), POINTS)
    named = read("a.bin", POINTS.tobytes(), columns=["z", "y", "x", "heat"], fields=[])
    assert_same(named, POINTS[:, [2, 1, 0]])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.bin", {}, "columns must give"),
        ("a.bin", {"columns": 5}, "48 bytes are not a whole number of rows of 5 float32"),
        ("a.bin", {"columns": 4, "fields": ["heat"]}, "no field 'heat'"),
        ("a.bin", {"columns": ["a", "b", "c"]}, "no field 'x'"),
        ("a.ply", {"columns": 4}, ".bin files only"),
        ("a.txt", {}, "the extension must be"),
    ],
)
def test_refusals(read, name, options, message):
    with pytest.raises(ValueError, match=message):
        read(name, POINTS.tobytes(), **options)


@pytest.mark.parametrize(
    ("name", "options", "points", "finite"),
    [
        ("kitti.bin", {"columns": 4}, 124_668, 124_668),
        ("nuscenes.bin", {"columns": 5, "dtype": "float16"}, 271_156, 271_156),
        ("office.pcd", {}, 307_200, 254_456),
        ("bunny.obj", {}, 35_947, 35_947),
        ("autzen.laz", {}, 110_000, 110_000),
        ("formats/ascii.pcd", {}, 1771, 1771),
        ("formats/binary.pcd", {}, 1000, 1000),
        ("formats/ascii.ply", {}, 502, 502),
        ("formats/binary.ply", {}, 502, 502),
        ("formats/v12.las", {}, 1065, 1065),
    ],
)
def test_real_scans(scans, name, options, points, finite):
    voxels = vt.voxelize(vt.read_points(scans / name, **options), 0.05)
    assert (len(voxels.rows), voxels.counts.sum()) == (points, finite)
