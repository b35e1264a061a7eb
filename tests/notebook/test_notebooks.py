"""`python -m tests.notebook.test_notebooks` also writes the outputs into the notebooks."""

import os

import nbclient
import nbformat
import pytest

from tests import loopback
from tests.helpers import ROOT, beyond_the_sample, free_port, this_ray

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SAMPLE = "1-layouts"
ERRORS = {"4-debugging": ["RankError", "CollectiveMismatch", "RankDied"]}


def execute(path, env):
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=240, record_timing=False, coalesce_streams=True)
    return client.execute(cwd=path.parent, env={**env, "PORT": str(free_port())})


@pytest.mark.parametrize(
    "path", [each if each.stem == SAMPLE else beyond_the_sample(each) for each in NOTEBOOKS], ids=lambda path: path.stem
)
def test_a_notebook_runs(local_ray, path):
    outputs = [each for cell in execute(path, this_ray()).cells for each in cell.get("outputs", ())]
    assert [each.ename for each in outputs if each.output_type == "error"] == ERRORS.get(path.stem, [])
    assert not any("UsageError" in each.get("text", "") for each in outputs)


if __name__ == "__main__":
    loopback.confine()
    for path in NOTEBOOKS:
        notebook = execute(path, os.environ)
        for cell in (each for each in notebook.cells if "outputs" in each):  # Ray's logs name this machine's folders.
            cell.outputs = [
                each for each in cell.outputs if each.get("name") != "stderr" and "(raylet)" not in str(each)
            ]
        nbformat.write(notebook, path)
