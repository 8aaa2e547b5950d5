"""Benchmarks: `python -m specjax.bench step | accept | tuner | serve | ragged`."""
