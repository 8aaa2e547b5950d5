"""Keeps the folder of JAX's persistent cache sound, within a size limit, and in step with a bucket if it has one.

JAX writes an entry in place and never replaces one. So after a full disk or a kill, half an entry would stay for good,
and its program would be compiled at every start. Trouble with the cache is logged, and never stops a start.
"""

import contextlib
import hashlib
import importlib
import json
import logging
import math
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from specjax.weights.buckets import Bucket, StorageError, is_bucket
from specjax.weights.local import PARTIAL, cache_home, replacing

log = logging.getLogger(__name__)

DEFAULT_MAX_BYTES = 10 * 2**30
TRACES = "specjax-traces"
_RECORD = "specjax-checked.json"
# Whatever else the folder or the bucket holds is left alone.
_ENTRY = re.compile(rf"[^/]+-[0-9a-f]{{64}}-cache|{TRACES}/[0-9a-f]{{64}}")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ABANDONED_SECONDS = 3600  # after which nobody is still writing a partial file
_buckets: dict[Path, Bucket] = {}  # by the folder that JAX was given in its place


class Entry(NamedTuple):
    size: int
    changed: int  # its ctime, which every write moves
    used: float


class Checked(NamedTuple):
    """A compiled program as it was when it was found whole."""

    changed: int
    digest: str


def folder() -> Path | None:
    """JAX's cache, if it has one on a local disk."""
    root = jax.config.values["jax_compilation_cache_dir"]
    usable = root and "://" not in root and jax.config.values["jax_enable_compilation_cache"]
    return Path(root) if usable else None


@contextlib.contextmanager
def maintained() -> Iterator[None]:
    """For the time of a start: repairs the cache before it, and checks, prunes and shares what the start wrote."""
    _swap_bucket_for_folder()
    root = folder()
    if root is None:
        yield
        return
    bucket = _buckets.get(root)
    if bucket and not _fetch(bucket, root):
        bucket = None
    checked = _repair(root, _read_record(root))
    before = _entries(root)
    with _jax_options(_precautions(root, before, checked)):
        yield
    _repair(root, checked)
    prune(root)
    if bucket:
        _publish(bucket, root, before)


def _max_bytes() -> int:
    limit = jax.config.values["jax_compilation_cache_max_size"]
    return DEFAULT_MAX_BYTES if limit < 0 else limit


def _entries(root: Path) -> dict[str, Entry]:
    """The compiled programs and the traces, by their paths in the folder."""
    names = []
    for prefix in ("", f"{TRACES}/"):
        with contextlib.suppress(OSError):
            names += [prefix + name for name in os.listdir(root / prefix)]
    found = {}
    for name in filter(_ENTRY.fullmatch, names):
        with contextlib.suppress(OSError):  # another process may just have removed it
            stat = os.stat(os.path.join(root, name))
            found[name] = Entry(stat.st_size, stat.st_ctime_ns, max(stat.st_atime, stat.st_mtime))
    return found


