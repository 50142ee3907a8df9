"""The Ray Serve example, on a local cluster."""

import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.apps.server.harness import ROOT, TWICE, wait_until, write_models


@pytest.fixture
def url(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    folders = [str(ROOT / "build/python"), str(ROOT / "apps/examples")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    monkeypatch.syspath_prepend(folders[1])
    # These keep Ray on loopback. Without that file it would ask clouds' metadata services.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    import ray
    import ray_serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model = write_models(tmp_path, {"twice": TWICE}) / "twice.onnxtxt"
    ray.init("local", num_cpus=2, object_store_memory=100 << 20, include_dashboard=False)
    try:
        ray.serve.start(http_options={"host": "127.0.0.1", "port": port})
        ray.serve.run(ray_serve.build({"model": str(model), "replicas": "2"}))
        yield f"http://127.0.0.1:{port}"
    finally:
        ray.shutdown()


def replicas() -> set[int]:
    """Their processes."""
    import ray

    actors = ray._private.state.actors().values()
    return {it["Pid"] for it in actors if it["State"] == "ALIVE" and "#Replica#" in it["Name"]}


def ask(url: str, feed: object) -> object:
    with urllib.request.urlopen(url, json.dumps(feed).encode(), timeout=120) as response:
        return json.load(response)


def test_no_request_is_lost_when_a_replica_is_killed(url: str) -> None:
    victim, survivor = replicas()

    def is_right(number: int) -> bool:
        if number == 200:
            os.kill(victim, signal.SIGKILL)
        return ask(url, {"x": [[number, 1]]}) == {"y": [[2 * number, 2]]}

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(is_right, range(600)))
    wait_until(lambda: len(replicas() - {victim, survivor}) == 1)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ask(url, {"z": [[1]]})
    assert (refusal.value.code, "no input 'z'" in json.load(refusal.value)["error"]) == (400, True)


@pytest.fixture
def proxy() -> Iterator[tuple[str, list[str]]]:
    """Its address, and what it has been asked for. It refuses everything."""
    asked = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def log_request(self, *_: object) -> None:
            asked.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_the_documented_command_contacts_nothing_outside(
    tmp_path: Path, proxy: tuple[str, list[str]]
) -> None:
    address, asked = proxy
    home = tmp_path / "home"
    home.mkdir()
    write_models(home, {"twice": TWICE})
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "ray_serve:build"]
    with tempfile.TemporaryDirectory() as short:  # For the paths of Ray's sockets
        environment = os.environ | {
            "HOME": str(home),
            "PYTHONPATH": str(ROOT / "build/python"),
            "RAY_TMPDIR": short,
            # A cluster of its own, on loopback. Whatever it asked of others would go to the proxy.
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "http_proxy": address,
            "https_proxy": address,
            "no_proxy": "127.0.0.1,localhost",
        }
        arguments = [f"model={home}/twice.onnxtxt", "replicas=1"]
        done = subprocess.run(
            command + arguments,
            cwd=ROOT / "apps/examples",
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        log = Path(short, "ray/session_latest/logs/dashboard.log").read_text()
    assert "is ready" in done.stdout + done.stderr
    assert "Usage reporting is disabled" in log  # Which follows the point at which it would ask
    assert asked == []
