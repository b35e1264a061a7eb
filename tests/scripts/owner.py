"""Launches a world, prints its ranks' pids, and then waits to be killed, or exits if told to."""

import sys
import time

import raypar

name, mode = sys.argv[1:]
world = raypar.launch("dp=2", device="cpu", name=name, detached=mode == "detached")
print(*(rank.pid for rank in world.ranks), flush=True)
if mode != "exit":
    world.run(time.sleep, 5 if mode == "detached" else 600)
    time.sleep(600)
