"""What the hosts of a pod need in order to start. No cluster is looked for."""

import contextlib
import math

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from specjax.config.settings import Settings
from specjax.engine.runner import compile_cache, hosts, own_programs
from specjax.engine.runner.device import compiler_options
from specjax.errors import ConfigError
from specjax.weights.sharding import make_mesh


@pytest.mark.parametrize(
    "name, variables, process_index, leads",
    [
        ("t1v-n-5369b740-w-0", {}, 2, True),
        ("t1v-n-5369b740-w-10.zone.c.project.internal", {}, 0, False),
        ("server-abcde", {"TPU_WORKER_ID": "0"}, 3, True),
        ("server-abcde", {"TPU_WORKER_ID": "0", "MEGASCALE_SLICE_ID": "1"}, 0, False),
        ("server-abcde", {}, 0, None),
    ],
)
def test_worker_0_leads_whatever_its_process_index(name, variables, process_index, leads, monkeypatch):
    monkeypatch.setattr(hosts, "initialize", lambda settings: None)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    monkeypatch.setattr(jax, "process_index", lambda: process_index)
    monkeypatch.setattr("socket.gethostname", lambda: name)
    for variable in ("TPU_WORKER_ID", "MEGASCALE_SLICE_ID"):
        monkeypatch.setenv(variable, variables.get(variable, ""))
    settings = Settings(model_path="model", distributed=True)
    if leads is None:
        with pytest.raises(ConfigError, match="which worker of the pod server-abcde is: set TPU_WORKER_ID"):
            hosts.leads(settings)
    else:
        assert hosts.leads(settings) == leads


@contextlib.contextmanager
def jax_caching(folder, *, writes):
    seconds = 0 if writes else math.inf
    options = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": seconds}
    with compile_cache._jax_options(options):
        yield


def mean_times(factor):
    mesh = make_mesh(tp=jax.device_count())
    x = jax.device_put(np.ones(jax.device_count()), NamedSharding(mesh, PartitionSpec("tp")))
    return float(own_programs.compiled(jax.jit(lambda x: factor * x.mean()).lower(x), mesh, None)(x))


def test_another_host_keeps_its_own_programs(tmp_path, monkeypatch):
    compiles = []
    compile_lowered = jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *args: compiles.append(1) or compile_lowered(*args))
    with jax_caching(tmp_path, writes=False):
        assert [mean_times(2), mean_times(3), mean_times(2)] == [2, 3, 2] and len(compiles) == 2
        for file in tmp_path.glob("host_*"):
            file.write_bytes(file.read_bytes()[:100])
        assert [mean_times(3), mean_times(3)] == [3, 3] and len(compiles) == 3


def test_a_program_from_a_cache_that_is_shared_with_host_0_is_not_kept_again(tmp_path):
    with jax_caching(tmp_path, writes=True):
        mean_times(5)
        (own,) = tmp_path.glob("host_*")
        own.unlink()
        assert mean_times(5) == 5 and not own.exists()


def test_a_tpus_compiler_overlaps_collectives_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_all_gather_collective_matmul_mode=none")
    assert compiler_options("tpu") == {"xla_tpu_reduce_scatter_collective_matmul_mode": "post_spmd_conservative"}
    assert compiler_options("cpu") is None
