"""A world on two hosts with addresses of their own, and partitions between them.

It must run as root of fresh network and process namespaces, as `tests/cluster/test_hosts.py` starts it. That network
namespace is the first host, and a second is made here. They have no route but to each other.
"""

import contextlib
import os
import subprocess
import sys
import time
import warnings

import ray
import torch
import torch.distributed as dist

import raypar
from tests.conformance import CHECKS, Groups
from tests.faults import FAULTS
from tests.helpers import assert_works, connections, eventually, sum_of_ranks

NEAR, FAR = "10.201.0.1", "10.201.0.2"
TIMEOUT = 10


def run(command, on=()):
    subprocess.run([*on, *command.split()], check=True, stdout=subprocess.DEVNULL)


def start_hosts(folder):
    """Returns the prefix that runs a command on the far host."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    run(f"ip link add wire type veth peer name wire netns {holder.pid}")
    for host, address in (((), NEAR), (far, FAR)):
        for command in ("ip link set lo up", f"ip address add {address}/24 dev wire", "ip link set wire up"):
            run(command, host)
    start = f"{sys.executable} -m ray.scripts.scripts start --num-cpus 2 --object-store-memory 300000000"
    run(f"{start} --head --node-ip-address {NEAR} --temp-dir {folder} --include-dashboard false --disable-usage-stats")
    run(f"{start} --address {NEAR}:6379 --node-ip-address {FAR}", far)
    return far


@contextlib.contextmanager
def partition(far):
    """Each host sends its packets to a hardware address that nobody has, so they vanish without an error."""
    sides = (((), FAR), (far, NEAR))
    for host, peer in sides:
        run(f"ip neighbour replace {peer} lladdr 02:00:00:00:00:99 dev wire nud permanent", host)
    try:
        yield
    finally:
        for host, peer in sides:
            run(f"ip neighbour delete {peer} dev wire", host)


def check_calls(world):
    assert sorted(rank.node for rank in world.ranks) == [NEAR, NEAR, FAR, FAR]
    groups, large = world.spawn(Groups), torch.arange(10**6).view(-1, 4)
    assert [groups.run(name) for name in CHECKS] == [[3, 4, 4, 4]] * len(CHECKS)
    assert torch.equal(world.run(raypar.split(lambda rows: rows + 1), large), large + 1)
    world.run(int)
    assert {world.ranks[rank].node: each.is_local for rank, each in connections(world).items()} == {
        NEAR: True,
        FAR: False,
    }
    for index, fault in enumerate(FAULTS.values()):
        try:
            world.run(fault.run, index % 4)
        except fault.error:
            assert_works(world)
        else:
            raise AssertionError(f"{fault} did not raise")


def check_partitions(world, far):
    with partition(far):
        future = world.submit(sum_of_ranks)
        time.sleep(3)
        assert not future.done()
    assert [total for _, total in future.result(60)] == [6] * 4
    print("A partition of 3 s only delayed the call.")

    with partition(far):
        began = time.monotonic()
        error = world.submit(dist.barrier).exception(120)
        print(f"A lasting partition gave, after {time.monotonic() - began:.0f} s: {type(error).__name__}: {error}")
        assert isinstance(error, raypar.RankTimeout | raypar.RankDied) and world.ranks[error.rank].node == FAR
        began = time.monotonic()
        error = world.submit(int).exception(120)
        print(f"The next call gave, after {time.monotonic() - began:.0f} s: {type(error).__name__}: {error}")
        assert isinstance(error, raypar.RankTimeout | raypar.RankDied) and world.ranks[error.rank].node == FAR
        began = time.monotonic()
        world.close()
        print(f"Closing took {time.monotonic() - began:.0f} s.")
        assert time.monotonic() - began < 40


def main():
    warnings.simplefilter("ignore", raypar.SlowRankWarning)
    far = start_hosts(sys.argv[1])
    ray.init(f"{NEAR}:6379", _node_ip_address=NEAR, log_to_driver=False)
    eventually(lambda: ray.available_resources().get("CPU") == 4)
    with raypar.launch("tp=2,dp=2", device="cpu", collectives="ray") as world:
        check_calls(world)
    world = raypar.launch("tp=2,dp=2", device="cpu", collective_timeout=TIMEOUT)
    check_calls(world)
    check_partitions(world, far)
    print("PASSED")


if __name__ == "__main__":
    main()