def _programs(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the traces, each of which carries its own digest and is replaced if that is wrong."""
    return {name: entry for name, entry in entries.items() if not name.startswith(f"{TRACES}/")}


def _read_record(root: Path) -> dict[str, Checked]:
    """Without a readable record, every entry is checked again."""
    try:
        return {name: Checked(*fields) for name, fields in json.loads((root / _RECORD).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _repair(root: Path, record: Mapping[str, Checked]) -> dict[str, Checked]:
    """Removes the damaged programs and returns the others. It reads only those that have changed since the record."""
    programs = _programs(_entries(root))
    recorded = record.keys() & programs.keys()
    sound = {name: record[name] for name in recorded if record[name].changed == programs[name].changed}
    unknown = [name for name in programs if name not in sound]
    with ThreadPoolExecutor() as pool:
        digests = pool.map(lambda name: _digest_if_sound(root / name, record.get(name)), unknown)
        for name, digest in zip(unknown, digests, strict=True):
            if digest:
                sound[name] = Checked(programs[name].changed, digest)
    removed = [name for name in programs if name not in sound and _remove(root / name)]
    if removed:
        log.warning("Removed %d damaged programs from the compile cache in %s", len(removed), root)
    if sound != record:
        with contextlib.suppress(OSError), replacing(root / _RECORD) as partial:  # it only saves time
            partial.write_text(json.dumps(sound))
    return sound


def _digest_if_sound(file: Path, earlier: Checked | None) -> str | None:
    try:
        data = file.read_bytes()
    except OSError:
        return None
    digest = hashlib.sha256(data).hexdigest()
    is_sound = digest == earlier.digest if earlier else _is_whole(data)
    return digest if is_sound else None


def _is_whole(data: bytes) -> bool:
    """JAX compresses an entry with Zstandard if Python has it, and else with zlib."""
    for name in ("compression.zstd", "zstandard") if data.startswith(_ZSTD_MAGIC) else (zlib.__name__,):
        try:
            codec = importlib.import_module(name)
        except ImportError:
            continue
        try:
            codec.decompress(data)
        except Exception:  # each codec has an error of its own
            return False
        return True
    return True  # it is another environment's, and this one never reads it


def _remove(file: Path) -> bool:
    try:
        file.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _precautions(root: Path, entries: Mapping[str, Entry], checked: Mapping[str, Checked]) -> dict[str, Any]:
    """JAX's options for a folder that cannot be written, and so cannot be repaired either."""
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if root.is_dir() and os.access(root, os.W_OK):
        return {}
    if not root.is_dir() or _programs(entries).keys() - checked.keys():
        log.warning("Starting without the compile cache in %s, which is missing or damaged and cannot be written", root)
        return {"jax_enable_compilation_cache": False}
    log.info("The compile cache in %s is read-only, so what it lacks is compiled at every start", root)
    return {
        "jax_persistent_cache_min_compile_time_secs": math.inf,
        "jax_persistent_cache_enable_xla_caches": "none",
        "jax_compilation_cache_max_size": -1,  # under a limit, JAX takes a lock file even to read
    }


@contextlib.contextmanager
def _jax_options(options: Mapping[str, Any]) -> Iterator[None]:
    def apply(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache, and where

    earlier = {name: jax.config.values[name] for name in options}
    apply(options)
    try:
        yield
    finally:
        if earlier:
            apply(earlier)


def _over_the_limit(sizes: Mapping[str, int], times: Mapping[str, float]) -> list[str]:
    """The oldest entries, without which the rest fit."""
    room = _max_bytes()
    excess = []
    for name in sorted(sizes, key=times.__getitem__, reverse=True):
        room -= sizes[name]
        if room < 0:
            excess.append(name)
    return excess


def prune(root: Path) -> None:
    entries = _entries(root)
    sizes = {name: entry.size for name, entry in entries.items()}
    for name in _over_the_limit(sizes, {name: entry.used for name, entry in entries.items()}):
        _remove(root / name)
    with contextlib.suppress(OSError):
        for partial in (*root.glob(PARTIAL), *(root / TRACES).glob(PARTIAL)):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                _remove(partial)


def _swap_bucket_for_folder() -> None:
    """JAX then works on a local copy, for the rest of the process."""
    url = jax.config.values["jax_compilation_cache_dir"]
    if url and is_bucket(url) and jax.config.values["jax_enable_compilation_cache"]:
        bucket = Bucket(url)
        root = bucket.folder_for_copies(cache_home())
        _buckets[root] = bucket
        compilation_cache.set_cache_dir(str(root))


def _listing(bucket: Bucket) -> tuple[dict[str, Any], list[str]]:
    """The bucket's entries within the limit, and the names of those beyond it."""
    found = {name: stored for name, stored in (bucket.list() | bucket.list(TRACES)).items() if _ENTRY.fullmatch(name)}
    sizes = {name: stored.size for name, stored in found.items()}
    excess = _over_the_limit(sizes, {name: stored.modified for name, stored in found.items()})
    return {name: found[name] for name in found.keys() - excess}, excess


def _fetch(bucket: Bucket, root: Path) -> bool:
    try:
        stored, _ = _listing(bucket)
        missing = {name: stored[name] for name in stored.keys() - _entries(root).keys()}
        bucket.download(missing, root)
    except StorageError as error:
        log.warning("Starting without the shared compile cache: %s", error)
        return False
    log.info("Fetched %d entries of the compile cache from %s", len(missing), bucket.url)
    return True


def _publish(bucket: Bucket, root: Path, before: Mapping[str, Entry]) -> None:
    """What this start wrote replaces the bucket's entry of that name, which was then damaged."""
    entries = _entries(root)
    written = {name for name, entry in entries.items() if name not in before or before[name].changed != entry.changed}
    try:
        stored, excess = _listing(bucket)
        bucket.upload(sorted(written | (entries.keys() - stored.keys() - set(excess))), root)
        bucket.delete(_listing(bucket)[1])
    except StorageError as error:
        log.warning("The shared compile cache was not brought up to date: %s", error)
