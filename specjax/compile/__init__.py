"""`python -m specjax.compile`: compiles the engine's steps for a TPU that is not there, and sizes them."""
