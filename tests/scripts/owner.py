"""Launches a world, prints its ranks' pids, and then waits to be killed, or exits if told to."""

import os
import signal
import sys
import time

import raypar
from tests.helpers import coordinator_pid, eventually

name, mode = sys.argv[1:]
options = {"on_death": "replace"} if mode == "resumed" else {}
world = raypar.launch("dp=2", name=name, detached=mode == "detached", **options)
if mode == "resumed":  # The world goes on with a second coordinator, which has the first one's record.
    os.kill(coordinator_pid(world), signal.SIGKILL)
    eventually(lambda: world.events)
    world.run(int)
print(*(rank.pid for rank in world.ranks), flush=True)
if mode != "exit":
    world.run(time.sleep, 5 if mode == "detached" else 600)
    time.sleep(600)
