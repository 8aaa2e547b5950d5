"""Starts two server processes on loopback, as one mesh."""

import contextlib
import os
import re
import socket
import subprocess
import sys

from tests.support.conformance import QWEN

FLAGS = [
    *("--model-path", QWEN, "--max-running-requests", "1"),
    *("--chunked-prefill-size", "32", "--port", "0", "--disable-logit-features"),
]


@contextlib.contextmanager
def hosts(folder, devices, *flags, envs=({}, {})):
    """Yields both processes. `flags` holds a list for each, and `envs` its own variables."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        mesh = ["--nnodes", "2", "--dist-init-addr", f"127.0.0.1:{spare.getsockname()[1]}"]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, own in enumerate(flags):
            command = [sys.executable, "-m", "specjax.serve", *FLAGS, *mesh, "--node-rank", str(rank), *own]
            env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | envs[rank]
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log))
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def url_of(process, folder):
    # The CPU's collectives greet each other on stdout first.
    url = next(filter(None, (re.search(r"http://\S+:\d+", line.decode()) for line in process.stdout)), None)
    assert url, [log.read_text() for log in folder.glob("*.log")]
    return url[0]
