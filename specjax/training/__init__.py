"""Trains the very modules that serve. `specjax train` and `specjax.train_drafter` are its public parts."""
