"""The lists of replaced and private names are complete and true, and a rename in a library gives one clear error."""

import ast
import importlib
import pkgutil
import re
import sys
import tomllib

import pytest
import torch.distributed as dist

import raypar
from raypar import patches
from raypar.patches import installer, private_names, table
from tests.helpers import ROOT

SOURCES = {path.relative_to(ROOT / "raypar").as_posix(): path.read_text() for path in (ROOT / "raypar").rglob("*.py")}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}
# Python's own, and those of libraries that raypar only looks at if the program uses them.
OF_PYTHON = "_asdict _current_frames _DummyThread _exit _fields _getframe _is_owned _replace _run_exitfuncs _slotnames"
OF_OTHERS = "_allow_stdin _fingerprint _fixtureinfo _format_columns _reloader _threading_atexits"
# These name a module, or exist only in some supported versions or models, where the code looks first.
UNCHECKED = """_apply_gate _private _raylet _fsdp_param_group _fsdp_param_groups _all_reduce_state _comm_ctx
_partial_reduce_output _post_forward_indices _training_state _inner_forward _base_layer"""


@pytest.mark.parametrize("part", [part for part in private_names.NAMES if part != "torch with NCCL"])
def test_the_private_names_exist(part):
    private_names.require_private_names(part)


def test_every_private_name_in_the_source_is_listed():
    own, used = set(), set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute) and re.match(r"_(?!raypar_)[A-Za-z]", node.attr):
            (own if getattr(node.value, "id", "") in ("self", "cls") else used).add(node.attr)
    listed = re.findall(r"\w+", f"{private_names.NAMES} {OF_PYTHON} {OF_OTHERS} {UNCHECKED}")
    assert used - own - set(listed) == set()


def test_private_modules_are_imported_only_in_patches():
    private = re.compile(
        r"^ *(from|import) (torch|ray|transformers|peft)\b.*[. ]_[A-Za-z]|\b(torch|ray)\._[A-Za-z]", re.M
    )
    code = {name: re.sub(r'"[^"\n]*"', "", text) for name, text in SOURCES.items() if not name.startswith("patches/")}
    assert {name: found[0] for name, text in code.items() if (found := private.search(text))} == {}


@pytest.mark.parametrize("target", table.BY_TARGET)
def test_a_listed_target_exists_and_is_replaced_somewhere(target):
    if not table.BY_TARGET[target].may_be_absent:
        pkgutil.resolve_name(target)
    assert any(f'"{target}"' in text for name, text in SOURCES.items() if name != "patches/table.py")


def test_a_target_that_is_not_listed_is_refused():
    with pytest.raises(raypar.RayparError, match=r"not in raypar/patches/table\.py"):
        patches.wrap("os:getcwd", lambda original: original)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A module that has not been imported yet, with two targets in the table."""
    (tmp_path / "some_library.py").write_text("def double(x, *, times=2):\n    return times * x\n")
    listed = dict.fromkeys(("some_library:double", "some_library:renamed"), table.Patch((), "", ""))
    for name, value in {"BY_TARGET": listed, "_originals": {}, "_missing": []}.items():
        monkeypatch.setattr(installer, name, value)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)
    yield "some_library"
    sys.modules.pop("some_library", None)


def test_a_function_is_replaced_at_its_import_and_for_those_who_hold_it_already(library):
    patches.wrap("some_library:double", lambda original: lambda x: original(x) + 1)
    double = importlib.import_module(library).double
    assert double(5) == 11
    patches.wrap("some_library:double", lambda original: lambda x: -original(x))
    assert (double(5), patches.original("some_library:double")(5)) == (-10, 10)


def test_a_rename_never_breaks_the_import_and_gives_a_clear_error_afterwards(library):
    patches.wrap("some_library:renamed", lambda original: original)
    patches.require_applied()
    with pytest.warns(match="lacks some_library.renamed"):
        assert importlib.import_module(library).double(1) == 2
    with pytest.raises(raypar.RayparError, match=r"lacks some_library\.renamed.*pip install"):
        patches.require_applied()


def test_a_missing_private_name_is_named_with_the_versions_to_install(monkeypatch):
    monkeypatch.delattr(dist.distributed_c10d, "_update_default_pg")
    with pytest.raises(raypar.RayparError, match=r"with torch 2\..* lacks .*_update_default_pg.*pip install 'torch>="):
        private_names.require_private_names.__wrapped__("torch")


def test_pip_is_held_to_the_tested_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = set(project["dependencies"]).union(*project["optional-dependencies"].values())
    assert {name + bounds for name, bounds in private_names.TESTED.items()} <= wanted
