import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kimi_k3_vl.cli.main import main
from tests import oracle
from tests.chat.support import image_part, user, write_vocabulary
from tests.runner.processes import KIMI_K3, mpiexec, started
from tests.runner.support import prompt_ids
from tests.server.support import complete, half_sent, metrics, status_of

SHORT, WANT = prompt_ids("tiny", "short"), oracle.expected("tiny")
ORIGIN = "https://a.example"


def logged(process, pattern):
    """Reads the log up to a line that matches, and returns the pattern's group."""
    return next(m[1] for line in process.stdout if (m := re.search(pattern, line)))


def client_of(process):
    return httpx.Client(base_url=logged(process, r"tiny at (\S+)"), timeout=60, trust_env=False)


@pytest.mark.timeout(280)
def test_under_mpi_one_port_is_served_in_bf16_and_sigterm_lets_a_stream_finish(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    serve = ["serve", oracle.checkpoint("tiny"), "--tp_size", 2, "--port", 0]
    with started([*mpiexec(2), *KIMI_K3, *serve, "--set", "modeling_v2=off"]) as process:
        log = ""
        while "Started server process" not in log:
            log += (line := process.stdout.readline())
            assert line, log
        assert "in bfloat16, 2 MPI ranks over MPI" in log
        body = {"prompt": SHORT, "max_tokens": 4, "temperature": 0, "logprobs": 0, "stream": True}
        url = re.search(r"serving tiny at (\S+)", log)[1] + "/v1/completions"
        with httpx.stream("POST", url, json=body, timeout=120, trust_env=False) as response:
            lines = filter(None, response.iter_lines())
            first = json.loads(next(lines).removeprefix("data: "))["choices"][0]
            os.kill(int(re.search(r"Started server process \[(\d+)", log)[1]), signal.SIGTERM)
            assert len(list(lines)) == 4
        assert process.wait(120) == 0
    want = WANT["short.greedy_logits"][0].log_softmax(0)[first["token_ids"][0]]
    assert first["logprobs"]["token_logprobs"] == pytest.approx([float(want)], abs=0.15)


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "the engine failed: rank 1: division by zero"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "a rank has stalled for 4 s"),
        ("os.kill(os.getpid(), signal.SIGKILL)", None),  # the launcher ends rank 0 at once
    ],
    ids=["raises", "stalls", "dies"],
)
def test_a_rank_that_fails_ends_the_open_requests_and_the_job(fault, message):
    serve = ["serve", oracle.checkpoint("tiny"), "--tp_size", 2, "--port", 0, "--stall_timeout", 4]
    serve += ["--set", "dtype=float32"]
    faulty = "import os, signal; from kimi_k3_vl.cli.main import main; "
    faulty += "from kimi_k3_vl.layers.model import KimiK3; "
    faulty += f"KimiK3.forward = lambda *_: {fault}; main()"
    ranks = [*mpiexec(1), *KIMI_K3, *serve, ":", "-n", 1, sys.executable, "-c", faulty, *serve]
    with started(ranks) as process, client_of(process) as client:
        if message:
            response = client.post("/v1/completions", json={"prompt": SHORT})
            assert response.status_code == 500 and message in response.text
            assert client.get("/health").status_code == 503
        else:
            with pytest.raises(httpx.TransportError):
                client.post("/v1/completions", json={"prompt": SHORT})
        assert process.wait() != 0


@pytest.mark.timeout(120)
@pytest.mark.parametrize("ending", ["on a second signal", "at its deadline"])
def test_sigterm_ends_a_job_with_a_stopped_rank(ending):
    timeout = 0 if ending == "at its deadline" else 600
    serve = ["serve", oracle.checkpoint("tiny"), "--tp_size", 2, "--port", 0]
    serve += ["--set", "dtype=float32", "--shutdown_timeout", timeout]
    second = "import os; print('rank 1 is', os.getpid(), flush=True); "
    second += "from kimi_k3_vl.cli.main import main; main()"
    ranks = [*mpiexec(1), *KIMI_K3, *serve, ":", "-n", 1, sys.executable, "-c", second, *serve]
    with started(ranks) as process:
        stopped = int(logged(process, r"rank 1 is (\d+)"))
        first = int(logged(process, r"Started server process \[(\d+)"))
        os.kill(stopped, signal.SIGSTOP)
        os.kill(first, signal.SIGTERM)
        logged(process, "(finishing the open requests)")
        if timeout:
            os.kill(first, signal.SIGTERM)
        assert logged(process, "ending the job (.*)") == ending
        assert process.wait() != 0


@pytest.mark.timeout(120)
def test_ranks_that_disagree_on_the_target_stop_at_start_and_say_so():
    serve = [*KIMI_K3, "serve", oracle.HERE / "tiny", "--tp_size", 2, "--port", 0]
    first, second = (["env", f"TRTLLM_MODELING_V2={mode}", *serve] for mode in ("off", "auto"))
    with started([*mpiexec(1), *first, ":", "-n", 1, *second]) as process:
        output, _ = process.communicate()
    assert process.returncode == 2
    assert output.count("option modeling_v2 is off on rank 0, but auto on rank 1") == 1


@pytest.mark.timeout(120)
def test_loopback_serves_one_rank_of_a_target_from_a_config_alone():
    serve = ["serve", oracle.HERE / "tiny", "--loopback", "--port", 0]
    serve += ["--set", "load_format=dummy", "--set", "dtype=float32"]
    with started([*KIMI_K3, *serve]) as process:
        summary = next(line for line in process.stdout if " target " in line)
        assert "tp16_moetp4ep4 on cpu in float32, 1 of 16 ranks in loopback" in summary
        with client_of(process) as client:
            body = {"prompt": SHORT, "max_tokens": 3, "ignore_eos": True}
            assert len(complete(client, **body)["choices"][0]["token_ids"]) == 3
        process.terminate()
        assert process.wait() == 0


