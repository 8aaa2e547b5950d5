"""The training step: its logits against serving's and the authors', and its loss and gradient against NumPy's."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import expit, log_softmax

import specjax
from specjax.drafters.examples import at
from specjax.training import attention, losses, step
from specjax.training.drafter_spec import published
from specjax.training.forward import draft_hidden
from specjax.training.held_out import replay
from specjax.training.losses import draft_logits
from specjax.training.rows import Conversation, Packed
from specjax.training.settings import TrainSettings
from tests.support import direct
from tests.support.checkpoints import PROMPT, draw, model_shapes, save
from tests.support.conformance import draft_path, expected, load_draft, target_of
from tests.support.draft_variants import BLOCKS, D2T, EAGLES, MASK, STEPS, TARGET
from tests.support.rounds import prefilled

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Two conversations share the first row, and the second row is partly padding.
TEXTS = [Conversation(np.array(PROMPT[a:b]), prompt) for a, b, prompt in [(0, 9, 2), (3, 18, 8), (8, 21, 4)]]


def trainer_of(target, draft, **options):
    options = {"max_length": 24, "anchors": 14, "batch_size": 2, "micro_batch_size": 2} | options
    settings = TrainSettings(model_path=target, draft_model_path=draft, data="-", output="-", **options)
    target = specjax.load(target, dtype=options.get("dtype", "float32"), kernels="reference").target
    spec, tensors = published(settings, target.config)
    trainer = step.Trainer(settings, spec, target, tensors)
    return trainer, trainer.start(tensors).params


def logits_of(trainer, params, rows, anchors):
    @jax.jit
    def run(params, frozen, taps):
        drafter, steps = trainer.spec.build(frozen.tensors | params, frozen.target), trainer.spec.drafts
        previous = at(jnp.asarray(rows.tokens), anchors[..., None] + np.arange(steps))
        return draft_logits(drafter, draft_hidden(drafter, rows, taps=taps, anchors=anchors, steps=steps), previous)

    return np.asarray(run(params, trainer.frozen, trainer.features(rows).taps))


@pytest.mark.parametrize(
    "name",
    ["dspark-deepspec", *map(slow, ["eagle3-safeailab", "eagle3-speculators", "dflash-zlab", "dspark-speculators"])],
)
def test_training_gives_the_authors_logits_and_servings(name):
    wanted, cases = expected(draft_path(name)), expected(draft_path(name))["cases"]
    trainer, params = trainer_of(target_of(name), draft_path(name), drafts=wanted["draft_tokens_per_step"])
    prompt, other = cases[0]["prompt_ids"], np.array(cases[2]["prompt_ids"])
    text = np.array(prompt + cases[0]["output_ids"][:1] + cases[0]["rounds"][0]["draft_ids"])
    rows = Packed([Conversation(other, 3), Conversation(text, len(prompt))], 64).take([0])
    logits = logits_of(trainer, params, rows, np.array([[len(other) + len(prompt)]]))[0, 0]
    np.testing.assert_allclose(
        logits, load_file(draft_path(name) + "/first_round.safetensors")["draft_logits"], atol=1e-4
    )
    if name in ("eagle3-safeailab", "dflash-zlab", "dspark-speculators"):  # a slow case of each method
        pair = load_draft(name)
        _, tree = specjax.draft(pair, *prefilled(pair, [prompt]), specjax.Shape.chain(len(logits)))
        np.testing.assert_allclose(logits, tree.logits[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3-deepspec", "dspark-deepspec"])
def test_the_held_out_figure_counts_the_authors_rounds(name):
    wanted = expected(draft_path(name))
    options = {"drafts": wanted["draft_tokens_per_step"], "max_length": 160, "anchors": 48}
    trainer, params = trainer_of(target_of(name), draft_path(name), **options)
    texts = [Conversation(np.array(c["prompt_ids"] + c["output_ids"]), len(c["prompt_ids"])) for c in wanted["cases"]]
    rounds = replay(trainer, params, Packed(texts, 160))
    passes = sum(len(case["rounds"]) for case in wanted["cases"])
    assert rounds.tokens_a_pass == pytest.approx(sum(len(case["output_ids"]) - 1 for case in wanted["cases"]) / passes)
    if "dspark" in name:
        odds = load_file(draft_path(name) + "/first_round.safetensors")["confidence_logits"]
        np.testing.assert_allclose(rounds.odds[0], odds, atol=1e-4)


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    """Saves a variant beside a random target. Returns both folders, and the loss of its tensors in float64."""
    folder, weights = tmp_path_factory.mktemp("variants"), draw(model_shapes(TARGET))
    target_path, target = save(folder / "target", TARGET, weights), direct.Direct(TARGET, weights)

    def make(name):
        config, shapes, taps, options = json.loads(json.dumps((EAGLES | BLOCKS)[name]))
        config.get("dflash_config", {})["block_size"] = STEPS + 1
        tensors = draw(shapes, seed=1) | ({"d2t": D2T} if config.get("draft_vocab_size") else {})

        def loss(nudge=None):
            draft = direct.Direct(config, {k: np.float64(x) + (nudge or {}).get(k, 0) for k, x in tensors.items()})
            return direct_loss(draft, target, name in EAGLES, taps, options)

        return target_path, save(folder / name, config, tensors), loss

    return make


def direct_loss(draft, target, eagle, taps, options):
    """The recipes as the papers give them, one root at a time."""
    ids, total, weight = draft.borrow(target), 0, 0
    for tokens, prompt, _ in TEXTS:
        streams, text = target.streams(tokens), tokens.tolist()
        probs = np.exp(log_softmax(target.linear("lm_head", streams[-1])[:, ids], 1))
        for root in range(prompt, len(text) - 1):
            seen, steps, memory = [streams[tap][:root] for tap in taps], min(STEPS, len(text) - 1 - root), 0
            if eagle:
                rows = direct.eagle(draft, Forced(text[root + 1 :]), text[: root + 1], steps, seen, **options)
            else:
                rows = direct.block_hidden(draft, text[: root + 1], seen, drafts=STEPS, mask=MASK, **options)
            for k, row in enumerate(rows[:steps]):
                p, label, share = probs[root + k], text[root + k + 1], 0.8**k if eagle else np.exp(-k / 4)
                if eagle:
                    loss = -(p * log_softmax(row)).sum() * (label in ids)
                else:
                    logits, odds, memory = direct.block_step(draft, row, text[root + k], memory)
                    loss, distance = -log_softmax(logits)[label], np.abs(np.exp(log_softmax(logits)) - p).sum()
                    if "markov_head.markov_w1.weight" in draft.w:
                        loss = 0.1 * loss + 0.9 * distance
                    if odds is not None:
                        loss -= (1 - distance / 2) * np.log(expit(odds)) + distance / 2 * np.log(expit(-odds))
                total, weight = total + share * loss, weight + share
    return total / weight


class Forced:
    """Stands in for a drafter's ids, and answers every pick with the next true token."""

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    def __getitem__(self, _):
        return next(self.tokens)


