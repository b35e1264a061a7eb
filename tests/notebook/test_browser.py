"""A notebook in real JupyterLab, in Chromium."""

import contextlib
import secrets
import shutil
import subprocess
import sys

import httpx
import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import eventually, free_port, this_ray

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CELLS = [
    "%load_ext raypar\n%raypar launch dp=2",
    "%%ranks\nimport time\nkept = 42\nprint('<img src=x onerror=alert(1)>')\ntime.sleep(600)",
    "%%ranks\nkept",
]


@contextlib.contextmanager
def lab(folder, name, env):
    """A page that shows the notebook `name`, with its kernel ready."""
    port, token = free_port(), secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", f"--port={port}", "--allow-root"]
    command += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly", "--ServerApp.jpserver_extensions=jupyter_lsp=False"]
    private = {f"JUPYTERLAB_{each}_DIR": str(folder / ".lab" / each) for each in ("SETTINGS", "WORKSPACES")}
    server = subprocess.Popen(command, cwd=folder, env={**env, **private, "JUPYTER_TOKEN": token})

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/api").is_success

    try:
        eventually(is_up, 120)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}")
            page.get_by_text("| Idle").wait_for()
            yield page
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.long
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_picture_live_output_and_the_stop_button(local_ray, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in CELLS])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "try.ipynb")
    expect.set_options(timeout=120_000)
    with lab(tmp_path, "try.ipynb", this_ray()) as page:

        def run(number):
            cell = page.locator(".jp-CodeCell").nth(number)
            cell.locator(".cm-content").click()
            page.keyboard.press("Control+Enter")
            return cell.locator(".jp-OutputArea")

        picture = run(0).locator("img")
        eventually(lambda: picture.evaluate("image => image.naturalWidth") > 100)
        sleeping = run(1)
        expect(sleeping).to_contain_text("[ranks 0-1] <img src=x onerror=alert(1)>")
        assert sleeping.locator("img").count() == 0
        page.locator("[data-command='notebook:interrupt-kernel']").click()
        expect(sleeping).to_contain_text("the cell is stopped on every rank")
        expect(run(2)).to_have_text("[ranks 0-1] 42")
