"""More than the other tests have: hosts with different addresses, and 16 ranks."""

import os
import secrets
import subprocess
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

import raypar
from tests.helpers import ROOT, SCRIPTS, another_caller, assert_works

pytestmark = [pytest.mark.long, pytest.mark.launches]

# Everything in these namespaces ends with their first process.
ALONE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.timeout(600)
def test_two_hosts_and_a_partition_between_them(shared):
    if subprocess.run([*ALONE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]).returncode:
        pytest.skip("this user cannot make network namespaces")
    shared.stop()
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "PYTHONPATH": str(ROOT)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory() as folder:  # Ray's socket paths must be shorter than pytest's folders allow.
        command = [*ALONE, sys.executable, "-u", SCRIPTS / "two_hosts.py", folder]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=580)
    print(done.stdout)
    assert done.stdout.endswith("PASSED\n"), done.stderr


def test_sixteen_ranks(local_ray):
    def sums():
        me = raypar.current()
        totals = {axis: torch.tensor(float(me.rank)) for axis in ("tp", "cp", "dp", "pp")}
        for axis, total in totals.items():
            dist.all_reduce(total, group=me.group(axis))
        return {axis: total.item() for axis, total in totals.items()}

    with raypar.launch("tp=2,cp=2,dp=2,pp=2") as world:
        expected = [{} for _ in range(16)]
        for axis in ("tp", "cp", "dp", "pp"):
            for group in world.layout.groups(axis):
                for rank in group:
                    expected[rank][axis] = sum(group)
        for caller in (world, another_caller(world), world):
            assert caller.run(sums) == expected
        with pytest.raises(raypar.RankError) as raised:
            world.run(lambda: 1 / 0 if dist.get_rank() == 11 else dist.barrier())
        assert (raised.value.rank, raised.value.others) == (11, ())
        with pytest.raises(raypar.CollectiveMismatch, match="rank 13 returned without it"):
            world.run(lambda: dist.get_rank() == 13 or dist.barrier())
        assert world.run(sums) == expected
        assert_works(world)
        with pytest.raises(raypar.RankDied) as died:
            world.run(lambda: os._exit(1) if dist.get_rank() == 6 else dist.barrier())
        assert died.value.rank == 6
