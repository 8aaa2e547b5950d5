"""Two real processes on loopback, as one mesh."""

import contextlib
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.conformance import LLAMA, QWEN, draft_path, expected
from tests.support.hosts import hosts, url_of
from tests.support.marks import exhaustive

pytestmark = pytest.mark.slow

DRAFT = draft_path("dspark-deepspec")
SPECULATION = ["--speculative-draft-model-path", DRAFT, "--speculative-num-steps", "7", "--max-running-requests", "2"]
LONG = {"temperature": 0, "max_new_tokens": 2000, "ignore_eos": True}


def events(url, ids, params):
    body = {"input_ids": ids, "sampling_params": params, "stream": True}
    with httpx.stream("POST", f"{url}/generate", json=body, timeout=120) as response:
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def check_concurrent_streams(url):
    cases = expected(DRAFT)["cases"][:6]
    with ThreadPoolExecutor(6) as pool:
        params = {"temperature": 0, "max_new_tokens": 96}
        streams = list(pool.map(lambda case: list(events(url, case["prompt_ids"], params)), cases))
    for case, stream in zip(cases, streams, strict=True):
        assert len(stream) > 1 and stream[-1]["output_ids"] == case["output_ids"]
        assert stream[-1]["meta_info"]["spec_verify_ct"] == len(case["rounds"])


@pytest.mark.parametrize(
    "victim, devices, sizes", [(1, 1, ["--tp", "2"]), exhaustive(0, 2, ["--tp", "2", "--dp", "2"])]
)
def test_two_hosts_serve_and_die_together(victim, devices, sizes, tmp_path):
    with hosts(tmp_path, devices, *[[*SPECULATION, *sizes, "--enable-memory-saver"]] * 2) as processes:
        url, prompt = url_of(processes[0], tmp_path), expected(DRAFT)["cases"][0]["prompt_ids"]
        with contextlib.closing(events(url, prompt, LONG)) as aborted:
            next(aborted)
            check_concurrent_streams(url)
        for route in ("pause_generation", "release_memory_occupation", "wake_up"):
            httpx.post(f"{url}/{route}", timeout=120, trust_env=False).raise_for_status()
        check_concurrent_streams(url)

        stream = events(url, prompt, LONG)
        next(stream)
        processes[victim].kill()
        if victim:
            assert "error" in list(stream)[-1]
        assert processes[1 - victim].wait(60) != 0


@pytest.mark.exhaustive
def test_hosts_stop_together_when_asked(tmp_path):
    with hosts(tmp_path, 1, ["--tp", "2"], ["--tp", "2"]) as processes:
        url_of(processes[0], tmp_path)
        processes[0].send_signal(signal.SIGTERM)
        assert [process.wait(120) for process in processes] == [0, 0]


def test_hosts_that_were_started_differently_say_so(tmp_path):
    with hosts(tmp_path, 1, ["--tp", "2"], ["--tp", "2", "--model-path", LLAMA]) as processes:
        assert all(process.wait(180) != 0 for process in processes)
    assert re.search(r"--model-path is files .* here, but files .* on host 0", (tmp_path / "1.log").read_text())


@pytest.mark.exhaustive
def test_every_host_starts_warm_the_second_time(tmp_path):
    """Each has a cache of its own, and JAX writes only host 0's."""

    def start():
        envs = [{"JAX_COMPILATION_CACHE_DIR": str(tmp_path / f"cache-{rank}")} for rank in range(2)]
        logging = {"JAX_DEBUG_LOG_MODULES": "jax._src.compiler"}
        with hosts(tmp_path, 1, ["--tp", "2"], ["--tp", "2"], envs=[env | logging for env in envs]) as processes:
            case = expected(QWEN)["cases"][0]
            *_, last = events(url_of(processes[0], tmp_path), case["prompt_ids"], LONG | {"max_new_tokens": 8})
            assert last["output_ids"] == case["output_ids"][:8]
            processes[0].send_signal(signal.SIGTERM)
            assert [process.wait(120) for process in processes] == [0, 0]
        return [(tmp_path / f"{rank}.log").read_text().count("CACHE MISS for 'jit_run'") for rank in range(2)]

    assert start() == [3, 3]
    assert start() == [0, 0]
