"""Tables in Markdown, from the parts of a benchmark that the command line names."""

import argparse

import torch


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_parts(description, targets, parts):
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help="by default, all")
    names = parser.parse_args().parts or by_name
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Targets: {targets}")
    for name in names:
        print(f"\n{name}")
        by_name[name]()
