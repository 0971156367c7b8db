"""Draws docs/speed.svg from the rows in `auto` of the table of training speeds in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| `(\S+)`(, 2 streams)? \| auto \|.*?\| ([\d.]+)× ", re.MULTILINE)
LEFT, TOP, PITCH, UNIT = 130, 36, 24, 110  # pixels; UNIT is the peer's speed


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text(encoding="utf-8"))
    bottom = TOP + PITCH * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{bottom + 26}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/><g font-size="13">',
        '<text x="10" y="20" font-weight="bold">Training speed over compiled PyTorch, on two Zen 5 cores</text>',
    ]
    for index, (name, streams, ratio) in enumerate(rows):
        y, length = TOP + PITCH * index, round(UNIT * float(ratio))
        parts.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{name}{streams}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="18" fill="#4c8bb8"/>')
        parts.append(f'<text x="{LEFT + length + 6}" y="{y + 14}">{ratio}×</text>')
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom + 2}" stroke="black" stroke-dasharray="4"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 17}" text-anchor="middle">PyTorch</text></g></svg>\n')
    (DOCS / "speed.svg").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
