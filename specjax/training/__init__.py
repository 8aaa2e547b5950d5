"""Trains the very modules that serve. `python -m specjax.train` is the only public part."""
