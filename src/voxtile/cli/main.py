"""Arguments, and errors as one line."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return kind(text)

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="voxtile", description="Sparse 3D networks on Triton.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small U-Net and draw its predictions")
    demo.add_argument("scan", nargs="?", type=Path, help="a LAS or LAZ file with classes")
    demo.add_argument("--steps", type=_positive(int), default=300, help="default: %(default)s")
    demo.add_argument(
        "--out", type=Path, default=Path("voxtile-demo.png"), help="default: %(default)s"
    )
    bench = commands.add_parser("bench", help="time the reference networks, beside spconv")
    bench.add_argument("scan", nargs="?", type=Path, help="a point cloud file")
    bench.add_argument("--columns", type=int, help="of a .bin file (default: 4)")
    bench.add_argument(
        "--dtype",
        choices=["float16", "float32", "float64"],
        help="of a .bin file (default: float32)",
    )
    bench.add_argument(
        "--repeats", type=_positive(int), help="timed steps (default: 20 on a GPU, 3 on the CPU)"
    )
    for command, size in (demo, "to suit the scan"), (bench, "0.05"):
        command.add_argument(
            "--voxel-size", type=_positive(float), help=f"in the scan's units (default: {size})"
        )
        command.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if found")
        command.epilog = "Without a scan, a street is simulated."
    return parser


def _run(arguments: argparse.Namespace) -> None:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was given, but PyTorch finds no GPU")
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    torch.manual_seed(0)
    if arguments.command == "bench":
        from voxtile.cli.bench import bench, scene

        x = scene(arguments.scan, arguments.columns, arguments.dtype, arguments.voxel_size)
        bench(x.to(device), arguments.repeats)
        return
    if not (find_spec("tqdm") and find_spec("PIL")):
        raise ModuleNotFoundError("the demo needs tqdm and pillow: pip install 'voxtile[tools]'")
    from voxtile.cli.demo import demo

    demo(arguments.scan, arguments.voxel_size, arguments.steps, arguments.out, device)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(argv))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"voxtile: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
