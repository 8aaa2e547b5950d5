"""`specjax.train_drafter`: a drafter with a loss of its own, given answers, and a target that is in memory."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file
from scipy.special import log_softmax

import specjax
from specjax import ConfigError, Shape, loading
from specjax.config.settings import Settings
from specjax.engine.runner.updates import Update
from specjax.train import parse
from specjax.training.folder import RunFolder
from specjax.training.loop import train
from specjax.training.step import Trainer
from tests.support.conformance import EOS, QWEN, draft_path, expected, outputs_of, prompts_of
from tests.support.marks import exhaustive
from tests.support.rounds import run_rounds

RECORDS = [{"input_ids": a, "output_ids": b} for a, b in zip(prompts_of(QWEN), outputs_of(QWEN), strict=True)]
SMALL = {"max_length": 160, "batch_size": 2, "micro_batch_size": 2, "anchors": 160, "learning_rate": 0.01}


class Heads(specjax.Drafter):
    """Two linear maps under the target's head. They are named `model`, which checkpoints drop from a name."""

    taps = (-1,)

    def __init__(self, target):
        self.head, self.hidden = target.head, target.config.hidden_size
        self.model = nnx.List([nnx.Linear(self.hidden, self.hidden, rngs=nnx.Rngs(seed)) for seed in range(2)])

    def logits(self, feature):
        return self.head(jnp.stack([linear(feature) for linear in self.model], -2).astype(feature.dtype))

    def loss(self, examples):
        logits = self.logits(examples.at(examples.features, -1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples.labels), logits.argmax(-1)

    def shapes(self):
        return (Shape.chain(2),)

    def init(self, pool):
        return jnp.zeros((pool.slots, self.hidden))

    def observe(self, state, run):
        newest = run.features[jnp.arange(len(run.counts)), run.counts - 1]
        return state.at[jnp.where(run.ends, run.slots, len(state))].set(newest, mode="drop")

    def propose(self, state, context, shape):
        best = context.rank(self.logits(state[context.slots]), jnp.arange(1, 3), 1)
        return specjax.Tree.chain(context.root, best.tokens[..., 0], best.logprobs[..., 0]), state


@pytest.fixture(scope="module")
def pair():
    return specjax.load(QWEN)


def run(folder, pair, **options):
    options = {"data": RECORDS, "drafter": Heads, "steps": 6, "held_out": 1} | SMALL | options
    return specjax.train_drafter(QWEN, output=folder, pair=pair, **options)


def losses_in(folder):
    return [record["loss"] for record in RunFolder(folder).metrics()]


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def trained(pair, tmp_path_factory):
    return run(tmp_path_factory.mktemp("heads") / "out", pair)


@pytest.mark.slow
def test_the_loss_is_the_weighted_mean_over_the_answers_roots(pair, tmp_path):
    """Of a conversation with two answers, against NumPy on features from a pass without a cache."""
    tokens = np.array(prompts_of(QWEN)[0] + outputs_of(QWEN)[0])[:40]
    in_answer = np.isin(np.arange(40), [*range(10, 16), *range(25, 37)])
    run(tmp_path / "out", pair, data=[{"input_ids": tokens, "loss_mask": in_answer}], held_out=0)

    features = np.asarray(pair.target.norm(pair.target.read(jnp.asarray(tokens)).streams[-1]))
    logprobs = log_softmax(np.asarray(Heads(pair.target).logits(features), float), -1)
    drafts = [(root, k) for root in range(37) for k in range(2) if in_answer[root : root + k + 2].all()]
    each = [-logprobs[root - 1, k, tokens[root + k + 1]] for root, k in drafts]
    assert losses_in(tmp_path / "out")[0] == pytest.approx(np.average(each, weights=[0.8**k for _, k in drafts]), 1e-4)


@pytest.mark.slow
def test_an_export_serves_with_the_held_out_tokens_a_pass(pair, tmp_path):
    # The held-out prompt differs from a training prompt in one token only, so that some of its drafts are accepted.
    prompt, answer = prompts_of(QWEN)[0], outputs_of(QWEN)[0]
    data = [RECORDS[0], {"input_ids": [prompt[0] + 1, *prompt[1:]], "output_ids": answer}]
    trained = run(tmp_path / "out", pair, data=data, steps=40)
    served = specjax.load(QWEN, drafter=Heads, speculative_draft_model_path=trained.folder)
    (output,), (rounds,), _ = run_rounds(served, [prompt], Shape.chain(2), max_new_tokens=96, stop_token_ids=[EOS])
    assert output == answer
    assert trained.tokens_a_pass == pytest.approx((len(output) - 1) / len(rounds))
    assert trained.tokens_a_pass > 2

    untrained = loading.load_all(Settings(model_path=QWEN), Heads)
    updated = Update(untrained, target=None, drafter=trained.folder).apply()
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(own.drafter)) for own in (updated, served)))


