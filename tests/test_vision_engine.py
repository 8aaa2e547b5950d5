"""Images through the engine and the server. The model drafts for itself, so every draft must be accepted."""

import pytest

from specjax import Engine
from tests.test_vision import REFERENCE
from tests.vision_checkpoints import IMAGES, PROMPT, save_seeing

NAME = "qwen3-vl"
GREEDY = {"temperature": 0, "max_new_tokens": 21, "ignore_eos": True}
WANTED = REFERENCE[f"{NAME}/ids"][:21].tolist()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save_seeing(tmp_path_factory.mktemp("model"), NAME)
    sizes = {"max_running_requests": 2, "chunked_prefill_size": 24, "page_size": 8, "max_total_tokens": 200}
    draft = {"speculative_draft_model_path": folder, "speculative_num_steps": 3}
    with Engine(folder, dtype="float32", max_images=4, disable_logit_features=True, **sizes, **draft) as engine:
        yield engine


def test_it(engine):
    for _ in range(2):
        reply = engine.generate(PROMPT, GREEDY, images=IMAGES)
        print(reply)
        assert reply["output_ids"] == WANTED and reply["meta_info"]["spec_verify_ct"] == 5
