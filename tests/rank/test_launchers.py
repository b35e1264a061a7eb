"""The same programs under every launcher."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raypar
from raypar.rank.launchers import LauncherInfo, first_host, gpu_index, read_launch
from tests.helpers import SCRIPTS, TORCHRUN, beyond_the_sample, free_port, python, this_ray, without_ray

OPEN_MPI = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]


@pytest.fixture
def start(request, tmp_path):
    """Runs a script on some ranks. Outside `raypar run`, Ray cannot be imported."""
    (tmp_path / "ray.py").write_text("raise ImportError('this must work with no Ray installed')")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}

    def start(launcher, size, script, *args):
        job = [SCRIPTS / script, *args]
        if launcher == "raypar":
            request.getfixturevalue("local_ray")
            return python("-m", "raypar", "run", "--layout", f"dp={size}", *job, env=this_ray())
        if launcher == "torchrun":
            return python(*TORCHRUN, "--nproc-per-node", size, *job, env=env)
        if launcher == "srun":
            return like_srun(size, job, env)
        mpirun = shutil.which(f"mpirun.{launcher}")
        if mpirun is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"mpirun.{launcher} is not installed")
        options = OPEN_MPI if launcher == "openmpi" else ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
        command = [mpirun, *options, "-n", str(size), sys.executable, *job]
        return subprocess.run(command, capture_output=True, text=True, timeout=250, env=env)

    return start


def like_srun(size, job, env):
    """Slurm's variables, and like srun it does nothing when one task fails."""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_NUM_NODES": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tasks = [
        subprocess.Popen([sys.executable, *job], env={**env, **slurm, "SLURM_PROCID": str(r)}, **options)
        for r in range(size)
    ]
    try:
        out, err = map("".join, zip(*(task.communicate(timeout=120) for task in tasks), strict=True))
    finally:
        for task in tasks:
            task.kill()
    return subprocess.CompletedProcess(job, max(task.returncode for task in tasks), out, err)


def results(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line.split("RESULT ")[1]) for line in done.stdout.splitlines() if "RESULT " in line]


@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", *map(beyond_the_sample, ("raypar", "mpich", "srun"))])
def test_one_script_gives_the_same_groups_under_every_launcher(start, launcher):
    tp, pp = [[0, 1], [0, 1], [2, 3], [2, 3]], [[0, 2], [1, 3]] * 2
    expected = [
        {
            "started": [rank, rank, 4],
            "valid": [True, False],
            "config": [tp[rank], pp[rank], rank],
            "mesh": pp[rank],
            "dp_rank": rank // 2,
            "tp": tp[rank],
            "pp": pp[rank],
            "broadcast": tp[rank][0],
            "timers": ["broadcast"],
            "node": [[0, 1, 2, 3], rank, 4],
            "partition": pp[:2],
            "three": rank < 3 and [0, 1, 2],
        }
        for rank in range(4)
    ]
    assert results(start(launcher, 4, "every_interface.py")) == [expected]


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["raypar", "torchrun"])
def test_cycles_of_set_up_and_destruction_leak_nothing(start, launcher):
    ranks = results(start(launcher, 2, "cycles.py", 100))
    assert len(ranks) == 2
    for early, late in ranks:
        assert late[0] <= early[0] + 4 and late[1] <= early[1] + 4 and late[2] == early[2], ranks


def test_a_layout_that_does_not_fit_fails_on_every_rank(start):
    assert (
        start("openmpi", 2, "misbehave.py", "misfit").stdout.count(
            "Open MPI job has 2 ranks, but tp·cp·dp·pp = 3·1·1·1 = 3"
        )
        == 2
    )


@pytest.mark.parametrize(
    ("launcher", "culprit"),
    [
        ("torchrun", 1),
        beyond_the_sample("srun", 0),
        *(beyond_the_sample(each, 1) for each in ("openmpi", "mpich", "srun")),
    ],
)
def test_one_ranks_crash_ends_the_job(start, launcher, culprit):
    done = start(launcher, 2, "misbehave.py", str(culprit))
    assert done.returncode != 0 and "the true cause" in done.stderr


