"""The rules that let a newcomer find things. import-linter checks the layers."""

import ast
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "raypar").rglob("*.py")}


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_every_module_says_what_it_is_and_every_package_where_to_start():
    said = {path: ast.get_docstring(tree) or "" for path, tree in SOURCES.items() if path.stem != "__main__"}
    assert [path for path, text in said.items() if not text or (path.stem == "__init__" and "\n" not in text)] == []


def test_the_files_that_the_docs_name_exist():
    known = {
        str(path.relative_to(ROOT))
        for folder in ("raypar", "tests", "deploy", "docs")
        for path in (ROOT / folder, *(ROOT / folder).rglob("*"))
    }
    for page in ("docs/architecture.md", "CONTRIBUTING.md"):
        for name in re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / page).read_text()):
            assert name == "build/" or any(f"/{path}".endswith(f"/{name.rstrip('/')}") for path in known), (
                f"{page} names {name}"
            )
