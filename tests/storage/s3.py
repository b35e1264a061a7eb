"""A real S3 server on loopback, SeaweedFS, behind a proxy that can be made to fail."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import subprocess
import threading

import psutil
import pytest

from tests.helpers import ROOT, eventually, free_port

SECRET = "secret-4f1c9b7e"
WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / ".venvs" / "seaweedfs" / "bin")


class Proxy(http.server.BaseHTTPRequestHandler):
    """`server.fault(method, path)` gives None, a status to answer with, or "drop" to hang up after the server has acted."""

    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if isinstance(fault := self.server.fault(self.command, self.path), int):
            status, headers, data = fault, [], b""
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as upstream:
                upstream.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                answer = upstream.getresponse()
                status, headers, data = answer.status, answer.getheaders(), answer.read()
        if fault == "drop":
            self.close_connection = True
            return
        self.send_response_only(status)
        kept = {name: value for name, value in headers if name != "Transfer-Encoding"}
        for name, value in ({"Content-Length": len(data)} | kept).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def s3_server(folder):
    """Gives the proxy, whose `env` reaches the server. It has a bucket named `runs`."""
    import s3fs

    if WEED is None:
        assert not os.environ.get("CI"), "CI needs SeaweedFS"
        pytest.skip("needs SeaweedFS's weed: micromamba create -p .venvs/seaweedfs -c conda-forge seaweedfs")
    identity = {"name": "tests", "credentials": [{"accessKey": "tests", "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": folder / "s3.json", **ports}
    options |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 1024, "volume.max": 20, "master.telemetry": "false"}
    options |= {"master.raftHashicorp": "true", "volume.minFreeSpace": 0}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            [WEED, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())], stdout=log, stderr=log
        ) as server,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        try:
            proxy.target, proxy.requests, proxy.fault = ports["s3.port"], [], lambda method, path: None
            proxy.handle_error = lambda *args: None  # A killed client hangs up.
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            listening = lambda: {each.laddr.port for each in psutil.Process(server.pid).net_connections()}  # noqa: E731
            eventually(lambda: server.poll() is not None or proxy.target in listening(), 90)
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            proxy.env = {
                "AWS_ACCESS_KEY_ID": "tests",
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "HF_ASSETS_CACHE": str(folder / "copies"),
            }
            with pytest.MonkeyPatch.context() as patch:
                for name, value in proxy.env.items():
                    patch.setenv(name, value)
                s3fs.S3FileSystem.clear_instance_cache()  # It may have an earlier server's address.
                proxy.store = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
                proxy.store.mkdir("runs")
                yield proxy
        finally:
            proxy.shutdown()
            server.kill()
