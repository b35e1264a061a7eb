"""For `raypar run`. Only rank 0 handles SIGTERM, and takes a while to save."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path


def square(number):
    return number * number


def save(*_):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        Path(sys.argv[1], "saved").write_text(str(pool.map_async(square, range(3)).get(25)))
    sys.exit(0)


if __name__ == "__main__":
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, save)
    Path(sys.argv[1], f"ready-{os.environ['RANK']}").touch()
    time.sleep(600)
