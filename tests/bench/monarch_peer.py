"""Monarch's empty call to N processes. It runs in a process of its own, since its runtime is not made to be stopped."""

import json
import sys

from monarch.actor import Actor, endpoint, this_host

from tests.bench.common import in_turns


class Worker(Actor):
    @endpoint
    def empty(self):
        return None


if __name__ == "__main__":
    processes = this_host().spawn_procs(per_host={"ranks": int(sys.argv[1])})
    workers = processes.spawn("workers", Worker)
    for _ in sys.stdin:  # A block of calls for each line.
        (samples,) = in_turns([lambda: workers.empty.call().get()], 1, 200, warm=30)
        print("samples", json.dumps(samples), flush=True)
    processes.stop().get()