def gradient_of(target, draft, **options):
    trainer, params = trainer_of(target, draft, drafts=STEPS, **options)
    return jax.device_get(trainer.gradient(params, *Packed(TEXTS, 24).batch(0, 2, 14)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["speculators-every-norm", "zlab-last-tap-window", "rnn-calibrated"])
def test_loss_and_gradient_match_a_direct_computation(name, variant, monkeypatch):
    # In several blocks of anchors, with padding, and a row at a time.
    monkeypatch.setattr(losses, "MAX_LOGITS", 700)
    monkeypatch.setattr(attention, "MAX_SCORES", 1200)
    target, draft, direct_loss = variant(name)
    loss, gradient = gradient_of(target, draft, micro_batch_size=1)
    assert loss == pytest.approx(direct_loss(), rel=1e-5)
    assert all(x.any() for x in gradient.values())
    # The confidence head's target passes no gradient, so only that head's own is a slope of the whole loss.
    names = [n for n in gradient if "confidence" in n] or list(gradient)
    direction = {n: 1e-5 * np.float64(x) for n, x in draw({n: gradient[n].shape for n in names}, seed=2).items()}
    slope = (direct_loss(direction) - direct_loss({n: -x for n, x in direction.items()})) / 2
    assert sum((gradient[n] * direction[n]).sum() for n in names) == pytest.approx(slope, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dp", "tp"), [("gated-causal", 2, 2), ("specforge-shared-head-reduced", 1, 4)])
def test_a_mesh_gives_one_devices_loss_and_gradient(name, dp, tp, variant):
    target, draft, direct_loss = variant(name)
    _, wanted = gradient_of(target, draft)
    with jax.set_mesh(specjax.make_mesh(dp=dp, tp=tp)):
        loss, gradient = gradient_of(target, draft, dp_size=dp, tp_size=tp)
    assert loss == pytest.approx(direct_loss(), rel=1e-5)
    for key, x in wanted.items():
        np.testing.assert_allclose(gradient[key], x, atol=1e-4 * np.abs(x).max(), err_msg=key)


@pytest.mark.slow
def test_bfloat16_computes_a_float32_gradient(variant):
    target, draft, direct_loss = variant("gated-causal")
    (loss, gradient), (_, wanted) = gradient_of(target, draft, dtype="bfloat16"), gradient_of(target, draft)
    assert loss == pytest.approx(direct_loss(), rel=0.02)
    for key, x in wanted.items():
        assert gradient[key].dtype == np.float32
        assert 0 < np.linalg.norm(gradient[key] - x) < 0.3 * np.linalg.norm(x), key


def test_causal_attention_in_blocks(monkeypatch):
    monkeypatch.setattr(attention, "MAX_SCORES", 170)
    q, k, v = (np.float32(np.random.RandomState(i).normal(size=(1, 11, h, 8))) for i, h in enumerate((4, 2, 2)))
    starts = np.array([[0] * 4 + [4] * 7])
    seen = np.tri(11) * (np.arange(11) >= starts.T)
    weights = np.exp(np.einsum("qhd,khd->hqk", q[0], k[0].repeat(2, 1)) / 8**0.5) * seen
    wanted = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v[0].repeat(2, 1))
    itself = {"own": (k[:, :, None], v[:, :, None]), "own_mask": np.ones((1, 11, 1, 1), bool)}
    queries = attention.Queries(q=q[:, :, None], starts=starts[..., None], ends=np.arange(11)[None], **itself)
    np.testing.assert_allclose(jax.jit(attention.attend)(queries, (k, v), 8**-0.5)[0, :, 0], wanted, atol=1e-5)
