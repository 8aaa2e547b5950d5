"""An engine that takes new weights, pauses and frees its cache, against its own fresh start on those weights."""

import contextlib
import gc
import json
import logging
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import specjax
from specjax import ConfigError, Engine, EngineError
from specjax.config.settings import Settings
from specjax.engine.control import following_version
from specjax.engine.gate import Gate
from specjax.engine.request import Reply, extend
from specjax.engine.runner.updates import Update
from specjax.loading import load_all
from specjax.weights.sharding import as_served
from specjax.weights.weight import Weight
from tests.support.conformance import draft_path, outputs_of, prompts_of, target_of
from tests.support.fake_device import make_loop, make_request
from tests.support.marks import exhaustive
from tests.support.serving import CHAT, GENERATE, events, post, refusal, serving, wait_until
from tests.support.starts import debug_lines
from tests.support.updates import nudged, save_like, tensors_of

DRAFT = draft_path("eagle3-safeailab")  # which borrows the target's embedding
TARGET = target_of("eagle3-safeailab")
PROMPTS = prompts_of(DRAFT)[:3]
SETTINGS = {  # those of server/test_routes.py, so that the two share their compiled programs
    "dtype": "float32",
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "max_running_requests": 4,
    "chunked_prefill_size": 32,
}
PARAMS = {"temperature": 1.0, "sampling_seed": 3, "max_new_tokens": 40, "ignore_eos": True, "return_logprob": True}
GREEDY = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
NORM = "model.norm.weight"


class Setup(NamedTuple):
    engine: Engine
    target: str  # a folder of other weights
    draft: str
    old: list  # what the conformance models make of the prompts
    new: list  # what the engine made of them when it was fresh on the other weights


def figures(reply):
    meta = reply["meta_info"]
    logprobs = pytest.approx([entry[0] for entry in meta["output_token_logprobs"]], abs=1e-4)
    return reply["output_ids"], logprobs, meta["spec_correct_drafts_histogram"]


def same(replies, expected):
    """In their ids, their logprobs and the drafts that each pass accepted."""
    return [(ids, logprobs.expected, passes) for ids, logprobs, passes in map(figures, replies)] == expected


def versions(replies):
    return [reply["meta_info"]["weight_version"] for reply in replies]


