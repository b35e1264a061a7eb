"""Copies the pictures that the manual shows from the notebooks' stored outputs. `make docs` runs it."""

import json
from pathlib import Path

DOCS = Path(__file__).parent
# By file: the notebook, and how the cell that draws it ends.
PICTURES = {
    "world.svg": ("6-surviving", "world"),
    "stats.svg": ("4-debugging", "world.stats(seconds=2)"),
    "slices.svg": ("2-tensor-parallel", "self_attn.k_proj"),
}


def picture(notebook, ending):
    cells = json.loads((DOCS.parent / "notebooks" / f"{notebook}.ipynb").read_text())["cells"]
    outputs = [out for cell in cells if "".join(cell["source"]).endswith(ending) for out in cell.get("outputs", ())]
    (svg,) = [out["data"]["image/svg+xml"] for out in outputs if "image/svg+xml" in out.get("data", {})]
    return "".join(svg)


if __name__ == "__main__":
    for name, source in PICTURES.items():
        (DOCS / name).write_text(picture(*source))
