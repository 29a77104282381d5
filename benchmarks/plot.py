"""Draws docs/speed.svg from the Q4_K_M rates in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ENGINES = {"Warmline": "#d9480f", "llama.cpp": "#adb5bd", "ik_llama.cpp": "#495057"}
LEFT, TOP, COLUMN, ROW, BAR, LONGEST = 130, 62, 180, 62, 15, 135  # pixels


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{words}</text>'


def bar(x: float, y: float, width: float, engine: str) -> str:
    size = f'width="{width:.0f}" height="{BAR - 2}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{ENGINES[engine]}"/>'


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    table = re.findall(r"^\| Ratio.*\n(?:\|.*\n)+", page, re.MULTILINE)[0]
    header, _, *rows = (line.strip("| ").split(" | ")[:5] for line in table.splitlines())
    starts = [at for at, row in enumerate(rows) if row[0].endswith("Q4_K_M**")]
    parts = [text(10, 20, "Tokens a second on two cores", "bold")]
    for index, engine in enumerate(ENGINES):
        x = LEFT + COLUMN + 110 * index
        parts += [bar(x, 9, BAR, engine), text(x + BAR + 5, 20, engine)]
    for column, load in enumerate(header[1:]):
        parts.append(text(LEFT + column * COLUMN, TOP - 10, load, "bold"))
    for group, start in enumerate(starts):
        top = TOP + group * ROW
        parts.append(text(10, top + 26, rows[start][0].split("**")[1], "bold"))
        by_load = (cell.split(", ") for cell in rows[start + 1][1:])
        for column, rates in enumerate(by_load):
            for index, (engine, rate) in enumerate(zip(ENGINES, rates, strict=True)):
                x, y = LEFT + column * COLUMN, top + index * BAR
                width = LONGEST * float(rate) / max(map(float, rates))
                parts += [bar(x, y, width, engine), text(x + width + 4, y + 11, rate)]
    box = f"0 0 {LEFT + COLUMN * len(header[1:])} {TOP + ROW * len(starts)}"
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" style="font: 12px sans-serif">'
    )
    backdrop = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "speed.svg").write_text("\n".join([opening, backdrop, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