@pytest.fixture(scope="module", params=[{}, exhaustive({"tp": 2, "dp": 2})], ids=["one-device", "mesh"])
def started(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    target = save_like(TARGET, folder / "target", nudged(tensors_of(TARGET), 0.5))
    draft = save_like(DRAFT, folder / "draft", nudged(tensors_of(DRAFT)))
    options = SETTINGS | ({"mesh": specjax.make_mesh(**request.param)} if request.param else {})
    with Engine(target, speculative_draft_model_path=draft, **options) as engine:
        new = list(map(figures, engine.generate(PROMPTS, PARAMS)))
        with debug_lines("jax._src.dispatch") as lines:  # not even the first update compiles
            engine.update_weights(tensors_of(target), tensors_of(draft))
            engine.update_weights(TARGET, DRAFT)
            engine.release_memory_occupation()
            engine.resume_memory_occupation()
            old = list(map(figures, engine.generate(PROMPTS, PARAMS)))
            jax.jit(lambda: 0)()
        assert len([line for line in lines if "XLA compilation" in line.getMessage()]) == 1
        assert engine.generate(PROMPTS[0], GREEDY)["output_ids"] == outputs_of(DRAFT)[0][:24]
        for (old_ids, _, old_passes), (new_ids, _, new_passes) in zip(old, new, strict=True):
            assert old_ids != new_ids and len(old_passes) > 1 and len(new_passes) > 1
        yield Setup(engine, target, draft, old, new)


@pytest.fixture
def setup(started):
    started.engine.update_weights(TARGET, DRAFT, weight_version="0")
    return started


class Running:
    """Requests with their first tokens. The engine's thread then waits in their callback for its next order.

    With `until_drained`, it does so after every step, until it has been told to finish them and admit no more.
    """

    def __init__(self, engine, prompts=PROMPTS, params=PARAMS, until_drained=False):
        self._until_drained = until_drained
        self._is_free = False
        self.replies = [Reply(text="", output_ids=[], meta_info={}) for _ in prompts]
        self._begun = threading.Event()
        self._worker = engine._worker
        engine.submit([engine.prepare(prompt, params) for prompt in prompts], self._take)
        assert self._begun.wait(120)

    def _take(self, index, part):
        extend(self.replies[index], part)
        if len(self.replies[index]["output_ids"]) > 4 and not self._is_free:
            self._begun.set()
            worker = self._worker
            wait_until(lambda: worker._inbox.qsize() or worker._beat is None or worker.gate.is_draining)
            self._is_free = worker.gate.is_draining or not self._until_drained

    def result(self):
        wait_until(lambda: all(reply["meta_info"].get("finish_reason") for reply in self.replies))
        return self.replies


def test_open_requests_end_on_the_old_weights_and_later_ones_get_the_new(setup, monkeypatch):
    engine = setup.engine
    wait = engine._worker.wait_for_the_end_of
    later = []

    def submit_more(open_requests):
        assert open_requests
        later.append(pool.submit(engine.generate, PROMPTS, PARAMS))
        wait_until(lambda: len(engine._worker.gate._held) == len(PROMPTS))
        wait(open_requests)

    monkeypatch.setattr(engine._worker, "wait_for_the_end_of", submit_more)
    running = Running(engine, until_drained=True)
    with ThreadPoolExecutor(1) as pool:
        assert engine.update_weights(setup.target, setup.draft) == "1"
    assert same(running.result(), setup.old) and versions(running.result()) == ["0"] * 3
    replies = later[0].result()
    assert same(replies, setup.new) and versions(replies) == ["1"] * 3
    assert replies[0]["meta_info"]["cached_tokens"] == 0
    assert engine.generate(PROMPTS[0], PARAMS)["meta_info"]["cached_tokens"] > 0


def test_arrays_replace_the_weights_one_at_a_time(setup, monkeypatch):
    engine = setup.engine
    arrays = jax.device_put((tensors_of(setup.target), tensors_of(setup.draft)), jax.devices()[-1])
    old = [weakref.ref(array) for array in jax.tree.leaves(engine.pair)]
    alive = []
    filled = set()
    fill = Weight.fill

    def counting(weight, values):
        if weight not in filled:
            alive.append(sum(array() is not None for array in old))
        filled.add(weight)
        fill(weight, values)

    gc.collect()
    monkeypatch.setattr(Weight, "fill", counting)
    assert engine.update_weights(*arrays, weight_version="step-7") == "step-7"
    # Each old array is gone before the next is replaced, but for a table that waits for its tied head.
    assert all(count <= len(old) - done + 2 for done, count in enumerate(alive)) and len(alive) > len(old) - 4
    assert not any(array() is not None for array in old)
    for array in jax.tree.leaves(arrays):
        array.delete()
    assert same(engine.generate(PROMPTS, PARAMS), setup.new)


def test_a_bad_update_changes_nothing(setup, tmp_path):
    engine = setup.engine
    good = tensors_of(setup.target)
    without_a_file = shutil.copytree(setup.target, tmp_path / "without")
    Path(without_a_file, "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}'
    )
    nan = good[NORM].copy()
    nan[-1] = np.nan
    engine.generate(PROMPTS, PARAMS)
    running = Running(engine)
    for target, drafter, message in (
        (good | {NORM: good[NORM][1:]}, None, "norm.weight has shape"),
        (without_a_file, None, "model-2.safetensors, which is missing"),
        (save_like(TARGET, tmp_path / "nan", good | {NORM: nan}), None, "norm.weight holds NaN"),
        (good, {"norm.weight": jax.numpy.asarray(nan)}, "drafter: tensor norm.weight holds NaN"),
    ):
        with pytest.raises(ConfigError, match=message):
            engine.update_weights(target, drafter, abort_all_requests=True)
    assert same(running.result(), setup.old)
    replies = engine.generate(PROMPTS, PARAMS)
    assert same(replies, setup.old) and versions(replies) == ["0"] * 3
    assert replies[0]["meta_info"]["cached_tokens"] > 0


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_paused_requests_go_on_with_the_new_weights(setup, mode):
    engine = setup.engine
    running = Running(engine, PROMPTS[:1])
    engine.pause_generation(mode)
    before = list(running.replies[0]["output_ids"])
    engine.update_weights(setup.target, setup.draft)
    assert running.replies[0]["output_ids"] == before
    engine.continue_generation()
    (reply,) = running.result()
    assert reply["meta_info"]["weight_version"] == "1"
    assert reply["meta_info"]["weight_versions"] == [
        {"version": "0", "start": 0, "end": len(before)},
        {"version": "1", "start": len(before), "end": 40},
    ]
    assert before == setup.old[0][0][: len(before)] and not same([reply], setup.old[:1])

    # What has been cached since is of the new weights alone. Only a retracted request has been read again by them.
    again = engine.generate(PROMPTS[0] + before, PARAMS | {"max_new_tokens": 40 - len(before)})
    assert (again["meta_info"]["cached_tokens"] > 0) == (mode == "retract")
    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"][len(before) :]]
    assert (logprobs == figures(again)[1]) == (mode == "retract")
    assert same(engine.generate(PROMPTS, PARAMS), setup.new)


def test_a_request_with_no_token_yet_is_read_again_by_the_new_weights():
    loop = make_loop(tokens=200)
    request = make_request([1] * 33, 5)
    loop.add(request)
    loop.step()
    assert loop.ranks.num_running == 1 and not request.output
    Gate(loop, "0", pytest.fail).begin_version("1")
    assert (loop.ranks.num_running, loop.ranks.num_waiting) == (0, 1)


@pytest.mark.parametrize("mode", ["abort", "wait", exhaustive("retract"), "in_place"])
def test_a_pause_and_a_release_change_no_token(setup, mode, caplog):
    engine = setup.engine
    device = engine._worker.loop.runner.device
    running = Running(engine)
    engine.pause_generation(mode)
    reasons = {(reply["meta_info"].get("finish_reason") or {}).get("type") for reply in running.replies}
    assert reasons == {{"abort": "abort", "wait": "length"}.get(mode)}
    state = list(device._state)
    engine.release_memory_occupation()
    engine.release_memory_occupation()
    assert all(array.is_deleted() for array in state) and engine.flush_cache()
    with ThreadPoolExecutor(1) as pool, caplog.at_level(logging.WARNING):
        later = pool.submit(engine.generate, PROMPTS, PARAMS)
        wait_until(lambda: "requests wait until it is resumed" in caplog.text)
        engine.continue_generation()
        assert engine.info()["is_memory_released"] and not later.done()
        engine.resume_memory_occupation()
        engine.resume_memory_occupation()
    assert same(later.result(), setup.old)
    if mode != "abort":
        assert [reply["output_ids"] for reply in running.result()] == [ids for ids, _, _ in setup.old]
    assert engine.stats().used_pages == 0


@pytest.mark.exhaustive
def test_a_pause_that_waits_ends_the_requests_of_an_earlier_pause(setup):
    engine = setup.engine
    running = Running(engine)
    engine.pause_generation("in_place")
    engine.release_memory_occupation()
    with pytest.raises(EngineError, match="cannot end while the memory is released"):
        engine.pause_generation("wait")
    engine.resume_memory_occupation()
    engine.pause_generation("wait")
    assert [reply["output_ids"] for reply in running.replies] == [ids for ids, _, _ in setup.old]
    assert engine.info()["is_paused"]
    engine.continue_generation()


def test_a_request_with_a_grammar_pauses_too(setup):
    engine = setup.engine
    params = PARAMS | {"regex": "[a-z ]{400}", "ignore_eos": False}
    expected = engine.generate(PROMPTS[0], params)["output_ids"]
    running = Running(engine, PROMPTS[:1], params)
    engine.pause_generation("retract")
    assert not any(request.awaits_grammar for request in engine._worker.open_requests())
    engine.continue_generation()
    assert running.result()[0]["output_ids"] == expected


def test_an_update_while_the_memory_is_released_and_one_that_aborts(setup):
    engine = setup.engine
    running = Running(engine)
    engine.release_memory_occupation()
    assert same(running.result(), setup.old)
    engine.update_weights(setup.target, setup.draft)
    engine.resume_memory_occupation()
    assert same(engine.generate(PROMPTS, PARAMS), setup.new)

    running = Running(engine, until_drained=True)
    engine.update_weights(TARGET, DRAFT, abort_all_requests=True)
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in running.result()} == {"abort"}
    assert same(engine.generate(PROMPTS, PARAMS), setup.old)


