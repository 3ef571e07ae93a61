"""The README's chart, from the table that networks.py printed.

python benchmarks/networks.py scenes.npz table | python benchmarks/chart.py > docs/networks.svg
"""

import re
import sys
from xml.etree.ElementTree import Element, SubElement, indent, tostring

# The first three timed columns of the table.
SERIES = {
    "spconv's code, eager": "#56b4e9",
    "vt.models, eager": "#0072b2",
    "spconv's code, captured": "#e69f00",
}
WIDTH, LEFT, TOP, BAR, GAP = 720, 265, 64, 14, 12


def rows(text):
    for line in text.splitlines():
        if gains := re.findall(r"\(([\d.]+)x\)", line):
            yield ", ".join(cell.strip() for cell in line.split("|")[1:4]), [*map(float, gains[:3])]


def chart(text):
    found, chip = list(rows(text)), text.split(",")[0]
    height = TOP + sum(BAR * len(gains) + GAP for _, gains in found) + 16
    unit = (WIDTH - LEFT - 50) / max(max(gains) for _, gains in found)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}")
    svg.set("style", "font: 12px sans-serif; fill: #222")

    def add(tag, text=None, **attributes):
        named = {name.replace("_", "-"): f"{value}" for name, value in attributes.items()}
        SubElement(svg, tag, named).text = text

    add("rect", width=WIDTH, height=height, fill="white")
    add(
        "text",
        f"Speed-up over spconv 2.3.8, wall time of a step, {chip}",
        x=10,
        y=20,
        font_weight="bold",
    )
    for place, (name, colour) in enumerate(SERIES.items()):
        add("rect", x=10 + 190 * place, y=33, width=12, height=12, fill=colour)
        add("text", name, x=28 + 190 * place, y=43)
    y = TOP
    for name, gains in found:
        add("text", name, x=LEFT - 8, y=y + BAR * len(gains) // 2 + 4, text_anchor="end")
        for gain, colour in zip(gains, SERIES.values(), strict=False):
            add("rect", x=LEFT, y=y, width=round(gain * unit), height=BAR - 2, fill=colour)
            add("text", f"{gain}x", x=LEFT + round(gain * unit) + 4, y=y + BAR - 3)
            y += BAR
        y += GAP
    level = LEFT + round(unit)
    add("line", x1=level, x2=level, y1=TOP - 6, y2=y - 4, stroke="#222", stroke_dasharray=3)
    add("text", "spconv", x=level, y=y + 8, text_anchor="middle")
    indent(svg)
    return tostring(svg, encoding="unicode")


if __name__ == "__main__":
    print(chart(sys.stdin.read()))
