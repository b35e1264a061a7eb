import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import jsonschema
import psutil
import pytest
import yaml

from raypar import Layout
from tests.helpers import ROOT, eventually, free_port, python

MANIFESTS = sorted((ROOT / "deploy").glob("*/ray-*.yaml"))


@pytest.mark.launches
def test_ray_job_submit_ships_the_package_and_reports_failure(tmp_path):
    # The cluster's Python has the dependencies, and no raypar.
    assert python("-m", "venv", "--without-pip", tmp_path / "env").returncode == 0
    (next((tmp_path / "env" / "lib").glob("*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    own, dashboard = tmp_path / "env" / "bin" / "python", free_port()
    env = {
        **os.environ,
        "PATH": f"{own.parent}:{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
    }
    env.pop("PYTHONPATH", None)
    assert subprocess.run([own, "-c", "import raypar"], cwd=tmp_path, env=env, capture_output=True).returncode == 1

    def submit(*job):
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "job",
            "submit",
            "--address",
            f"http://127.0.0.1:{dashboard}",
        ]
        command += ["--runtime-env", "deploy/runtime-env.yaml", "--", "python", *job]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=200)

    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        open(tmp_path / "head.log", "w") as log,
    ):  # Sockets need short paths.
        command = [own, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0"]
        command += [
            f"--temp-dir={folder}",
            f"--port={free_port()}",
            f"--dashboard-port={dashboard}",
            "--disable-usage-stats",
        ]
        command += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
        head = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log)
        try:
            eventually(lambda: "--block" in (tmp_path / "head.log").read_text() or head.poll(), 120)
            good, bad = submit("hello.py", "tp=2"), submit("hello.py", "tp=64")
        finally:
            started = psutil.Process(head.pid).children(recursive=True)
            head.terminate()
            head.wait(60)
            for process in psutil.wait_procs(started, 10)[1]:
                process.kill()
    assert good.returncode == 0 and good.stdout.count("add up to 1") == 2, good.stdout + good.stderr
    assert bad.returncode == 1 and "PlacementError" in bad.stdout + bad.stderr


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_manifests_have_authentication_shared_memory_and_enough_gpus(path):
    spec = yaml.safe_load(path.read_text())["spec"]
    cluster = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    assert (
        cluster["authOptions"] == {"mode": "token"}
        and f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text()
    )
    gpus = 0
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,), (volume,) = group["template"]["spec"]["containers"], group["template"]["spec"]["volumes"]
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]
        assert int(volume["emptyDir"]["sizeLimit"][:-2]) > 0.3 * int(container["resources"]["limits"]["memory"][:-2])
        gpus += group.get("replicas", 1) * int(container["resources"]["limits"].get("nvidia.com/gpu", 0))
    assert gpus >= Layout.parse(spec.get("entrypoint", "dp=1").split()[-1]).world_size


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="set KUBERAY_CRDS to KubeRay's config/crd/bases folder")
@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_manifests_match_kuberays_schemas(path):
    def closed(schema):
        """Kubernetes drops unknown fields in silence. Here a typo should fail."""
        if isinstance(schema, dict):
            extra = (
                {"additionalProperties": False}
                if isinstance(schema.get("properties"), dict) and "type" in schema
                else {}
            )
            return {**{key: closed(value) for key, value in schema.items()}, **extra}
        return schema

    manifest = yaml.safe_load(path.read_text())
    definition = yaml.safe_load(
        Path(os.environ["KUBERAY_CRDS"], f"ray.io_{manifest['kind'].lower()}s.yaml").read_text()
    )
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in definition["spec"]["versions"] if each["name"] == "v1")
    validator = jsonschema.Draft4Validator(closed(schema))
    assert [error.message for error in validator.iter_errors(manifest)] == []
    assert not validator.is_valid({**manifest, "spec": {**manifest["spec"], "typo": 1}})


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", ROOT / "deploy" / "slurm.sbatch"]).returncode == 0
