"""The methods beside EAGLE-3, DFlash and DSpark: EAGLE, P-EAGLE, DFlash2, Domino and JetSpec."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax, softmax

import specjax
from specjax import Shape
from specjax.training.folder import RunFolder
from specjax.weights.checkpoint import Checkpoint
from tests.drafters.test_block_successors import VARIANTS
from tests.support import direct
from tests.support.checkpoints import PROMPT, draw, model_shapes, save
from tests.support.conformance import EOS, QWEN, draft_path, expected, outputs_of, prompts_of, target_of
from tests.support.draft_variants import EAGLES, MASK, STEPS, TARGET
from tests.support.marks import exhaustive, slow
from tests.support.rounds import run_rounds

TEXT, PROMPT_LENGTH = PROMPT[:12], 5
KEPT = 48  # half of the vocabulary, so that the selector sees some labels and not others


def block_losses(method, draft, streams, root, steps):
    *_, options, logits_after = VARIANTS[method]
    taps = [streams[1][:root], streams[3][:root]]
    hidden = direct.block_hidden(draft, TEXT[: root + 1], taps, drafts=STEPS, mask=MASK, **options)
    for k in range(steps):
        label = TEXT[root + k + 1]
        kept = {"kept": KEPT} if method == "DFLASH2" else {}
        loss = -log_softmax(logits_after(draft, hidden[k], TEXT[root : root + k + 1], **kept))[label]
        if method == "DFLASH2":  # the head's own, and the selector's if the head has kept the label
            loss = (loss if np.isfinite(loss) else 0) - log_softmax(draft.linear("lm_head", hidden[k]))[label]
        yield loss, np.exp(-k / 4)


def p_eagle_logits(draft, streams, root, steps):
    taps = [streams[tap][:root] for tap in EAGLES["p-eagle"][2]]
    logits = direct.eagle(draft, np.arange(len(draft.w["lm_head.weight"])), TEXT[: root + 1], STEPS, taps, mask=MASK)
    return logits[:steps]


@pytest.mark.parametrize("method", [slow("DFLASH2"), exhaustive("DOMINO"), exhaustive("PEAGLE")])
def test_the_loss_is_numpys_and_every_layer_trains(method, tmp_path):
    weights = draw(model_shapes(TARGET))
    target = direct.Direct(TARGET, weights)
    config, shapes, *_ = EAGLES["p-eagle"] if method == "PEAGLE" else VARIANTS[method]
    config = config | ({"selector_top_k": KEPT} if method == "DFLASH2" else {})
    tensors = draw(shapes, seed=1)
    folder = specjax.train_drafter(
        save(tmp_path / "target", TARGET, weights),
        draft_model_path=save(tmp_path / "draft", config, tensors),
        data=[{"input_ids": TEXT[:PROMPT_LENGTH], "output_ids": TEXT[PROMPT_LENGTH:]}],
        output=tmp_path / "out",
        **{"max_length": 16, "anchors": 8, "batch_size": 1, "held_out": 0, "drafts": STEPS},
        **{"steps": 1, "learning_rate": 0.1, "method": method},
    ).folder

    draft = (direct.Convolved if method == "DFLASH2" else direct.Direct)(config, tensors)
    draft.borrow(target)
    streams, terms = target.streams(TEXT), []
    for root in range(PROMPT_LENGTH, len(TEXT) - 1):
        steps = min(STEPS, len(TEXT) - 1 - root)
        if method != "PEAGLE":
            terms += block_losses(method, draft, streams, root, steps)
            continue
        for k, logits in enumerate(p_eagle_logits(draft, streams, root, steps)):
            terms.append((-softmax(target.linear("lm_head", streams[-1][root + k])) @ log_softmax(logits), 0.8**k))
    losses, shares = zip(*terms, strict=True)
    assert RunFolder(folder).metrics()[0]["loss"] == pytest.approx(np.average(losses, weights=shares), rel=1e-4)

    exported = load_file(folder / "model.safetensors")
    moved = {name for name, x in exported.items() if np.abs(np.float32(x) - tensors[name]).max() > 0.05}
    assert moved == tensors.keys() - {"embed_tokens.weight"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dflash2-zlab", "domino-specforge", "jetspec-haoailab", "eagle-safeailab"])
def test_a_published_drafter_is_measured_as_it_serves_and_gets_better(name, tmp_path):
    cases = expected(draft_path(name))["cases"]
    hardest, other, *_ = sorted(cases, key=lambda case: len(case["output_ids"]) / len(case["rounds"]))
    data = [{"input_ids": case["prompt_ids"], "output_ids": case["output_ids"]} for case in (hardest, other)]
    options = {"draft_model_path": draft_path(name), "max_length": 160, "anchors": 96, "batch_size": 1}

    def served(folder):
        pair = specjax.load(target_of(name), speculative_draft_model_path=folder)
        chain = Shape.chain(pair.drafter.shapes()[0].steps)
        (output,), (rounds,), _ = run_rounds(
            pair, [hardest["prompt_ids"]], chain, max_new_tokens=96, stop_token_ids=[EOS]
        )
        assert output == hardest["output_ids"]
        return (len(output) - 1) / len(rounds)

    still = specjax.train_drafter(
        target_of(name), data=data, output=tmp_path / "still", held_out=1, steps=1, learning_rate=0, **options
    )
    assert still.tokens_a_pass == pytest.approx(served(draft_path(name)))
    assert Checkpoint(str(still.folder), "float32").shapes == Checkpoint(draft_path(name), "float32").shapes
    tuned = specjax.train_drafter(
        target_of(name), data=data[:1], output=tmp_path / "tuned", held_out=0, steps=20, learning_rate=0.002, **options
    )
    assert served(tuned.folder) > still.tokens_a_pass


@pytest.mark.exhaustive
@pytest.mark.parametrize(("method", "size"), [("DFLASH2", 2), ("DOMINO", 2), ("JETSPEC", 1)])
def test_a_new_drafter_learns_an_answer_and_serves_it(method, size, tmp_path):
    """The first two train on a mesh."""
    prompt, answer = prompts_of(QWEN)[0], outputs_of(QWEN)[0][:17]
    trained = specjax.train_drafter(
        QWEN,
        data=[{"input_ids": prompt, "output_ids": answer}],
        output=tmp_path / "out",
        **{"method": method, "layers": 2, "drafts": 3, "max_length": 64, "anchors": 16, "held_out": 0},
        **{"steps": 60, "learning_rate": 0.001, "batch_size": size, "dp_size": size, "tp_size": size},
    )
    pair = specjax.load(QWEN, speculative_draft_model_path=trained.folder)
    (output,), (rounds,), _ = run_rounds(pair, [prompt], Shape.chain(3), max_new_tokens=17)
    assert (pair.drafter.name, output, len(rounds)) == (method, answer, 4)
