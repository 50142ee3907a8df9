"""Triton's clients, Prometheus's parser and an OpenAPI validator, against the server."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openapi_spec_validator
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.apps.server.harness import AWKWARD_NAME, Server

X = np.array([[1, np.nan, 3], [4, 5, -np.inf]], np.float32)


@pytest.fixture
def client(server: Server) -> triton.InferenceServerClient:
    return triton.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=8)


def given(array: np.ndarray, binary: bool = True) -> list[triton.InferInput]:
    described = triton.InferInput("x", list(array.shape), np_to_triton_dtype(array.dtype))
    return [described.set_data_from_numpy(array, binary)]


def test_reads_health_and_metadata(client: triton.InferenceServerClient) -> None:
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("twice", "1") and not client.is_model_ready("twice", "3")
    assert client.get_server_metadata()["name"] == "smalti"
    assert client.get_model_metadata(AWKWARD_NAME)["name"] == AWKWARD_NAME
    assert client.get_model_config("twice")["max_batch_size"] == 64
    assert len(client.get_model_repository_index()) == 5
    assert len(client.get_inference_statistics()["model_stats"]) == 5
    assert len(client.get_inference_statistics("twice", "2")["model_stats"]) == 1


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_infers(client: triton.InferenceServerClient, binary: bool, compression: str) -> None:
    result = client.infer(
        "twice",
        given(X, binary),
        outputs=[triton.InferRequestedOutput("y", binary_data=binary)],
        request_id="7",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), 2 * X, strict=True)
    assert result.get_response()["id"] == "7"


def test_has_versions_strings_classes_and_errors(client: triton.InferenceServerClient) -> None:
    pending = [client.async_infer("twice", given(X + k), "1") for k in range(16)]
    for k, request in enumerate(pending):
        np.testing.assert_array_equal(request.get_result().as_numpy("y"), -X - k)
    words = np.array(["é", ""], object)
    assert client.infer("text", given(words)).as_numpy("y").tolist() == ["éé".encode(), b""]
    best = [triton.InferRequestedOutput("y", class_count=1)]
    classes = client.infer("twice", given(X), outputs=best).as_numpy("y")
    assert classes.tolist() == [[b"6.000000:2"], [b"10.000000:1"]]
    with pytest.raises(InferenceServerException, match="its datatype is FP32"):
        client.infer("twice", given(X.astype(np.float64)))


@pytest.mark.parametrize("flags", ["-m shapes", "-m twice -x 1 -b 2 --shape x:8 --async"])
def test_perf_analyzer(server: Server, tmp_path: Path, flags: str) -> None:
    folder = Path(sys.prefix, "perf_analyzer")
    command = [os.environ.get("PERF_ANALYZER", folder / "bin/perf_analyzer"), *flags.split()]
    command += ["-u", f"127.0.0.1:{server.port}", "--concurrency-range", "4", "-f", "report.csv"]
    command += ["--measurement-mode", "count_windows", "--stability-percentage", "999"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder / "nvidia/cuda_runtime/lib")}
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=300, check=True)
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert float(row["Server Compute Infer"]) > 0


def test_prometheus_reads_the_metrics(server: Server, client: triton.InferenceServerClient) -> None:
    client.infer(AWKWARD_NAME, given(X))
    families = text_string_to_metric_families(server.call("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    values = {it.name: it.value for it in samples if it.labels.get("model") == AWKWARD_NAME}
    assert (values["smalti_rows_total"], values["smalti_request_seconds_count"]) == (2, 1)


def test_the_openapi_description_is_valid(server: Server) -> None:
    openapi_spec_validator.validate(server.call("/openapi.json").json)
