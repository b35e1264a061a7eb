import re
import runpy

import pytest

from tests.bench import report
from tests.helpers import ROOT, beyond_the_sample, python, this_ray

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "tests" / "bench" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
SAMPLE = ("layouts.md", "tutorial.md")


@pytest.mark.parametrize(
    "page",
    [page if page.name in SAMPLE else beyond_the_sample(page) for page in PAGES if "```python" in page.read_text()],
    ids=lambda page: page.name,
)
def test_the_examples_run(local_ray, tmp_path, page):
    """Blocks marked `python` are whole programs. Fragments are marked `py`."""
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
    (tmp_path / "test_example.py").write_text(code)
    done = python(
        *["-m", "pytest"] * ("def test_" in code), "test_example.py", cwd=tmp_path, env=this_ray(), seconds=280
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", page.read_text()):
        text = re.sub("[`,]", "", (page.parent / target).read_text().lower()).replace("-", " ")
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text, (target, anchor)


def test_the_pictures_are_the_notebooks():
    made = runpy.run_path(str(ROOT / "docs" / "pictures.py"))
    for name, source in made["PICTURES"].items():
        assert (ROOT / "docs" / name).read_text() == made["picture"](*source), "run: python docs/pictures.py"


def test_the_headline_figures_are_the_benchmarks():
    page = report.PAGE.read_text()
    assert [row for row in report.headlines() if " | ".join(row[:-1]) not in page] == []


def test_the_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    is_current = made["PAGE"].read_text() == made["reference"]()
    assert is_current, "run: python docs/reference.py"