@pytest.mark.slow
def test_a_stopped_run_is_exported_resumed_and_given_more_steps(trained, pair, tmp_path, monkeypatch):
    out, step, calls = tmp_path / "out", Trainer.step, iter(range(4))

    def stopping(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", stopping)
        with pytest.raises(KeyboardInterrupt):
            run(out, pair, checkpoint_every=3, eval_every=3)
        exported = run(out, pair, export_only=True, steps=np.int64(1000), keep_best=True)
    assert exported.tokens_a_pass == RunFolder(out).metrics()[2]["tokens_a_pass"]
    assert weights_in(out) == weights_in(out / "best") != weights_in(trained.folder)

    run(out, pair)
    assert weights_in(out) == weights_in(trained.folder)
    run(out, pair, steps=40)
    assert losses_in(out)[:6] == losses_in(trained.folder)
    assert len(losses_in(out)) == 40 and losses_in(out)[-1] < losses_in(out)[5] / 2
    with pytest.raises(ConfigError, match="whose steps is 40 and not 6"):
        run(out, pair)


@pytest.mark.slow
def test_the_best_drafter_is_kept_and_tensorboard_has_the_metrics(trained, pair, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    figures = iter([1.2, 1.5, 1.1, 1.4, 1.4])  # at steps 1, 2, 3, and 6 twice
    real = specjax.training.loop.replay
    seen = []

    def replay(trainer, params, held):
        seen.append(jax.device_get(jax.tree.map(jnp.copy, params)))
        tenths = round(10 * next(figures, 1.0))
        return real(trainer, params, held)._replace(accepted=np.arange(10) < tenths - 10, following=np.full(10, 9))

    monkeypatch.setattr(specjax.training.loop, "replay", replay)
    out = run(tmp_path / "out", pair, eval_every=1, keep_best=True, tensorboard_dir=tmp_path / "board").folder
    assert expected(out / "best", "held_out.json") == {"step": 2, "tokens_a_pass": 1.5}
    np.testing.assert_equal(load_file(out / "best" / "model.safetensors"), seen[1])
    assert weights_in(out) == weights_in(trained.folder)

    (file,) = (tmp_path / "board").iterdir()
    raw, shown = file.read_bytes(), {}
    while raw:  # each record is its length, a checksum, an event and a checksum
        size = int.from_bytes(raw[:8], "little")
        event, raw = events.Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        shown |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [shown["train/loss", step] for step in range(1, 7)] == pytest.approx(losses_in(out))
    assert shown["held_out/tokens_a_pass", 2] == 1.5


@pytest.mark.slow
def test_the_command_trains_a_named_drafter_from_an_export(trained, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    options = SMALL | {"model_path": QWEN, "data": tmp_path / "data.jsonl", "output": tmp_path / "out", "steps": 1}
    options |= {"drafter": f"{__name__}:Heads", "draft_model_path": trained.folder, "learning_rate": 0, "held_out": 1}
    again = train(parse([f"--{name.replace('_', '-')}={value}" for name, value in options.items()]))
    assert weights_in(again.folder) == weights_in(trained.folder)
    assert again.tokens_a_pass == trained.tokens_a_pass


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"dp": 2, "tp": 2}, exhaustive({"dp": 2}), exhaustive({"tp": 2})], ids=str)
def test_a_pair_on_a_mesh_gives_one_devices_losses(mesh, trained, tmp_path):
    with jax.set_mesh(specjax.make_mesh(**mesh)):
        spread = specjax.load(QWEN)
    assert losses_in(run(tmp_path / "out", spread).folder) == pytest.approx(losses_in(trained.folder), rel=1e-3)


