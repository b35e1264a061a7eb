"""Uses on a rank what any Python script may use."""

import argparse
import atexit
import builtins
import gzip
import multiprocessing
import os
import threading
import time
from pathlib import Path

import raypar


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    return parser.parse_args()


class Square:
    def __init__(self, number):
        self.value = number * number


class Logger:
    def __init__(self):
        out = arguments().out
        self.file, self.cycle = open(out / "log.csv", "w"), self  # noqa: SIM115
        self.file.write("step\n")
        builtins.kept = gzip.open(out / "global.gz", "wt")  # noqa: SIM115
        builtins.kept.write("kept")
        threading.Timer(1, (out / "thread").touch).start()
        atexit.register(print, "at exit")

    def __del__(self):
        self.file.write("finalised\n")


def squares(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return [each.value for each in pool.map_async(Square, range(3)).get(60) if isinstance(each, Square)]


if __name__ == "__main__":
    with raypar.launch("dp=1", env={"COLOUR": "red"}) as world:
        assert world.run(lambda: (os.environ["HF_TOKEN"], os.environ["COLOUR"])) == [("secret", "red")]
        assert world.run(squares, "fork") == world.run(squares, "spawn") == [[0, 1, 4]]
        logger = world.spawn(Logger)
        running = world.submit(time.sleep, 600)
        time.sleep(0.3)
