"""Where an engine runs, what becomes of its weights, and how its start is given up."""

import concurrent.futures
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import specjax
from specjax import ConfigError, Engine, EngineError
from specjax.config.settings import Settings
from specjax.engine.runner import memory, traces
from specjax.engine.runner.device import Device
from specjax.engine.runner.plan import make_plan
from specjax.loading import mesh_for
from tests.support.conformance import LLAMA, outputs_of, prompts_of
from tests.support.marks import exhaustive
from tests.support.starts import GREEDY, SMALL

PROMPT = prompts_of(LLAMA)[0]
OUTPUT = outputs_of(LLAMA)[0][: GREEDY["max_new_tokens"]]


def under_mesh(*numbers):
    return jax.set_mesh(Mesh(np.array(jax.devices())[list(numbers)], "mine"))


def by_default(number):
    return jax.default_device(jax.devices()[number])


@pytest.mark.parametrize(
    ("context", "numbers", "sizes", "chosen"),
    [
        (under_mesh, (2, 3), {"tp_size": 2}, [2, 3]),
        (under_mesh, (3, 1, 0, 2), {"tp_size": 2, "dp_size": 2}, [3, 1, 0, 2]),
        (under_mesh, (2, 3), {}, [2]),
        (under_mesh, (0, 1), {}, None),
        (by_default, (2,), {}, [2]),
        (by_default, (2,), {"cp_size": 2}, [2, 3]),
        (by_default, (0,), {}, None),
    ],
)
def test_the_callers_devices_are_taken(context, numbers, sizes, chosen):
    with context(*numbers):
        mesh = mesh_for(Settings(model_path=LLAMA, **sizes))
    assert (mesh and [device.id for device in mesh.devices.flat]) == chosen


def test_a_mesh_with_too_few_devices_is_refused():
    with under_mesh(2, 3), pytest.raises(ConfigError, match="need 4 devices, but the mesh in context has 2"):
        mesh_for(Settings(model_path=LLAMA, tp_size=4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("context", "numbers"), [(under_mesh, (2, 3)), exhaustive(under_mesh, (3,)), exhaustive(by_default, (1,))]
)
def test_an_engine_serves_on_the_callers_devices(context, numbers):
    with context(*numbers):
        engine = Engine(LLAMA, tp_size=len(numbers), **SMALL)
    with engine:
        assert engine.generate(PROMPT, GREEDY)["output_ids"] == OUTPUT
        device = engine._worker.loop.runner.device
        assert {each.id for array in (*device.weights, *device._state) for each in array.devices()} == set(numbers)


@pytest.mark.slow
def test_a_change_to_the_pair_is_an_error():
    with Engine(LLAMA, **SMALL) as engine:
        with pytest.raises(EngineError, match=r"engine\.pair cannot be set"):
            engine.pair = engine.pair
        target = engine.pair.target
        weight = target.embed.weight
        values = weight.values
        config = target.config

        def check_refused():
            for call in (lambda: engine.generate(PROMPT), lambda: engine.submit([engine.prepare(PROMPT)], print)):
                with pytest.raises(EngineError, match="only through update_weights"):
                    call()

        weight.fill(jnp.zeros_like(values))
        check_refused()
        weight.fill(values)
        target.config = None
        check_refused()
        target.config = config
        assert engine.generate(PROMPT, GREEDY)["output_ids"] == OUTPUT


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["tracing", "waiting"])
def test_ctrl_c_drops_the_programs_that_wait_for_the_compiler(monkeypatch, moment):
    def step(weights, state, *_):
        return state, []

    def interrupt(*_):
        signal.default_int_handler(signal.SIGINT, None)

    released = threading.Event()
    pair = specjax.load(LLAMA)
    device = Device(pair, make_plan(Settings(model_path=LLAMA, **SMALL), pair).pool)
    monkeypatch.setattr(traces, "cores", lambda: 1)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: released.wait())
    monkeypatch.setattr(concurrent.futures, "wait", interrupt)
    jobs = dict.fromkeys(range(4), (step, ())) | ({4: (interrupt, ())} if moment == "tracing" else {})
    try:
        with pytest.raises(KeyboardInterrupt):
            device.compile(jobs)
            device.wait()
        assert [future.cancelled() for future in device._compiling.values()][1:] == [True] * 3
    finally:
        released.set()


class TestMemory:
    """On a make-believe accelerator, whose programs need more than the plan has allowed for."""

    SCRATCH = 3 * 2**30
    OPTIONS = SMALL | {"disable_radix_cache": True}

    @pytest.fixture
    def pool(self, monkeypatch):
        """The pool that would be planned. Beside the programs, the device has room for one page less."""
        pair = specjax.load(LLAMA)
        whole = make_plan(Settings(model_path=LLAMA, **self.OPTIONS), pair).pool
        gaps = max(weight.nbytes for weight in jax.tree.leaves(pair))
        total = memory.state_bytes(pair, whole) - 1 + self.SCRATCH + gaps + memory._SLACK
        scratch_bytes = Device.scratch_bytes

        def greedy(device):
            assert 0 < scratch_bytes(device) < 2**26
            return self.SCRATCH

        monkeypatch.setattr(memory, "measure", lambda pair: memory.Free(total, used=0))
        monkeypatch.setattr(Device, "scratch_bytes", greedy)
        return whole

    @pytest.mark.parametrize("fraction", [None, 0.9])
    def test_the_cache_shrinks_to_leave_them_room(self, pool, fraction):
        with Engine(LLAMA, **self.OPTIONS, mem_fraction_static=fraction) as engine:
            assert engine.stats().total_pages == pool.pages - 1
            assert engine.generate(PROMPT, GREEDY)["output_ids"] == OUTPUT

    def test_a_size_that_was_asked_for_is_refused_by_name(self, pool):
        with pytest.raises(ConfigError, match=r"lower max_total_tokens from \d+, or lower max_running_requests"):
            Engine(LLAMA, **self.OPTIONS, max_total_tokens=pool.pages * pool.page_size)
