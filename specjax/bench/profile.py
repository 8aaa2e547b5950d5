"""Sums a profiler trace by kernel."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import jax


def kernel_times(once: Callable[[], None], rounds: int) -> list[tuple[str, float, float]]:
    """Each kernel's name, launches and milliseconds in one round, the costliest first."""
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(rounds):
                once()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for plane in trace.planes:
            on_device = plane.name.startswith("/device:")
            for line in plane.lines:
                if line.name.startswith(("Stream", "XLA Ops") if on_device else "tf_XLA"):
                    for event in line.events:
                        # XLA numbers its fusions; without the number, all layers' copies count together.
                        times[re.sub(r"[._]\d+$", "", event.name)[:60]].append(event.duration_ns / 1e6)
    rows = [(name, len(spans) / rounds, sum(spans) / rounds) for name, spans in times.items()]
    return sorted(rows, key=lambda row: -row[2])
