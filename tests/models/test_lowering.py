"""Each family's steps lower for a TPU, and some for a GPU. This needs neither, and compiles nothing."""

import jax
import pytest

from kernels_pallas.backend import JAX_SUITS_GPU
from specjax import Shape, decode_step, prefill, start
from specjax.drafters.mtp import Mtp
from specjax.drafters.ngram import Ngram
from specjax.models.registry import read_model
from specjax.step.state import Pair
from specjax.weights.source import RandomWeights
from tests.support.families import CONFIGS
from tests.support.marks import each_family

WIDE = {
    "glm-5.2": {
        "hidden_size": 6144,
        "num_hidden_layers": 2,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "intermediate_size": 12288,
        "moe_intermediate_size": 2048,
    },
    "nemotron-3": {
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
}


def lowered_steps(config, backend, platform):
    def build():
        weights = RandomWeights("", "bfloat16", backend)
        target = read_model(config, "").build(weights)
        pair = Pair(target, Mtp(weights, target) if target.config.mtp else Ngram(None, None))
        return pair, *start(pair, [[1] * 32] * 2, max_new_tokens=16, page_size=64)

    pair, state, batch, chunks = jax.eval_shape(build)
    assert state.cache.backend == backend
    steps = (prefill.trace(pair, state, chunks[0]), decode_step.trace(pair, state, batch, Shape(3, 2, 8)))
    return [traced.lower(lowering_platforms=(platform,)).as_text() for traced in steps]


@pytest.mark.slow
@each_family("minimax-m2", among=CONFIGS)
def test_steps_lower_for_a_tpu(name):
    assert all("tpu_custom_call" in text for text in lowered_steps(CONFIGS[name], "tpu", "tpu"))


@pytest.mark.exhaustive
@pytest.mark.skipif(not JAX_SUITS_GPU, reason="the GPU kernels need a newer JAX")
@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize("backend", ["gpu", "portable"])
def test_steps_lower_for_a_gpu(name, backend):
    assert all("experts_up" in text for text in lowered_steps(CONFIGS[name] | WIDE[name], backend, "cuda"))
