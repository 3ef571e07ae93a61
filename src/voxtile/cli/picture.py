"""True and predicted classes side by side, as a PNG."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

PANEL, MARGIN, LINE = 900, 20, 30  # pixels
TILT = math.radians(50)  # of the line of sight, below the horizon
BACKGROUND = 18, 20, 26
COLOURS = "#8a8f98", "#e9c46a", "#e76f51", "#4ea8de", "#57cc69", "#f5f5f5", "#f062c0"


def _colour(label: int) -> tuple[int, ...]:
    name = COLOURS[label] if label < len(COLOURS) else f"hsl({label * 137 % 360}, 70%, 60%)"
    return ImageColor.getrgb(name)


def draw(path: Path, positions: Tensor, truth: Tensor, guess: Tensor, classes: list[str]) -> None:
    x, y, z = positions.numpy().T
    view = np.stack([x, -y * math.sin(TILT) - z * math.cos(TILT)])
    view -= view.min(1, keepdims=True)
    across, down = (view * ((PANEL - 3) / (view.max() or 1))).astype(int)
    far_first = np.argsort(z * math.sin(TILT) - y * math.cos(TILT))
    palette = np.array([_colour(label) for label in range(len(classes))], np.uint8)

    top, columns = MARGIN + LINE, 8
    legend = top + down.max() + MARGIN
    height = legend + math.ceil(len(classes) / columns) * LINE + MARGIN
    pixels = np.full((height, 2 * PANEL + 3 * MARGIN, 3), BACKGROUND, np.uint8)
    panels = {"truth": (MARGIN, truth), "prediction": (PANEL + 2 * MARGIN, guess)}
    for left, labels in panels.values():
        for dy, dx in np.ndindex(2, 2):
            place = top + down[far_first] + dy, left + across[far_first] + dx
            pixels[place] = palette[labels.numpy()[far_first]]

    image = Image.fromarray(pixels)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(20)
    for title, (left, _) in panels.items():
        pen.text((left, MARGIN), title, "white", font)
    for label, name in enumerate(classes):
        corner = MARGIN + label % columns * 2 * PANEL // columns, legend + label // columns * LINE
        pen.text(corner, name, _colour(label), font)
    image.save(path, "PNG")
