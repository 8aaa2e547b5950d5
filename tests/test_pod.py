"""`scripts/serve-pod`, against a stand-in for `gcloud`."""

import contextlib
import os
import subprocess
import time

from tests.support.pod import ADDRESSES, make_pod

SECRETS = {"HF_TOKEN": "hf_notARealToken", "SPECJAX_API_KEY": "a key with $igns"}


@contextlib.contextmanager
def serve_pod(folder, *words):
    """It runs traced, as when someone debugs it."""
    env = {"PATH": f"{folder}/bin:{os.defpath}", "POD": str(folder), "HOME": str(folder), **SECRETS}
    command = ["bash", "-x", folder / "checkout/scripts/serve-pod", *words]
    with (folder / "log").open("a") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.terminate()


def once_started(home, process):
    """The arguments and the environment of a worker's server."""
    for _ in range(1200):
        if (home / "environment").exists() or process.poll() is not None:
            break
        time.sleep(0.05)
    assert (home / "environment").exists(), (home.parent / "log").read_text()
    environment = dict(line.split("=", 1) for line in (home / "environment").read_text().splitlines())
    return (home / "arguments").read_text().splitlines(), environment


def test_a_stock_pod_starts_with_its_secrets_unseen_and_stops(tmp_path):
    make_pod(tmp_path, workers=3)
    flags = ["gated/model", "--json-model-override-args", '{"a": "b c"}']
    with serve_pod(tmp_path, "pod", "here", *flags, "--distributed") as process:
        for rank in range(3):
            home = tmp_path / f"worker-{rank}"
            arguments, environment = once_started(home, process)
            mesh = ["--nnodes", "3", "--node-rank", str(rank), "--dist-init-addr", f"{ADDRESSES[0]}:29500"]
            assert arguments == ["-P", "-m", "specjax.serve", *flags, "--no-distributed", *mesh]
            assert SECRETS.items() <= environment.items()
            assert environment["XDG_CACHE_HOME"].startswith(f"{home}/shm/")
            assert environment["JAX_COMPILATION_CACHE_DIR"] == f"{home}/.cache/specjax/jax"
            assert not list(home.glob("*.env"))
    stopped = (tmp_path / "stopped").read_text().split()
    assert stopped[0] == "worker-0" and sorted(stopped[1:]) == ["worker-1", "worker-2"]
    seen = (tmp_path / "commands").read_text() + (tmp_path / "log").read_text()
    assert "notARealToken" not in seen and "igns" not in seen


def test_one_host_with_a_large_disk_and_a_server_from_before(tmp_path):
    make_pod(tmp_path, workers=1, disk_kib=2 << 30)
    home = tmp_path / "worker-0"
    with serve_pod(tmp_path, "pod", "here", "first") as first:
        arguments, environment = once_started(home, first)
        assert arguments[3:] == ["first"] and "XDG_CACHE_HOME" not in environment
        (home / "environment").unlink()

        with serve_pod(tmp_path, "pod", "here", "second", "--bad-flag") as refused:
            assert refused.wait(60) != 0
        assert "no such flag" in (tmp_path / "log").read_text()
        assert not (tmp_path / "stopped").exists() and not list(home.glob("*.env"))

        with serve_pod(tmp_path, "pod", "here", "third") as third:
            assert once_started(home, third)[0][3:] == ["third"]
            first.wait(60)
            assert (tmp_path / "stopped").read_text().split() == ["worker-0"], "only the first server has ended"


def test_a_pod_that_is_not_there(tmp_path):
    make_pod(tmp_path, workers=1)
    (tmp_path / "address-list").write_text("")
    with serve_pod(tmp_path, "pod", "here") as process:
        assert process.wait(60) == 2
    assert "pod has no addresses in here" in (tmp_path / "log").read_text()
