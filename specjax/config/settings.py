"""Every setting, once: a keyword of `Engine`, a command-line flag and a key of a config file."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from specjax.config import lora_paths
from specjax.config.fields import AUTO, Checked, Form, field_type, setting
from specjax.errors import ConfigError
from specjax.limits import MAX_VERSION_LENGTH

__all__ = ["ALGORITHMS", "MAX_NODES", "Checked", "Settings", "field_type", "setting"]

MAX_NODES = 256  # in a tree, counting the root
ALGORITHMS = (
    *("NONE", "NGRAM", "STANDALONE", "PARD"),
    *("EAGLE", "EAGLE3", "PEAGLE", "NEXTN", "FROZEN_KV_MTP"),
    *("DFLASH", "DSPARK", "DFLASH2", "JETSPEC", "DOMINO"),
)
# How the names of a draft model's settings start, and which of them an MTP layer takes too.
_OF_A_DRAFT = ("speculative_draft_", "speculative_token_map", "speculative_dflash", "speculative_dspark")
_ALSO_OF_MTP = (
    "speculative_draft_model_path", "speculative_draft_tp_size", "speculative_token_map",
    "speculative_draft_model_quantization", "speculative_draft_kv_cache_dtype",
)  # fmt: skip
# The first three quantise a 16-bit checkpoint as it loads. The others only confirm a quantised one's format.
_QUANTIZATIONS = ("fp8", "int8", "int4", "compressed-tensors", "modelopt", "awq", "gptq", "mxfp4", "unquant")
_CACHE_DTYPES = ("auto", "fp8", "bfloat16", "float16")
_ASKS_NOTHING = {"speculative_draft_model_quantization": "unquant", "speculative_draft_kv_cache_dtype": "auto"}


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    model_path: str = setting("", "the target: a Hub id or a folder", "--model")
    tokenizer_path: str | None = setting(None, "the tokenizer, if not the target's", "--tokenizer")
    revision: str | None = setting(None, "the target's branch, tag or commit on the Hub")
    download_dir: str | None = setting(None, "where files from the Hub are kept (default: the Hub's own cache)")
    model_family: str | None = setting(
        None, "a model family of your own, as module:name; the module is imported", names_code=True
    )
    json_model_override_args: str | None = setting(
        None, "values that replace those in the target's config.json", "--hf-overrides", form=Form.JSON
    )
    chat_template: str | None = setting(None, "a Jinja file to use in place of the tokenizer's chat template")
    dtype: str = setting(
        "auto", "of weights and caches; auto is float32 on a CPU, else bfloat16",
        choices=("auto", "bfloat16", "float16", "float32"),
    )  # fmt: skip
    quantization: str | None = setting(
        None, "fp8, int8 or int4 quantises a 16-bit target as it loads; a quantised one needs no setting",
        choices=_QUANTIZATIONS,
    )  # fmt: skip
    disable_fp8_activations: bool = setting(
        False, "never round activations for a product with FP8 weights: more exact, and slower for many rows"
    )
    kv_cache_dtype: str = setting("auto", "auto is that of dtype; fp8 halves a 16-bit cache", choices=_CACHE_DTYPES)
    load_format: str = setting(
        "auto", "dummy: random weights, for timing a config; safetensors is taken as auto",
        choices=("auto", "dummy"), as_default=("hf", "safetensors", "fastsafetensors", "instanttensor"),
    )  # fmt: skip
    kernels: str = setting(
        "auto", "auto: Pallas where it runs; pallas: fail otherwise; portable: not Hopper's own; "
        "interpret: the TPU kernels, on any machine",
        choices=("auto", "pallas", "portable", "reference", "interpret"),
    )  # fmt: skip
    context_length: int | None = setting(
        None, "the most tokens in a request, prompt and output, as in 8192, 32k or auto (default: the model's)",
        "--max-model-len", low=2, form=Form.TOKENS_OR_AUTO,
    )  # fmt: skip
    fit_context_length: bool = setting(False, "shorten the context to the longest that fits in memory")
    mem_fraction_static: float | None = setting(
        None, "the share of device memory for weights and KV cache (default: what the steps leave)",
        "--mem-fraction", "--gpu-memory-utilization", low=0.01, high=1,
    )  # fmt: skip
    max_total_tokens: int | None = setting(None, "tokens in the KV cache (default: what fits)", low=2, form=Form.TOKENS)
    max_running_requests: int | None = setting(
        None,
        "the largest batch (default: 256; 48 with under 16 GiB beside the weights; 8 on a CPU)",
        "--max-num-seqs",
        high=1024,
    )
    chunked_prefill_size: int | None = setting(
        None, "prompt tokens in one step (default: 2048, or 128 on a CPU)",
        "--max-num-batched-tokens", high=2**16, form=Form.TOKENS,
    )  # fmt: skip
    page_size: int | None = setting(
        None,
        "tokens in a page (default: 64, 16 on a CPU, 128 on a TPU, 1024 for recurrent models)",
        "--block-size",
        high=4096,
    )
    random_seed: int | None = setting(None, "seeds the requests that bring no seed", "--seed", low=0, high=2**64)
    max_images: int | None = setting(
        None, "images in a request; 0 serves a vision model for text alone (default: 32)", low=0, high=1024
    )
    max_image_tokens: int | None = setting(
        None, "tokens of one image, to which a larger one is scaled down (default: 4096, or 1024 on a CPU)", high=2**14
    )

    lora_paths: str | tuple[str, ...] | None = setting(
        None, "PEFT's LoRA adapters, each as NAME=PATH, PATH or JSON, which a request picks by name", "--lora-modules",
        form=Form.SEVERAL,
    )  # fmt: skip
    enable_lora: bool | None = setting(None, "implied by --lora-paths, which it needs")
    weight_version: str = setting("0", "the weights' name in replies, until they are updated (default: 0)")

    disable_radix_cache: bool = setting(False, "turn the prefix cache off")
    disable_logit_features: bool = setting(
        False, "start sooner, and refuse penalties, logit bias, minimum lengths, logprobs and grammars"
    )
    enable_return_hidden_states: bool = setting(False, "let requests ask for the target's final hidden states")
    return_original_logprob: bool = setting(
        False, "logprobs of the model's raw logits, unless a request says otherwise"
    )
    max_queued_requests: int = setting(4096, "waiting requests, past which new ones are refused (default: 4096)", low=0)
    watchdog_timeout: float = setting(300.0, "seconds that a step may take before it fails (default: 300)", low=0.1)
    log_interval: float = setting(10.0, "seconds between lines on throughput; 0 for none (default: 10)", low=0)

    tp_size: int = setting(1, "devices that share each weight (default: 1)", "--tp", "--tensor-parallel-size")
    dp_size: int = setting(
        1, "ranks, each with its own requests and cache (default: 1)", "--dp", "--data-parallel-size"
    )
    cp_size: int = setting(1, "devices that share each request's pages (default: 1)", "--context-parallel-size")
    ep_size: int = setting(
        1, "groups of devices that share out the experts; above tp_size they span the ranks (default: 1)",
        "--ep", "--expert-parallel-size",
    )  # fmt: skip
    nnodes: int = setting(1, "hosts in the mesh (default: 1)")
    node_rank: int = setting(0, "this host's number; host 0 serves (default: 0)", low=0)
    dist_init_addr: str | None = setting(None, "HOST:PORT, where host 0 waits for the others")
    distributed: bool = setting(False, "let JAX discover the hosts, as on a TPU pod")

    speculative_algorithm: str | None = setting(
        None, "the method (default: read from the draft, or none)", "--speculative-algo", choices=ALGORITHMS
    )
    speculative_draft_model_path: str | None = setting(
        None, "the draft: a Hub id or a folder", "--speculative-draft", "--speculative-draft-model"
    )
    speculative_draft_model_revision: str | None = setting(None, "the draft's branch, tag or commit on the Hub")
    speculative_draft_model_override_args: str | None = setting(
        None, "values that replace those in the draft's config.json", "--speculative-draft-json-model-override-args",
        form=Form.JSON,
    )  # fmt: skip
    speculative_draft_model_quantization: str | None = setting(
        None, "fp8, int8 or int4 quantises the drafter alone, with its own copy of the head", choices=_QUANTIZATIONS
    )
    speculative_draft_kv_cache_dtype: str | None = setting(
        None, "of the drafter's cache (default: kv_cache_dtype)", choices=_CACHE_DTYPES
    )
    speculative_drafter: str | None = setting(
        None, "a drafter of your own, as module:name; the module is imported", names_code=True
    )
    speculative_draft_tp_size: int | None = setting(None, "1 keeps a whole draft on each device (default: tp_size)")
    speculative_num_steps: int | None = setting(None, "draft depth; pins the shape", high=MAX_NODES - 1)
    speculative_eagle_topk: int | None = setting(None, "children of a node, 1 for a chain; pins the shape", high=32)
    speculative_num_draft_tokens: int | None = setting(
        None, "nodes verified for a request, counting the root; pins the shape", low=2, high=MAX_NODES
    )
    speculative_use_rejection_sampling: bool = setting(
        False, "accept sampled chains by p/q, which keeps the distribution but not a seed's text"
    )
    speculative_token_map: str | None = setting(None, "a torch-saved list of the only ids that the draft proposes")
    speculative_dflash_block_size: int | None = setting(
        None, "a block's drafts plus one (default: the checkpoint's)", low=2, high=MAX_NODES
    )
    speculative_dspark_block_size: int | None = setting(
        None, "a block's drafts (default: the checkpoint's)", high=MAX_NODES - 1
    )
    speculative_dspark_confidence_sts_path: str | None = setting(
        None, "a JSON file of temperatures that calibrate the confidence head"
    )
    speculative_ngram_max_bfs_breadth: int | None = setting(None, "matches that NGRAM merges (default: 10)", high=32)
    speculative_ngram_max_trie_depth: int | None = setting(None, "NGRAM's longest match (default: 18)", high=64)
    speculative_graft_matches: bool = setting(
        False, "add what followed earlier matches in the request to the drafter's trees"
    )
    speculative_graft_reply_tokens: int | None = setting(
        None, "also find matches in so many tokens of finished replies, within each cache_salt",
        low=2, high=2**18, form=Form.TOKENS,
    )  # fmt: skip

    def __post_init__(self) -> None:
        self._resolve("lora_paths", lora_paths.as_texts(self.lora_paths))
        super().__post_init__()
        if not self.model_path:
            raise ConfigError("model_path is required: a Hub id or a folder")
        if self.context_length == AUTO:
            self._resolve("context_length", None)
            self._resolve("fit_context_length", True)
        for name, as_it_is in _ASKS_NOTHING.items():
            if getattr(self, name) == as_it_is and not (self.speculative_draft_model_path or self.drafts_with_mtp):
                self._resolve(name, None)
        has_adapters = bool(self.adapters)
        if self.enable_lora not in (None, has_adapters):
            raise ConfigError("enable_lora goes with lora_paths: adapters are loaded only at the start")
        check_weight_version(self.weight_version)
        if self.enable_return_hidden_states and self.disable_logit_features:
            raise ConfigError("enable_return_hidden_states cannot go with disable_logit_features")
        self._check_method()
        self._check_options_of_the_method()
        self._check_mesh()
        self._check_hosts()

    @property
    def model_overrides(self) -> dict[str, Any]:
        """What to lay over the target's `config.json`."""
        return json.loads(self.json_model_override_args or "{}")

    @property
    def draft_overrides(self) -> dict[str, Any]:
        """What to lay over the draft's `config.json`."""
        return json.loads(self.speculative_draft_model_override_args or "{}")

    @property
    def adapters(self) -> dict[str, str]:
        """The LoRA adapters' paths, by their names."""
        return lora_paths.by_name(self.lora_paths)

    @property
    def pinned(self) -> bool:
        return bool(self.speculative_num_steps or self.speculative_eagle_topk or self.speculative_num_draft_tokens)

    @property
    def block_drafts(self) -> int | None:
        """A block drafter's drafts, from either flag. DFlash's size counts the root too."""
        if self.speculative_dspark_block_size:
            return self.speculative_dspark_block_size
        return self.speculative_dflash_block_size - 1 if self.speculative_dflash_block_size else None

    @property
    def drafts_with_mtp(self) -> bool:
        """SGLang's launch lines for MTP say NEXTN, or EAGLE with no other draft."""
        own = self.speculative_draft_model_path in (None, self.model_path)
        return own and self.speculative_algorithm in ("NEXTN", "EAGLE")

    def check_draft_of_own(self) -> None:
        """The draft of a user's drafter only fills its parameters."""
        applies = ("speculative_draft_model_path", "speculative_draft_model_revision")
        for field in dataclasses.fields(self):
            if field.name.startswith(_OF_A_DRAFT) and field.name not in applies and getattr(self, field.name):
                raise ConfigError(f"{field.name} does not apply to a drafter of your own")

    def _check_method(self) -> None:
        algorithm = self.speculative_algorithm
        draft = self.speculative_draft_model_path
        if self.speculative_drafter and algorithm:
            raise ConfigError("speculative_drafter takes no speculative_algorithm")
        if algorithm == "NEXTN" and self.drafts_with_mtp and self.speculative_draft_model_revision:
            raise ConfigError("NEXTN drafts from the target's checkpoint: leave out speculative_draft_model_revision")
        if not draft and algorithm not in (None, "NONE", "NGRAM") and not self.drafts_with_mtp:
            raise ConfigError(f"speculative_algorithm {algorithm} needs speculative_draft_model_path")
        if draft and algorithm in ("NONE", "NGRAM"):
            raise ConfigError(f"speculative_algorithm {algorithm} takes no speculative_draft_model_path")

    def _check_options_of_the_method(self) -> None:
        if self.drafts_with_mtp and self.speculative_draft_model_override_args:
            raise ConfigError(
                "speculative_draft_model_override_args does not apply to an MTP layer, which has the target's config"
            )
        given = [field.name for field in dataclasses.fields(self) if getattr(self, field.name)]
        for name in given:
            if name.startswith("speculative_ngram") and self.speculative_algorithm != "NGRAM":
                raise ConfigError(f"{name} needs speculative_algorithm NGRAM")
            has_its_draft = name in _ALSO_OF_MTP if self.drafts_with_mtp else self.speculative_draft_model_path
            if name.startswith(_OF_A_DRAFT) and not has_its_draft:
                raise ConfigError(f"{name} needs speculative_draft_model_path")
        if self.speculative_dflash_block_size and self.speculative_dflash_block_size - 1 != self.block_drafts:
            raise ConfigError("speculative_dflash_block_size must be speculative_dspark_block_size plus one")
        if self.speculative_use_rejection_sampling and self.speculative_eagle_topk not in (None, 1):
            raise ConfigError("speculative_use_rejection_sampling needs a chain: set speculative_eagle_topk to 1")
        if self.speculative_use_rejection_sampling and self.speculative_graft_matches:
            raise ConfigError("speculative_use_rejection_sampling needs a chain: leave out speculative_graft_matches")
        if self.speculative_graft_reply_tokens and not self.speculative_graft_matches:
            raise ConfigError("speculative_graft_reply_tokens needs speculative_graft_matches")

    def _check_mesh(self) -> None:
        if self.speculative_draft_tp_size not in (None, 1, self.tp_size):
            raise ConfigError(f"speculative_draft_tp_size must be 1 or tp_size ({self.tp_size})")
        if self.page_size and self.page_size % self.cp_size:
            raise ConfigError(f"page_size {self.page_size} must be a multiple of cp_size {self.cp_size}")

    def _check_hosts(self) -> None:
        if self.distributed and (self.nnodes > 1 or self.node_rank or self.dist_init_addr):
            raise ConfigError("distributed discovers the hosts: leave out nnodes, node_rank and dist_init_addr")
        if self.node_rank >= self.nnodes:
            raise ConfigError(f"node_rank {self.node_rank} must be below nnodes ({self.nnodes})")
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        if ":" in host:
            raise ConfigError(f"dist_init_addr must be a name or an IPv4 address, got {self.dist_init_addr!r}")
        is_address = host and port.isdecimal() and 0 < int(port) < 2**16
        if self.nnodes > 1 and not is_address:
            raise ConfigError(f"nnodes {self.nnodes} needs dist_init_addr as HOST:PORT, got {self.dist_init_addr!r}")


def check_weight_version(version: object) -> None:
    if not isinstance(version, str) or not 0 < len(version) <= MAX_VERSION_LENGTH:
        raise ConfigError(f"weight_version must be a string of 1 to {MAX_VERSION_LENGTH} characters")