def test_bad_calls_are_refused(setup):
    engine = setup.engine
    with pytest.raises(ConfigError, match="mode must be one of abort, wait, retract, in_place"):
        engine.pause_generation("keep")
    with pytest.raises(ConfigError, match="weight_version must be a string"):
        engine.update_weights(TARGET, weight_version=7)
    errors = []

    def on_reply(index, part):
        with pytest.raises(EngineError, match="from on_reply") as error:
            engine.pause_generation()
        errors.append(error)

    engine.submit([engine.prepare(PROMPTS[0], {"max_new_tokens": 1})], on_reply)
    wait_until(lambda: errors)
    assert [following_version(name) for name in ("9", "base", "base+1")] == ["10", "base+1", "base+2"]


@contextlib.contextmanager
def server(engine, monkeypatch, **settings):
    monkeypatch.setattr(engine, "close", lambda: None)
    with serving(engine, **settings) as http:
        yield http


def test_the_routes_are_off_until_the_operator_allows_them(setup, monkeypatch):
    with server(setup.engine, monkeypatch) as http:
        assert "--allowed-weights-dirs" in refusal(http, "/update_weights_from_disk", model_path=setup.target)
        for route in ("/pause_generation", "/pause", "/release_memory_occupation", "/sleep"):
            assert "--enable-memory-saver" in refusal(http, route)
        assert http.get("/is_sleeping").json() == {"is_sleeping": False}


