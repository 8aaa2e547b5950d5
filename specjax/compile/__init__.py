"""`python -m specjax.compile`: lowers or compiles the engine's steps for a TPU that is not there, and sizes them."""
