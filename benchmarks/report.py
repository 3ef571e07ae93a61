"""Tables in Markdown, from the parts of a benchmark that the command line names."""

import argparse

import torch


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_parts(description, targets, parts, takes_scenes=False):
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    if takes_scenes:
        parser.add_argument("scenes", help="the file that scenes.py wrote")
    parser.add_argument("parts", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    chip = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{chip}, PyTorch {torch.__version__}. Targets: {targets}")
    for name in arguments.parts or by_name:
        print(f"\n{name}")
        by_name[name](*[arguments.scenes] if takes_scenes else [])