@pytest.mark.slow
def test_a_loop_that_refreshes_a_drafter_reads_the_weights_in_memory_and_compiles_once(pair, tmp_path, caplog):
    options = {"drafter": None, "held_out": 0, "steps": 1, "anchors": 16}
    first = run(tmp_path / "first", pair, method="EAGLE3", drafts=2, **options)
    assert first.tokens_a_pass is None
    on_disk = run(tmp_path / "disk", None, method="EAGLE3", drafts=2, **options)
    assert losses_in(first.folder) == losses_in(on_disk.folder)

    options |= {"draft_model_path": first.folder, "drafts": 2}
    changed = jax.tree.map(lambda x: jnp.roll(x, 1), pair)
    with jax.log_compiles():
        same = run(tmp_path / "same", pair, **options)
        caplog.clear()
        other = run(tmp_path / "other", changed, **options)
        jax.jit(lambda x: x)(0)
    assert caplog.text.count("Compiling") == 1  # that of the last line
    assert losses_in(other.folder) != pytest.approx(losses_in(same.folder), rel=0.01)
    with pytest.raises(ConfigError, match="a different run, whose target is"):
        run(tmp_path / "same", changed, **options)


class Lossless(specjax.Drafter):
    def shapes(self):
        return (Shape.chain(2),)


class Fixed(Lossless):
    loss = Heads.loss


class Summed(Heads):
    def loss(self, examples):
        return super().loss(examples)[0].mean()


class Dropping(Heads):
    def __init__(self, target):
        super().__init__(target)
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafter": Lossless}, r"Lossless must be a specjax.Drafter that defines loss\(\)"),
        ({"drafter": Fixed}, "Fixed has no nnx.Param"),
        ({"drafter": Dropping}, "Dropping holds random keys"),
        pytest.param({"drafter": Summed}, r"Summed.loss must return .* \[2, 160, 2\]", marks=pytest.mark.slow),
        ({"method": "EAGLE3"}, "takes no method"),
        ({"taps": "1"}, "taps does not apply to a drafter of your own"),
        ({"draft_model_path": draft_path("dflash-zlab")}, "was not trained as a drafter of your own"),
        ({"data": [{"input_ids": [1, 2]}]}, r"data\[0\]: a pair's target writes no answers"),
        ({"data": RECORDS[0]}, "data must be a path or a list of records"),
        ({"tp_size": 2}, "tp_size is 2, but the pair's target is loaded already"),
        ({"stpes": 2}, "unknown setting stpes; did you mean steps"),
    ],
)
def test_a_bad_call_is_named(options, message, pair, tmp_path):
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "out", pair, **options)


@pytest.mark.slow
def test_an_export_fills_only_the_drafter_that_it_fits(trained, tmp_path):
    class Longer(Heads):
        def __init__(self, target):
            super().__init__(target)
            self.gain = nnx.Param(jnp.ones(()))

    later = shutil.copytree(trained.folder, tmp_path / "later")
    (later / "config.json").write_text('{"specjax_drafter": "Heads", "specjax_format_version": 2}')
    for options, message in (
        ({}, "holds the weights of Heads, a drafter from outside specjax"),
        ({"drafter": Longer}, "tensor gain is missing"),
        ({"drafter": Heads, "speculative_draft_model_quantization": "int8"}, "does not apply to a drafter of your"),
        ({"drafter": Heads, "speculative_draft_model_path": later}, "has specjax_format_version 2"),
    ):
        with pytest.raises(ConfigError, match=message):
            specjax.load(QWEN, **{"speculative_draft_model_path": trained.folder} | options)
