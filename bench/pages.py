"""Writes measured tables into the docs, between a pair of comments that name them."""

import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parent.parent


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def publish(name: str, text: str) -> None:
    print(f"\n{text}")
    section = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        before = page.read_text("utf-8")
        page.write_text(section.sub(lambda match: f"{match[1]}{text}\n{match[2]}", before), "utf-8")
