"""Other weights for a checkpoint, as a trainer would make them."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from specjax.weights.files import tensors
from specjax.weights.hub import weight_files


def tensors_of(folder):
    return {name: read(()) for file in weight_files(str(folder)) for name, _, read in tensors(file)}


def nudged(arrays, size=0.25, seed=0):
    """In float32, with noise of this share of each tensor's spread."""
    rng = np.random.default_rng(seed)

    def nudge(array):
        values = np.float32(array)
        return values + np.float32(size * values.std() * rng.standard_normal(values.shape))

    return {name: array if array.dtype.kind in "iub" else nudge(array) for name, array in arrays.items()}


def save_like(model, folder, arrays):
    """A copy of the model's folder, with these tensors."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin", "expected*"))
    safetensors.numpy.save_file(arrays, Path(folder) / "model.safetensors")
    return str(folder)
