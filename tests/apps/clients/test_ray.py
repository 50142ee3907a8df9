"""The Ray Serve examples, on a local cluster."""

import http.server
import json
import os
import re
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

import openai
import pytest

from tests.apps.server.harness import CACHE, ROOT, TWICE, Server, wait_until, write_models


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[int]:
    """The port of its proxy. Each app that is run replaces the last."""
    tmp_path, monkeypatch = tmp_path_factory.mktemp("home"), pytest.MonkeyPatch()
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(CACHE))
    folders = [str(ROOT / "build/python"), str(ROOT / "apps/examples")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    monkeypatch.syspath_prepend(folders[1])
    # These keep Ray on loopback. Without that file it would ask clouds' metadata services.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    import ray
    import ray.serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray.init("local", num_cpus=2, object_store_memory=100 << 20, include_dashboard=False)
    try:
        ray.serve.start(http_options={"host": "127.0.0.1", "port": port})
        yield port
    finally:
        ray.shutdown()
        monkeypatch.undo()


@pytest.fixture
def url(cluster: int, tmp_path: Path) -> str:
    import ray
    import ray_serve

    model = write_models(tmp_path, {"twice": TWICE}) / "twice.onnxtxt"
    ray.serve.run(ray_serve.build({"model": str(model), "replicas": "2"}))
    return f"http://127.0.0.1:{cluster}"


def replicas(deployment: str = "Replica") -> set[int]:
    """Their processes."""
    import ray

    actors = ray._private.state.actors().values()
    alive = [it for it in actors if it["State"] == "ALIVE"]
    return {it["Pid"] for it in alive if f"#{deployment}#" in it["Name"]}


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


def test_two_replicas_of_smalti_text(cluster: int, tmp_path: Path) -> None:
    import ray
    import ray_text

    # This environment cannot have onnx, with which the tests' own writes the model.
    write = "import sys, pathlib, tests.apps.text.decoders as it"
    write += "; it.write_decoder(pathlib.Path(sys.argv[1])); print(it.GREETING, end='')"
    python = Path(sys.prefix).with_name("venv") / "bin/python"
    greeting = subprocess.check_output([python, "-c", write, tmp_path / "m"], cwd=ROOT, text=True)
    (tmp_path / "token").write_text("sesame\n")
    arguments = {"model": f"m={tmp_path}/m", "replicas": "2", "token_file": f"{tmp_path}/token"}
    ray.serve.run(ray_text.build(arguments))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{cluster}/v1", api_key="sesame")
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}

    def chat(_: object) -> str:
        chunks = client.chat.completions.create(**request, stream=True)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    def scrape(_: object) -> str:
        return Server(None, cluster, str).call("/metrics", None, client.auth_headers).body.decode()

    def seen(metric: str) -> list[float]:
        """In each replica, which is known by the time of its first response. Ray picks which."""
        values = {}

        def has_both() -> bool:
            with ThreadPoolExecutor(8) as pool:
                for text in pool.map(scrape, range(8)):
                    if born := re.search(r'smalti_responses_created{status="200"} .*', text):
                        values[born[0]] = float(re.search(rf"smalti_{metric}{{.*}} (.*)", text)[1])
            return len(values) == 2

        wait_until(has_both)
        return list(values.values())

    seen("requests")  # The proxy now knows of both
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(chat, range(40))) == {greeting}
    first, second = seen("generated_tokens_total")
    assert (first + second, min(first, second) > 0) == (40 * 8, True)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    with pytest.raises(openai.PermissionDeniedError, match="allowed-host"):
        client.models.list(extra_headers={"Host": "rebound.test"})

    # Through Ray's proxy too, a client that leaves is cancelled.
    before = seen("generated_tokens_total")
    endless = {"n": 128, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    client.completions.create(model="m", prompt="a", stream=True, **endless).close()
    wait_until(lambda: seen("requests") == seen("used_pages") == [0, 0])
    assert sum(seen("generated_tokens_total")) - sum(before) < 128 * 500

    victim, survivor = replicas("text")
    os.kill(victim, signal.SIGKILL)
    assert [chat(None) for _ in range(8)] == [greeting] * 8
    wait_until(lambda: len(replicas("text") - {victim, survivor}) == 1)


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