@pytest.mark.timeout(120)
def test_the_flags_that_restrict_and_allow_reach_the_server(tmp_path):
    serve = ["serve", oracle.checkpoint("tiny"), "--port", 0, "--set", "dtype=float32"]
    serve += ["--tokenizer", write_vocabulary(tmp_path), "--api-key", "key", "--fixed_sampling"]
    serve += ["--metrics_port", 0, "--allowed_origins", f"{ORIGIN},https://b.example"]
    serve += ["--shutdown_timeout", 1]
    with started([*KIMI_K3, *serve, "--allowed_media_domains", "127.0.0.1,localhost"]) as process:
        metrics_url = logged(process, r"^\d{4}-\d\d-\d\d .* metrics are at (\S+)")
        url = logged(process, r"tiny at (\S+)")
        assert url.startswith("http://localhost:")

        def refusal(key="key", **body):
            headers = {"Authorization": f"Bearer {key}"}
            with httpx.Client(headers=headers, timeout=60, trust_env=False) as client:
                response = client.post(f"{url}/v1/chat/completions", json=body)
            return response.json()["error"]["message"]

        assert "API key" in refusal("wrong")
        assert "n must be 1" in refusal(messages=[user()], n=2)
        # The server's own empty page is fetched, and is then found not to be an image.
        assert "not a PNG" in refusal(messages=[user([image_part(f"{url}/health")])])

        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            assert 'route="/v1/chat/completions",status="401"' in client.get(metrics_url).text
            assert client.get(metrics_url.replace("metrics", "v1/models")).status_code == 404
            for origin, status in ((ORIGIN, 200), ("https://c.example", 400)):
                headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                assert client.options("/v1/messages", headers=headers).status_code == status
            headers = client.get("/v1/models", headers={"Origin": ORIGIN}).headers
            assert headers["access-control-allow-origin"] == ORIGIN

            upload = half_sent(client, headers="X-Api-Key: key\r\n")
            client.get("/health")  # The server has now seen the upload.
            process.terminate()
            assert (status_of(upload), process.wait()) == (503, 0)
        log = process.stdout.read()
        assert "/v1/completions 503" in log and "/health" not in log and "/metrics" not in log


@pytest.mark.timeout(120)
def test_the_name_and_the_keys_variable_reach_the_server_and_ctrl_c_ends_it_cleanly(monkeypatch):
    monkeypatch.setenv("KIMI_K3_API_KEY", "key")
    serve = ["serve", oracle.checkpoint("tiny"), "--port", 0, "--set", "dtype=float32"]
    with started([*KIMI_K3, *serve, "--served_model_name", "not/so/tiny"]) as process:
        with client_of(process) as client:
            assert client.get("/v1/models").status_code == 401
            client.headers["Authorization"] = "Bearer key"
            assert client.get("/v1/models").json()["data"][0]["id"] == "not/so/tiny"
            assert complete(client, prompt=SHORT, max_tokens=1)["model"] == "not/so/tiny"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0


@pytest.mark.timeout(120)
def test_the_memory_of_large_bodies_goes_back_to_the_system():
    serve = ["serve", oracle.checkpoint("tiny"), "--port", 0, "--set", "dtype=float32"]
    with started([*KIMI_K3, *serve]) as process, client_of(process) as client:

        def send(mebibytes):
            complete(client, prompt=[1], max_tokens=1, user="x" * (mebibytes << 20))

        def resident_after(sizes):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(send, sizes))
            send(0)  # The server may hold its last request.
            return metrics(client)["process_resident_memory_bytes"]

        before = resident_after([0] * 4)
        assert resident_after([24, 20, 16, 12] * 3) < before + (24 << 20)


def test_a_taken_port_is_found_before_the_checkpoint_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "nowhere", "--host", "127.0.0.1", "--port", str(port)]) == 2
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve nowhere --port 0", "nowhere is not a folder"),
        ("serve --port 0", "give MODEL, the checkpoint's folder, or --loopback"),
        ("serve nowhere --max_queue_size -1", "--max_queue_size must be 0 or more"),
        ("serve --loopback --set dtype=float32", "a real-size rank runs only on a GPU"),
        ("serve nowhere --shutdown_timeout nan", "--shutdown_timeout must be 0 or more"),
        ("serve nowhere --port 8000 --metrics_port 8000", "--metrics_port must differ"),
        ("serve nowhere --port 70000", "from 0 to 65535"),
        ("serve nowhere --config missing.yaml", "cannot read missing.yaml"),
        ("serve nowhere --tp_size two", "tensor_parallel_size is 'two'"),
        ("serve nowhere --api-key=", "API key must not be empty"),
        ("generate nowhere --ids 1 --chat", "a chat takes --prompt"),
        ("generate nowhere", "give a prompt"),
        ("generate nowhere --ids 1 --max_tokens 0", "--max_tokens"),
    ],
)
def test_a_mistake_prints_one_line(capsys, line, message):
    assert main(line.split()) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


def test_generate_prints_the_oracles_continuation(capsys):
    ids = ",".join(map(str, SHORT))
    options = ["--max_tokens", "3", "--set", "dtype=float32", "--set", "modeling_v2=off"]
    assert main(["generate", str(oracle.checkpoint("tiny")), "--ids", ids, *options]) == 0
    assert capsys.readouterr().out == "{},{},{}\n".format(*WANT["short.greedy_ids"].tolist())
