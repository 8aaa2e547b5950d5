"""Joins the hosts of one mesh, and checks that they were started alike."""

import dataclasses
import hashlib
import json
import logging
import os
import socket
import threading
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.config.settings import Settings
from specjax.engine.runner import lockstep, traces
from specjax.engine.runner.lockstep import Link
from specjax.errors import ConfigError

log = logging.getLogger(__name__)

_OWN = ("node_rank", "dist_init_addr", "chat_template", "tokenizer_path", "download_dir")

following = threading.Event()  # this process has compiled its programs, and runs host 0's steps


def leads(settings: Settings) -> bool:
    """Whether this is host 0. With `distributed`, finding that out joins the other hosts."""
    if not settings.distributed:
        return settings.node_rank == 0
    initialize(settings)
    if jax.default_backend() == "tpu" and jax.process_count() > 1:
        return _tpu_worker() == 0 and int(os.environ.get("MEGASCALE_SLICE_ID") or 0) == 0
    return jax.process_index() == 0


def _tpu_worker() -> int:
    """This host's number in its slice. `jax.process_index()` is not that: it follows where the host's chips lie."""
    name = socket.gethostname()
    # GKE sets the variable, and a TPU VM's name ends in -w- and its number.
    number = os.environ.get("TPU_WORKER_ID") or name.partition(".")[0].rpartition("-w-")[2]
    if not number.isdecimal():
        raise ConfigError(
            f"cannot tell which worker of the pod {name} is: set TPU_WORKER_ID, or nnodes, node_rank and dist_init_addr"
        )
    return int(number)


def join(settings: Settings) -> Link | None:
    """Waits for the other hosts, if there are any. It must come before any use of a device."""
    if settings.nnodes == 1 and not settings.distributed:
        return None
    initialize(settings)
    hosts = jax.process_count()
    if hosts == 1:
        return None
    mine = {name: value for name, value in dataclasses.asdict(settings).items() if name not in _OWN}
    for name in [name for name in mine if name.endswith(("_path", "_map")) and mine[name]]:
        mine[name] = _fingerprint(mine[name])
    mine |= {"specjax": traces.SOURCE, "jax": jax.__version__}
    if leads(settings):
        name = (settings.dist_init_addr or "").rpartition(":")[0] or socket.gethostname()
        try:
            listener, address = lockstep.listen(socket.gethostbyname(name))
        except OSError as error:
            raise ConfigError(f"cannot listen for the other hosts at {name}: {error}") from error
        _broadcast({"address": address, "settings": mine})
        return Link.accept(listener, hosts - 1)
    told = _broadcast(None)
    link = Link.connect(**told["address"])
    different = [name for name, value in mine.items() if told["settings"].get(name) != value]
    if different:
        link.abandon()
        name = different[0]
        raise ConfigError(f"{name} is {mine[name]} here, but {told['settings'].get(name)} on host 0")
    return link


def _fingerprint(path: str) -> str:
    """The same for copies of a file or a model, wherever they lie. Of weights it reads only the end of each shard."""
    local = Path(path).expanduser()
    if not local.exists():
        return path  # a Hub id
    files = (file for kind in ("config.json", "*.safetensors", "*.bin") for file in sorted(local.glob(kind)))
    digest = hashlib.sha256()
    for file in files if local.is_dir() else [local]:
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - 2**20, 0))
            digest.update(stream.read())
    return f"files with the digest {digest.hexdigest()[:12]}"


def initialize(settings: Settings) -> None:
    """Returns once every host has come this far."""
    if jax.distributed.is_initialized():
        return
    # The link notices a dead host first. JAX's own check ends the process with no word to its clients.
    options: dict[str, Any] = {"heartbeat_timeout_seconds": 50, "shutdown_timeout_seconds": 30}
    if not settings.distributed:
        options |= {
            "coordinator_address": settings.dist_init_addr,
            "coordinator_bind_address": settings.dist_init_addr,
            "num_processes": settings.nnodes,
            "process_id": settings.node_rank,
            "cluster_detection_method": "deactivate",
        }
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the server
    log.info("Waiting for the other hosts")
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        message = f"cannot join the other hosts: {error}"
        if settings.distributed:
            message += "; without a cluster to discover, set nnodes, node_rank and dist_init_addr"
        raise ConfigError(message) from error


def _broadcast(value: Any) -> Any:
    """A small JSON value from the one host that passes any."""
    data = np.frombuffer(json.dumps(value).encode().ljust(2**14), np.uint8).astype(np.int32)
    return json.loads(multihost_utils.broadcast_one_to_all(data, value is not None).astype(np.uint8).tobytes())
