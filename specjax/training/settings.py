"""Every setting of a training run: a flag of `python -m specjax.train`, and a key of its config file."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from specjax.config.fields import Checked, flag_of, setting
from specjax.config.settings import MAX_NODES
from specjax.errors import ConfigError

METHODS = ("EAGLE3", "DFLASH", "DSPARK", "DFLASH2", "DOMINO", "JETSPEC")  # of which a run can design a new drafter
FINE_TUNED = ("NEXTN", "EAGLE", "PEAGLE")  # which start from a checkpoint
ARCHITECTURE = ("layers", "taps", "draft_vocab_size", "markov_rank", "mask_token_id")

# These may change when a run resumes. Files are known by their contents, not by their names.
_INCIDENTAL = (
    "model_path", "revision", "tokenizer_path", "chat_template", "data", "output", "answers", "draft_model_path",
    "draft_model_revision", "skip_long_prompts", "max_running_requests", "micro_batch_size", "dp_size", "tp_size",
    "eval_every", "checkpoint_every", "model_family", "given_answers", "keep_best", "tensorboard_dir", "export_only",
)  # fmt: skip
_OF_THE_TARGET = ("model_path", "revision", "model_family", "tokenizer_path", "chat_template", "dtype", "quantization")
_ARCHITECTURE_OF = {
    "EAGLE3": ("taps", "draft_vocab_size"),
    **dict.fromkeys(("DFLASH", "DFLASH2", "DOMINO", "JETSPEC"), ("taps", "layers", "mask_token_id")),
    "DSPARK": ("taps", "layers", "mask_token_id", "markov_rank"),
}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Checked):
    model_path: str = setting("", "the target: a Hub id or a folder")
    revision: str | None = setting(None, "the target's branch, tag or commit on the Hub")
    model_family: str | None = setting(
        None, "a model family of your own, as module:name; the module is imported", names_code=True
    )
    tokenizer_path: str | None = setting(None, "the tokenizer, if not the target's")
    chat_template: str | None = setting(None, "a Jinja file to use in place of the tokenizer's chat template")
    data: str = setting("", "prompts or token ids: JSON lines, parquet, a folder of either, or plain text")
    given_answers: bool = setting(False, "train on the data's own answers, and not on those that the target writes")
    output: str = setting("", "the run's folder, which ends as the drafter")

    method: str | None = setting(
        None, "what to train (default: that of draft_model_path)", choices=METHODS + FINE_TUNED
    )
    drafter: str | None = setting(
        None, "a drafter of your own with a loss, as module:name; the module is imported", names_code=True
    )
    draft_model_path: str | None = setting(None, "a drafter to start from: a Hub id or a folder")
    draft_model_revision: str | None = setting(None, "its branch, tag or commit on the Hub")
    drafts: int | None = setting(None, "the drafts after each root (default: the drafter's, or 7)", high=MAX_NODES - 1)
    layers: int | None = setting(None, "a block drafter's layers (default: 5)", high=64)
    taps: str | None = setting(None, "the target layers whose input is read, as in 2,18,33 (default: the recipe's)")
    draft_vocab_size: int | None = setting(None, "the most frequent tokens that EAGLE3 keeps (default: 32000)", low=32)
    markov_rank: int | None = setting(None, "the rank of DSPARK's Markov head (default: 256)")
    mask_token_id: int | None = setting(None, "fills a block (default: the mask, padding or end token)", low=0)

    max_length: int = setting(4096, "tokens in a row, into which whole conversations are packed", low=8)
    max_new_tokens: int = setting(2048, "the most tokens in an answer that the target writes", low=2)
    temperature: float = setting(0.0, "of the training answers; held-out answers are greedy", low=0, high=10)
    held_out: int = setting(64, "prompts that are set aside, to measure and calibrate on", low=0)
    skip_long_prompts: bool = setting(False, "leave out prompts that fill a row, which otherwise are an error")
    answers: str | None = setting(None, "a folder of answers that runs may share (default: inside the output)")
    max_running_requests: int | None = setting(None, "the engine's batch while it writes the answers", high=1024)

    steps: int = setting(1000, "updates of the weights; a run goes on if it is given more")
    batch_size: int = setting(8, "rows in an update")
    micro_batch_size: int | None = setting(None, "rows that run at once; gradients add up (default: dp_size)")
    anchors: int = setting(512, "answer positions that are drafted from, at each visit to a row")
    learning_rate: float = setting(6e-4, "AdamW's highest rate", low=0, high=1)
    warmup: float = setting(0.04, "the share of the steps in which the rate rises; a cosine follows", low=0, high=0.9)
    max_gradient_norm: float = setting(1.0, "gradients are clipped to this", low=1e-6)
    position_decay: float | None = setting(
        None, "each draft's weight in the loss over that of the one before (default: the recipe's)", low=0.01, high=1
    )
    seed: int = setting(0, "of the split, the answers, the first weights and the batches", low=0)
    dtype: str = setting(
        "auto", "of the computation; auto is float32 on a CPU, else bfloat16", choices=("auto", "bfloat16", "float32")
    )
    quantization: str | None = setting(
        None, "quantises a 16-bit target as it loads, as the server's flag does", choices=("fp8", "int8", "int4")
    )
    dp_size: int = setting(1, "devices that share out the rows")
    tp_size: int = setting(1, "devices that share out each layer")
    eval_every: int = setting(100, "steps between measurements on the held-out prompts")
    checkpoint_every: int = setting(100, "steps between checkpoints")
    keep_best: bool = setting(False, "also export the drafter that did best on the held-out prompts, to OUTPUT/best")
    tensorboard_dir: str | None = setting(None, "a folder in which to log the metrics for TensorBoard")
    export_only: bool = setting(False, "export the newest checkpoint of a stopped run, and train no further")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("model_path", "data", "output"):
            if not getattr(self, name):
                raise ConfigError(f"{flag_of(name)} is required")
        if self.batch_size % self.rows_at_once or self.rows_at_once % self.dp_size:
            raise ConfigError(
                f"dp_size ({self.dp_size}) must divide micro_batch_size ({self.rows_at_once}), "
                f"and that must divide batch_size ({self.batch_size})"
            )
        if self.anchors > self.max_length:
            raise ConfigError(f"anchors is {self.anchors}, but a row has only {self.max_length} tokens (max_length)")
        if self.draft_model_revision and not self.draft_model_path:
            raise ConfigError("draft_model_revision needs draft_model_path")
        if self.keep_best and not self.held_out:
            raise ConfigError("keep_best needs held_out prompts to measure on")
        self._check_method()
        self._check_architecture()

    def _check_method(self) -> None:
        if self.drafter and self.method:
            raise ConfigError("a drafter of your own takes no method")
        if self.drafter or self.draft_model_path or self.method == "NEXTN":
            return
        if not self.method:
            raise ConfigError(
                f"set method to one of {', '.join(METHODS)} or NEXTN, start from a draft_model_path, or name a drafter"
            )
        if self.method not in METHODS:
            raise ConfigError(f"{self.method} can only be fine-tuned: give the drafter as draft_model_path")

    def _check_architecture(self) -> None:
        given = [name for name in ARCHITECTURE if getattr(self, name) is not None]
        for name in given:
            if self.draft_model_path:
                raise ConfigError(f"{name} is fixed by the drafter in draft_model_path: leave it out")
            if name not in _ARCHITECTURE_OF.get(str(self.method), ()):
                raise ConfigError(f"{name} does not apply to {self.method or 'a drafter of your own'}")
        if self.taps is not None and not all(part.strip().isdecimal() for part in self.taps.split(",")):
            raise ConfigError(f"taps must be layer numbers with commas between them, got {self.taps!r}")

    @property
    def rows_at_once(self) -> int:
        return self.micro_batch_size or self.dp_size

    @property
    def tap_list(self) -> list[int]:
        return sorted(map(int, self.taps.split(","))) if self.taps else []

    def identity(self) -> dict[str, Any]:
        """The settings that make one run another."""
        values = {name: value for name, value in dataclasses.asdict(self).items() if name not in _INCIDENTAL}
        return values | {"drafter": self.drafter and self.drafter.rpartition(":")[2]}  # its module may move

    def defaults(self) -> dict[str, Any]:
        """What stored runs that lack a setting ran with. So a new setting's default must leave training as it was."""
        return {field.name: field.default for field in dataclasses.fields(self)}

    def target(self) -> dict[str, Any]:
        """The keywords of `Engine` that say which model it is."""
        return {name: getattr(self, name) for name in _OF_THE_TARGET}
