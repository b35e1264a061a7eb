"""Launches a world, prints its ranks' pids, and then waits to be killed, or exits if told to."""

import os
import signal
import sys
import time

import ray

import raypar

name, mode = sys.argv[1:]
options = {"on_death": "replace"} if mode == "resumed" else {}
world = raypar.launch("dp=2", device="cpu", name=name, detached=mode == "detached", **options)
if mode == "resumed":  # The world goes on with a second coordinator, which has the first one's record.
    os.kill(ray.get(world._session.client.coordinator.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
    while not world.events:
        time.sleep(0.1)
    world.run(int)
print(*(rank.pid for rank in world.ranks), flush=True)
if mode != "exit":
    world.run(time.sleep, 5 if mode == "detached" else 600)
    time.sleep(600)
