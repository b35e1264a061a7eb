"""A real IPython kernel, and each cell's output as a front end would end up showing it."""

import queue
import re
import time
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel


@dataclass
class Cell:
    outputs: dict = field(default_factory=dict)
    error: str | None = None
    done: bool = False

    @property
    def text(self):
        shown = "\n".join(each.get("text/plain", "") for each in self.outputs.values())
        return re.sub(r"\x1b\[[0-9;]*m", "", shown)

    @property
    def lines(self):
        return [" ".join(each.split()) for each in self.text.splitlines() if each]

    def of_kind(self, kind):
        return [each[kind] for each in self.outputs.values() if kind in each]


class Kernel:
    def __init__(self, **options):
        self.manager, self._client = start_new_kernel(startup_timeout=120, **options)
        self._cells = {}

    def start(self, code, allow_stdin=True):
        return self._cells.setdefault(self._client.execute(code, stop_on_error=False, allow_stdin=allow_stdin), Cell())

    def answer(self, line):
        """Wait for the running cell's `input()`, and return its prompt."""
        prompt = self._client.get_stdin_msg(timeout=60)["content"]["prompt"]
        if line is not None:
            self._client.input(line)
        return prompt

    def until(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, list(self._cells.values())[-1]
            try:
                self._take(self._client.get_iopub_msg(timeout=0.1))
            except queue.Empty:
                continue

    def run(self, code, raises=None):
        cell = self.start(code)
        self.until(lambda: cell.done)
        assert cell.error == raises, cell.text
        return cell

    def value(self, expression):
        return eval(self.run(f"print(repr({expression}))").text)

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel()

    def _take(self, message):
        cell, kind, content = (
            self._cells.get(message["parent_header"].get("msg_id")),
            message["msg_type"],
            message["content"],
        )
        if cell is None:
            return
        cell.done |= content.get("execution_state") == "idle"
        key = content.get("transient", {}).get("display_id", len(cell.outputs))
        if kind in ("display_data", "update_display_data", "execute_result"):
            cell.outputs[key] = content["data"]
        elif kind == "stream":
            cell.outputs.setdefault(content["name"], {"text/plain": ""})["text/plain"] += content["text"]
            cell.error = cell.error or ("UsageError" if content["text"].startswith("UsageError") else None)
        elif kind == "error":
            cell.outputs[key], cell.error = {"text/plain": "\n".join(content["traceback"])}, content["ename"]
