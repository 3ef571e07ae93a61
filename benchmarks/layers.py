"""One 3x3x3 submanifold layer beside spconv: kernel times, and errors against float64.

python benchmarks/layers.py scenes.npz
"""

import argparse
import itertools
import statistics

import scenes
import torch
from timing import extra, kernel_times, total

import voxtile as vt

LAYERS = [
    ("nuscenes x4", 16, torch.float16),
    ("office", 32, torch.float16),
    ("kitti", 64, torch.float16),
    ("office", 96, torch.float16),
    ("bunny256", 64, torch.float16),
    ("kitti", 256, torch.float16),
    ("bunny256", 256, torch.float16),
    ("bunny64", 1024, torch.float16),
    ("kitti", 64, torch.float32),
    ("office", 128, torch.float32),
]
# Pairs and widths that the tile choices were not tuned on.
UNTUNED_LAYERS = [
    ("nuscenes", 48, torch.float16),
    ("bunny64", 32, torch.float16),
    ("nuscenes", 128, torch.float16),
    ("kitti x4", 160, torch.float16),
    ("office", 512, torch.float16),
    ("nuscenes", 32, torch.float32),
    ("bunny64", 256, torch.float32),
]
# The least speed-ups wanted: the geometric mean, and the worst layer.
TARGETS = {"forward": (2.3, 1.8), "backward": (3.5, 2.2), "rulebook": (1, 1)}


def voxtile_layer(weight):
    return vt.SparseTensor, lambda x: vt.submanifold_conv(x, weight), weight


def spconv_layer(weight):
    import spconv.pytorch as spconv

    layer = spconv.SubMConv3d(len(weight), len(weight), 3, bias=False, indice_key="layer")
    layer.weight = torch.nn.Parameter(weight.detach())

    def run(x):
        out = layer(x)
        x.indice_dict = out.indice_dict  # spconv keeps the rulebook on the output alone
        return out

    return spconv.SparseConvTensor, run, layer.weight


def exact_results(features, coords, shape, weight, grad):
    """The output and both gradients in float64, found without either library."""
    features, weight = (tensor.detach().double().requires_grad_() for tensor in (features, weight))
    side = max(shape) + 2
    strides = side ** torch.arange(3, -1, -1, device=coords.device)
    keys = (coords * strides).sum(1)
    known, rows = keys.sort()
    out = torch.zeros_like(features)
    for tap in itertools.product(range(3), repeat=3):
        wanted = keys + ((strides.new_tensor(tap) - 1) * strides[1:]).sum()
        place = torch.searchsorted(known, wanted).clamp(max=len(keys) - 1)
        (targets,) = torch.nonzero(known[place] == wanted, as_tuple=True)
        out = out.index_add(0, targets, features[rows[place[targets]]] @ weight[:, *tap].T)
    return out.detach(), *torch.autograd.grad(out, (features, weight), grad.double())


def measure(layer, features, sites, grad, expected):
    tensor, run, weight = layer
    x = tensor(features, *sites)
    out = run(x).features

    def backward(out=out):
        return torch.autograd.grad(out, (features, weight), grad, retain_graph=True)

    def fresh():
        backward(run(tensor(features, *sites)).features)

    results = zip((out.detach(), *backward()), expected, strict=True)
    errors = [float((ours - exact).norm() / exact.norm()) for ours, exact in results]
    if not max(errors) < 0.02:
        raise RuntimeError(f"wrong result: relative errors {errors}")
    forward, back, whole = kernel_times([lambda: run(x), backward, fresh])
    return {"forward": forward, "backward": back, "rulebook": extra(whole, forward, back)}, errors


def compare(path, scene, channels, dtype, verbose):
    torch.manual_seed(0)
    sites = coords, shape, _ = scenes.load(path, scene, "cuda")
    features, grad = torch.randn(2, len(coords), channels, device="cuda").to(dtype)
    weight = (torch.randn(channels, 3, 3, 3, channels, device="cuda") / channels**0.5).to(dtype)
    expected = exact_results(features, coords, shape, weight, grad)
    operands = features.clone().requires_grad_(), sites, grad, expected
    theirs, their_errors = measure(spconv_layer(weight), *operands)
    ours, our_errors = measure(voxtile_layer(weight.requires_grad_()), *operands)

    ratios = {part: total(theirs[part]) / total(ours[part]) for part in TARGETS}
    cells = [f"{total(theirs[p]):.0f} / {total(ours[p]):.0f} | {ratios[p]:.2f}x" for p in TARGETS]
    cells += [f"{a:.1e} / {b:.1e}" for a, b in zip(their_errors, our_errors, strict=True)]
    print(f"| {scene} | {channels} | {str(dtype)[6:]} | {' | '.join(cells)} |")
    for part in ours if verbose else ():
        print(f"  {part}:", ", ".join(f"{n[:44]} {t:.1f}" for n, (_, t) in ours[part].items()))
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="the file that scenes.py wrote")
    parser.add_argument("--untuned", action="store_true", help="other widths and scenes")
    parser.add_argument("--verbose", action="store_true", help="list voxtile's kernels")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. spconv / voxtile:")
    print("forward, backward and rulebook in microseconds; errors of output and both gradients")
    layers = UNTUNED_LAYERS if arguments.untuned else LAYERS
    ratios = [compare(arguments.scenes, *layer, arguments.verbose) for layer in layers]
    for part, (mean, worst) in TARGETS.items():
        column = [row[part] for row in ratios]
        print(
            f"{part}: geometric mean {statistics.geometric_mean(column):.2f}x (target {mean}x), "
            f"worst {min(column):.2f}x (target {worst}x)"
        )


if __name__ == "__main__":
    main()
