"""Compiles for a TPU that is not there: libtpu describes a topology and runs the real compilers.

mesh = tpu_mesh("v6e:2x4", data=2, model=4)
compiled = compile_for(mesh, step, weights, state, specs=(weight_specs, P()), donate_argnums=1)
assert "tree_attention" in mosaic_kernels(compiled)
"""

import functools
import importlib.util
import math
import os
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_ENVIRONMENT = {
    # Without these four, libtpu asks a cloud metadata server what machine it is on.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-8",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    # The lock file guards the chips. Compiling opens none, so test processes need not exclude each other.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}


@functools.cache
def _devices(topology):
    if importlib.util.find_spec("libtpu") is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("libtpu is not installed: install the `tpu` extra to compile for a TPU")
    # On a real TPU host libtpu is already loaded, and child processes need the host's own settings.
    if jax.default_backend() != "tpu":
        os.environ.update(_ENVIRONMENT)
    return topologies.get_topology_desc(topology, "tpu").devices


def tpu_mesh(topology="v6e:2x4", **axes):
    """A mesh with the given axis sizes over the topology's first devices; one device if there are none."""
    axes = axes or {"device": 1}
    devices = _devices(topology)[: math.prod(axes.values())]
    return Mesh(np.reshape(devices, tuple(axes.values())), tuple(axes))


def compile_for(mesh, function, *args, specs=None, **jit_options):
    """Compiles `function(*args)`. Only the shapes and dtypes of the arguments' leaves are used.

    `specs` is a tree prefix of `args` with PartitionSpecs as leaves; by default everything is replicated.
    """

    def place(spec, tree):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    args = jax.tree.map(place, PartitionSpec() if specs is None else specs, args)
    # Kernels learn the chip, and so its number of cores, from the mesh in context.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, **jit_options).lower(*args).compile()


def mosaic_kernels(compiled):
    """The names of the Pallas kernels in a compiled program."""
    return set(re.findall(r'%([a-z_]+)\S* = .*custom_call_target="tpu_custom_call"', compiled.as_text()))