def test_the_routes(setup, monkeypatch, tmp_path):
    def generate():
        sampling = {name: PARAMS[name] for name in PARAMS if name != "return_logprob"}
        return post(http, GENERATE, input_ids=PROMPTS, sampling_params=sampling, return_logprob=True)

    allowed = Path(setup.target).parent
    (link := allowed / f"link-{tmp_path.name}").symlink_to(TARGET)
    route = "/update_weights_from_disk"
    with server(setup.engine, monkeypatch, allowed_weights_dirs=str(allowed), enable_memory_saver=True) as http:
        for path in (TARGET, str(link), f"{allowed}/../{allowed.name}-2", "org/model", "gs://bucket/model", "\0"):
            assert refusal(http, route, model_path=path) == "model_path must be a folder within --allowed-weights-dirs"
        (inside := allowed / f"linked-{tmp_path.name}").mkdir()
        (inside / "model.safetensors").symlink_to(Path(TARGET, "model.safetensors"))
        assert "leads out of --allowed-weights-dirs" in refusal(http, route, model_path=str(inside))
        response = http.post(route, json={"model_path": setup.draft})
        assert (response.status_code, response.json()["success"]) == (400, False)
        assert "flush_cache is not supported" in refusal(http, route, model_path=setup.target, flush_cache=False)
        assert "keep_pause needs" in refusal(http, route, model_path=setup.target, keep_pause=True)
        assert same(generate(), setup.old)

        # As SGLang's trainers do it
        assert post(http, "/pause_generation", mode="retract")["status"] == "ok"
        assert post(http, "/release_memory_occupation", tags=["weights", "kv_cache"])["without_effect"] == ["weights"]
        post(http, "/resume_memory_occupation", tags=["weights"])
        assert http.get("/server_info").json()["is_memory_released"]
        body = {"model_path": setup.target, "speculative_draft_model_path": setup.draft, "weight_version": "a"}
        reply = post(http, route, **body, load_format=None, is_async=False, flush_cache=True, token_step=0)
        assert (reply["success"], reply["num_paused_requests"], reply["weight_version"]) == (True, 0, "a")
        post(http, "/resume_memory_occupation", tags=["kv_cache"])
        assert http.get("/is_paused").json() == {"is_paused": True}
        post(http, "/continue_generation")
        assert same(generate(), setup.new) and versions(generate()) == ["a"] * 3
        assert http.get("/model_info").json()["weight_version"] == "a"
        chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
        assert post(http, CHAT, **chat)["metadata"] == events(http, CHAT, **chat)[-1]["metadata"]
        assert post(http, CHAT, **chat)["metadata"] == {"weight_version": "a"}

        # As vLLM's do
        assert post(http, "/pause?mode=keep") == {"status": "paused"}
        assert post(http, "/resume") == {"status": "resumed"}
        post(http, "/sleep?level=2")
        assert post(http, "/wake_up?tags=weights") == {"status": "sleeping"}
        assert http.get("/is_sleeping").json() == {"is_sleeping": True} and http.get("/health").status_code == 200
        assert post(http, "/wake_up?tags=kv_cache") == {"status": "awake"}
        assert same(generate(), setup.new)