@pytest.mark.launches
def test_with_a_master_address_rank_0_listens_on_that_alone():
    script = (
        "import json, psutil, raypar; raypar.init('dp=2'); sockets = psutil.Process().net_connections();"
        "print('RESULT', json.dumps([each.laddr.ip for each in sockets if each.status == 'LISTEN']))"
    )
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    hosts = [host for each in results(like_srun(2, ["-c", script], env)) for host in each]
    assert hosts and all(host.endswith("127.0.0.1") for host in hosts)


def test_durable_groups_need_no_ray():
    done = without_ray(2)
    assert done.stdout.count("PASSED False") == 2, done.stderr


def test_plain_python_is_a_world_of_one():
    code = """if True:
        import sys, pytest, raypar, torch, torch.distributed as dist
        from raypar.compat import comms, parallel_state, runtime
        from raypar.testing import Utils
        assert (comms.get_world_size(), comms.get_rank(), comms.get_local_rank(), comms.get_local_size()) == (1, 0, 0, 1)
        assert comms.is_main_process() and comms.LOCAL_PROCESS_GROUP is None and comms.synchronize() is None
        assert (runtime.get_data_parallel_world_size(), runtime.get_model_parallel_world_size()) == (1, 1)
        assert not comms.is_dist_avail_and_initialized() and parallel_state.get_model_parallel_group(False) is None
        pytest.raises(raypar.LayoutError, raypar.init, "tp=2")
        for _ in range(2):
            assert raypar.init("dp=1") is raypar.current() and raypar.current().mesh["tp"].size() == 1
            dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        own = dist.group.WORLD
        assert runtime.init_distributed() == (0, 0, 1) and raypar.current().group() is own
        Utils.set_world_size(2)
        assert not dist.is_initialized()
        pytest.raises(raypar.UsageError, Utils.initialize_model_parallel).match("this is one process")
        Utils.set_world_size(1)
        Utils.initialize_model_parallel()
        print(parallel_state.get_data_parallel_world_size(), "ray" in sys.modules)
    """
    done = python("-c", code, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (done.stdout, done.returncode) == ("1 False\n", 0), done.stderr


SRUN = {
    "SLURM_JOB_ID": "12",
    "SLURM_STEP_ID": "1",
    "SLURM_PROCID": "9",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
OMPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"RANK": "3"}, LauncherInfo()),
        ({"SLURM_JOB_ID": "12", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, LauncherInfo()),
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, LauncherInfo()),
        (SRUN, LauncherInfo("Slurm", 9, 16, False, ("gpu07", 20193), "12.1")),
        (OMPI, LauncherInfo("Open MPI", 1, 4, False, None)),
        ({**OMPI, "MASTER_ADDR": "head"}, LauncherInfo("Open MPI", 1, 4, False, ("head", 29500))),
        (
            {**SRUN, "RANK": " 2", "WORLD_SIZE": "3", "MASTER_ADDR": "a", "MASTER_PORT": "5"},
            LauncherInfo("torchrun", 2, 3, False, ("a", 5), "12.1"),
        ),
    ],
)
def test_reading_a_launchers_variables(env, expected):
    assert read_launch(env) == expected


@pytest.mark.parametrize(
    "env", [{"RANK": "x", "WORLD_SIZE": "2"}, {"RANK": "2", "WORLD_SIZE": "2"}, {**OMPI, "MASTER_PORT": "99999"}]
)
def test_bad_variables_are_named(env):
    with pytest.raises(raypar.UsageError, match=r"RANK|MASTER_PORT"):
        read_launch(env)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    st.from_regex(r"[a-z][a-z-]{0,5}", fullmatch=True),
    st.lists(st.from_regex(r"[0-9]{1,3}(-[0-9]{1,3})?", fullmatch=True), min_size=1),
)
def test_the_first_of_slurms_hosts(prefix, ranges):
    assert first_host(f"{prefix}[{','.join(ranges)}]-ib,other[1-2]") == f"{prefix}{ranges[0].split('-')[0]}-ib"


def test_too_few_gpus_is_an_error_unless_slurm_hides_the_others():
    assert (gpu_index(3, 4, 8, {}), gpu_index(3, 4, 1, {"SLURM_GPUS_PER_TASK": "1"})) == (3, 0)
    with pytest.raises(raypar.UsageError, match="4 ranks but shows 1 GPUs"):
        gpu_index(0, 4, 1, {})
