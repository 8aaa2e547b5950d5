"""A damaged, full or read-only cache gives the same ids, and a later start is warm again."""

import json
import os
import shutil
import subprocess
import sys
import zlib

import jax
import pytest

from specjax.engine.runner import compile_cache
from tests.support.checkpoints import save_model
from tests.support.paths import ROOT
from tests.support.starts import PROGRAMS, Start, cache_at, programs_in, start, traces_in

WHOLE = zlib.compress(bytes(range(256)) * 4)
DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda _: b"",
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
}


def entry(root, number, data=WHOLE):
    file = root / f"jit_f-{number:064x}-cache"
    file.write_bytes(data)
    return file


def maintain(root, **options):
    """Returns the files that a start would find."""
    with cache_at(root, **options), compile_cache.maintained():
        return set(root.rglob("*"))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("seen_whole", [False, True])
def test_a_damaged_program_is_removed_before_the_start(tmp_path, damage, seen_whole):
    sound, damaged = entry(tmp_path, 1), entry(tmp_path, 2)
    if seen_whole:
        assert {sound, damaged} <= maintain(tmp_path)
    seen = damaged.stat().st_ctime_ns
    damaged.write_bytes(DAMAGE[damage](WHOLE))
    while damaged.stat().st_ctime_ns == seen:  # a file system's clock can be coarse
        damaged.touch()
    assert maintain(tmp_path) & {sound, damaged} == {sound}


@pytest.mark.parametrize("record", [b"", b"[]", b'{"a": 1}', b'{"a": [1]}', b"\xff"])
def test_a_damaged_record_costs_no_entry(tmp_path, record):
    sound, damaged = entry(tmp_path, 1), entry(tmp_path, 2, WHOLE[:-1])
    (tmp_path / "specjax-checked.json").write_bytes(record)
    assert maintain(tmp_path) & {sound, damaged} == {sound}
    assert list(json.loads((tmp_path / "specjax-checked.json").read_bytes())) == [sound.name]


def test_the_least_recently_used_go_past_the_limit_and_other_files_stay(tmp_path):
    programs = [entry(tmp_path, number) for number in range(3)]
    trace = tmp_path / compile_cache.TRACES / ("a" * 64)
    trace.parent.mkdir()
    others = [tmp_path / "my-cache", trace.with_name("notes.txt"), tmp_path / ".specjax-new.partial"]
    abandoned = trace.with_name(".specjax-old.partial")
    for file in (trace, abandoned, *others):
        file.write_bytes(WHOLE)
    maintain(tmp_path)
    for used, file in enumerate([abandoned, *others[:2], programs[1], trace, programs[0], programs[2]]):
        os.utime(file, (used, 0))
    with cache_at(tmp_path, jax_compilation_cache_max_size=2 * len(WHOLE) + 1):
        compile_cache.prune(tmp_path)
    left = {file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".json"}
    assert left == {programs[0], programs[2], *others}
    maintain(tmp_path, jax_compilation_cache_max_size=len(WHOLE))
    assert len(list(tmp_path.glob("jit_*"))) == 1


def test_a_cache_that_cannot_be_made_is_done_without(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(compile_cache.log, "handlers", [caplog.handler])
    (tmp_path / "file").touch()
    with cache_at(tmp_path / "file" / "cache"):
        with compile_cache.maintained():
            assert compile_cache.folder() is None
        assert jax.config.values["jax_enable_compilation_cache"]
    assert "Starting without the compile cache" in caplog.text


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """A model, its ids, and the cache of its first start."""
    folder = tmp_path_factory.mktemp("warm")
    save_model(folder / "model", num_hidden_layers=1)
    with cache_at(folder / "cache"):
        cold = start(folder / "model")
    assert cold.compiled == len(programs_in(folder / "cache")) == len(traces_in(folder / "cache")) == PROGRAMS
    return folder / "model", cold.ids, folder / "cache"


def start_here(model, cache):
    with cache_at(cache):
        return start(model)


def start_apart(model, cache, *, prefix=()):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    env["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**30)
    command = [*prefix, sys.executable, "-B", "-m", "tests.support.starts", str(model)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Start(*json.loads(done.stdout)), done.stderr


@pytest.mark.slow
def test_a_damaged_cache(warm, tmp_path):
    model, ids, original = warm
    cache = shutil.copytree(original, tmp_path / "cache")
    for file, damage in zip([*programs_in(cache), *traces_in(cache)], ["cut short", "one bit"] * 2, strict=True):
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    repairing = start_here(model, cache)
    assert (repairing.ids, repairing.compiled) == (ids, PROGRAMS)
    assert start_here(model, cache) == (ids, 0, 0)


@pytest.mark.slow
def test_a_full_disk(warm, tmp_path):
    """Every write past a file's first kilobyte fails, and leaves that kilobyte."""
    model, ids, _ = warm
    full, log = start_apart(model, tmp_path, prefix=("prlimit", "--fsize=1024"))
    assert full.ids == ids
    assert "Cannot keep a traced program" in log and "damaged programs" in log
    assert not programs_in(tmp_path) and not traces_in(tmp_path)
    assert start_here(model, tmp_path).ids == ids
    assert start_here(model, tmp_path) == (ids, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_read_only_cache(warm, tmp_path, damaged):
    model, ids, original = warm
    cache = shutil.copytree(original, tmp_path / "cache")
    if damaged:
        programs_in(cache)[0].write_bytes(b"half")
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    # Root may write anywhere, unless it gives that right up.
    prefix = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") if os.geteuid() == 0 else ()
    started, log = start_apart(model, cache, prefix=prefix)
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert "Error writing" not in log
    if damaged:
        assert started.ids == ids and "Starting without the compile cache" in log
        assert start_here(model, cache) == (ids, 0, 1)
    else:
        assert started == (ids, 0, 0) and "is read-only" in log
    assert start_here(model, cache) == (ids, 0, 0)