PLAIN = {"max_running_requests": 1, "chunked_prefill_size": 8, "disable_logit_features": True, "dtype": "float32"}


@pytest.mark.slow
def test_an_engine_starts_from_arrays_on_a_trainers_mesh(tmp_path, monkeypatch):
    arrays = nudged(tensors_of(TARGET))
    new = save_like(TARGET, tmp_path / "new", arrays)
    expected = {}
    for folder in (TARGET, new):
        with Engine(folder, **PLAIN) as engine:
            expected[folder] = engine.generate(PROMPTS[0], GREEDY)["output_ids"]
    assert expected[TARGET] != expected[new]

    mesh = jax.make_mesh((2,), ("fsdp",), devices=jax.devices()[2:])
    sharded = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("fsdp")))
    without_weights = save_like(TARGET, tmp_path / "config", {})
    with Engine(without_weights, target_weights=sharded, mesh=mesh, **PLAIN) as engine:
        assert engine.settings.tp_size == 2
        with jax.set_mesh(engine.mesh):
            logits, _ = specjax.forward(engine.pair.target, PROMPTS[0])
        assert np.argmax(np.asarray(logits)[-1]) == expected[new][0]
        assert {device for array in jax.tree.leaves(engine.pair) for device in array.devices()} == set(mesh.devices)
        assert engine.generate(PROMPTS[0], GREEDY)["output_ids"] == expected[new]
        running = Running(engine, PROMPTS[:1], GREEDY)
        engine.update_weights(TARGET)
        assert running.result()[0]["output_ids"] == expected[new]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.generate(PROMPTS[0], GREEDY)["output_ids"] == expected[TARGET]

        # Files that go between the check and the change would leave a mixture, which must not be served.
        apply = Update.apply
        monkeypatch.setattr(Update, "apply", lambda update: (shutil.rmtree(new), apply(update)))
        with pytest.raises(EngineError, match="passed their check, but could not be read again"):
            engine.update_weights(new)
        with pytest.raises(EngineError, match="could not be read again"):
            engine.generate(PROMPTS[0], GREEDY)


@pytest.mark.parametrize("mesh", [{}, exhaustive({"tp": 2})], ids=["one-device", "mesh"])
def test_a_drafts_calibration_follows_a_folder_and_a_module(mesh, tmp_path):
    plain = draft_path("dspark-deepspec")
    calibrated = shutil.copytree(plain, tmp_path / "calibrated")
    config = json.loads((calibrated / "config.json").read_text())
    fitted = [0.5 + draft for draft in range(config["block_size"])]
    (calibrated / "config.json").write_text(json.dumps(config | {"confidence_temperatures": fitted}))
    with jax.set_mesh(specjax.make_mesh(**mesh)) if mesh else contextlib.nullcontext():
        target = target_of("dspark-deepspec")
        loaded = load_all(Settings(model_path=target, speculative_draft_model_path=plain, dtype="float32"))
        module = specjax.load(target, speculative_draft_model_path=calibrated, dtype="float32").drafter
        ones = [1] * len(fitted)
        for given, wanted in ((calibrated, fitted), (tensors_of(plain), fitted), (plain, ones), (module, fitted)):
            update = Update(loaded, target=None, drafter=given)
            update.check()
            assert update.apply().drafter.confidence_temperatures[...].tolist() == wanted


def test_a_mesh_gives_the_sizes():
    devices = np.reshape(jax.devices(), (2, 2))
    unset = {"dp": None, "cp": None, "tp": None}
    ours = as_served(jax.sharding.Mesh(devices, ("tp", "dp")), **unset)
    assert ours.devices.tolist() == devices.T[:, None].tolist()
    foreign = jax.sharding.Mesh(devices, ("fsdp", "model"))
    assert as_served(foreign, **unset).shape == {"dp": 1, "cp": 1, "tp": 4}
    assert as_served(foreign, **unset | {"dp": 2}).shape == {"dp": 2, "cp": 1, "tp": 2}
    for mesh, sizes, message in (
        (ours, {"tp_size": 4}, "tp_size is 4, which does not fit"),
        (foreign, {"tp_size": 2}, "must be 4, the devices of the mesh"),
        (ours, {"distributed": True}, "mesh needs a single host"),
        (devices, {}, "mesh must be a jax.sharding.Mesh"),
    ):
        with pytest.raises(ConfigError, match=message):
            Engine(TARGET, mesh=mesh, **sizes)
