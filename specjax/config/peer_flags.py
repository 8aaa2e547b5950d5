"""The one table of SGLang's and vLLM's flags that are no setting here.

A flag that can change a reply, or who may see it, is translated or refused by name. Only one that cannot may just warn.
"""

import enum
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specjax.config.fields import json_object, read_as
from specjax.errors import ConfigError

log = logging.getLogger(__name__)


class Effect(enum.Enum):
    TRANSLATED = enum.auto()  # into settings, by `translate`
    ALWAYS_ON = enum.auto()
    WARNS = enum.auto()
    REFUSED = enum.auto()


@dataclass(frozen=True)
class Rule:
    """What becomes of some flags. They are listed with spaces between them, by what follows them on a command line."""

    effect: Effect
    reason: str = ""
    switches: str = ""
    valued: str = ""
    objects: str = ""  # a JSON object, whose keys may also be given one by one as `--flag.key`
    prefixes: str = ""  # every flag that starts so, with a value, a row of numbers or nothing
    accepts: tuple[str | int, ...] = ()  # values that are not refused, as they ask for what the engine does anyway
    harmless_keys: tuple[str, ...] = ()  # keys of a refused object that only warn

    @property
    def flags(self) -> list[str]:
        return [*self.switches.split(), *self.valued.split(), *self.objects.split()]

    @property
    def refuses_every_value(self) -> bool:
        return self.effect is Effect.REFUSED and not self.accepts and not self.harmless_keys


_TRANSLATED = Rule(
    Effect.TRANSLATED,
    switches="""--enable-prefix-caching --no-enable-prefix-caching --enable-expert-parallel --enable-dp-attention
        --language-model-only --disable-multimodal --enable-log-requests --no-enable-log-requests
        --disable-log-requests --disable-log-stats --enable-trace""",
    valued="--master-addr --master-port --attn-dp-size",
    objects="--speculative-config --limit-mm-per-prompt --limit-mm-data-per-request",
)

_ALWAYS_ON = Rule(
    Effect.ALWAYS_ON,
    switches="""--enable-metrics --enable-auto-tool-choice --enable-chunked-prefill --enable-cache-report
        --enable-prompt-tokens-details --enable-multimodal --speculative-adaptive --enable-request-id-headers""",
)

_WARNING = (
    Rule(Effect.WARNS, "host 0 serves, and no other does", switches="--headless"),
    Rule(
        Effect.WARNS,
        "nothing from a checkpoint is ever executed",
        switches="--trust-remote-code",
        valued="--code-revision",
    ),
    Rule(
        Effect.WARNS,
        "XLA compiles every step at the start",
        switches="""--disable-cuda-graph --disable-cuda-graph-padding --disable-piecewise-cuda-graph
            --disable-prefill-cuda-graph --disable-decode-cuda-graph --enforce-eager --enable-torch-compile
            --skip-server-warmup""",
        valued="""--cuda-graph-max-bs --max-cudagraph-capture-size --torch-compile-max-bs --optimization-level
            --performance-mode""",
        objects="--compilation-config",
        prefixes="--cuda-graph- --cudagraph-",
    ),
    Rule(
        Effect.WARNS,
        "--kernels picks the kernels",
        switches="""--enable-flashinfer-autotune --no-enable-flashinfer-autotune --disable-flashinfer-autotune
            --disable-cascade-attn --disable-shared-experts-fusion --enable-fused-qk-norm-rope""",
        valued="""--attention-backend --prefill-attention-backend --decode-attention-backend --sampling-backend
            --speculative-attention-mode --speculative-draft-attention-backend --mm-attention-backend
            --mm-encoder-attn-backend --moe-backend --moe-runner-backend --speculative-moe-runner-backend
            --linear-backend --fp8-gemm-backend --fp4-gemm-backend --mamba-backend --gdn-prefill-backend
            --linear-attn-backend --linear-attn-prefill-backend --linear-attn-decode-backend""",
        objects="--kernel-config",
    ),
    Rule(
        Effect.WARNS,
        "the mesh's sizes decide how devices share the work, and XLA how they talk",
        switches="""--disable-custom-all-reduce --enable-flashinfer-allreduce-fusion --enable-aiter-allreduce-fusion
            --enable-symm-mem --enable-torch-symm-mem --enable-nccl-nvls --enable-p2p-check --enable-dp-lm-head
            --enable-eplb --enable-ep-weight-filter --enable-dbo --enable-two-batch-overlap
            --enable-single-batch-overlap --mm-enable-dp-encoder""",
        valued="""--distributed-executor-backend --all2all-backend --moe-a2a-backend --speculative-moe-a2a-backend
            --flashinfer-allreduce-fusion-backend --deepep-mode --deepep-config --ep-num-redundant-experts
            --ep-dispatch-algorithm --moe-dense-tp-size --mm-encoder-tp-mode --load-balance-method --dist-timeout
            --nccl-port""",
        objects="--eplb-config",
    ),
    Rule(
        Effect.WARNS,
        "there is one scheduler, and --chunked-prefill-size sets its chunks",
        switches="""--async-scheduling --no-async-scheduling --disable-overlap-schedule --enable-mixed-chunk
            --no-enable-chunked-prefill --disable-chunked-mm-input --sleep-on-idle""",
        valued="""--schedule-policy --scheduling-policy --schedule-conservativeness --scheduler-recv-interval
            --num-continuous-decode-steps --max-prefill-tokens --long-prefill-token-threshold""",
    ),
    Rule(
        Effect.WARNS,
        "the cache stays on the device, and --max-total-tokens and --page-size shape it",
        switches="""--disable-hybrid-kv-cache-manager --no-disable-hybrid-kv-cache-manager --disable-hybrid-swa-memory
            --disable-chunked-prefix-cache --enable-hierarchical-cache""",
        valued="""--swap-space --swa-full-tokens-ratio --radix-eviction-policy --prefix-caching-hash-algo
            --mamba-scheduler-strategy --mamba-radix-cache-strategy --mamba-cache-mode --mamba-block-size
            --mamba-track-interval --mamba-full-memory-ratio --max-mamba-cache-size""",
        prefixes="--hicache-",
    ),
    Rule(
        Effect.WARNS,
        "one process reads the weights, text and images",
        switches="--weight-loader-disable-mmap --weight-loader-prefetch-checkpoints --skip-mm-profiling",
        valued="""--tokenizer-worker-num --detokenizer-worker-num --api-server-count --safetensors-load-strategy
            --mm-processor-cache-gb --mm-processor-cache-type""",
        objects="--model-loader-extra-config",
    ),
    Rule(
        Effect.WARNS,
        "NGRAM ranks every match within a request",
        valued="--speculative-ngram-min-bfs-breadth --speculative-ngram-match-type --speculative-ngram-capacity",
    ),
    Rule(
        Effect.WARNS,
        "every adapter stays on the device, and any may share a batch",
        switches="--fully-sharded-loras --enable-lora-overlap-loading",
        valued="""--max-lora-rank --max-loras-per-batch --max-loras --max-loaded-loras --max-cpu-loras
            --lora-eviction-policy --lora-backend --max-lora-chunk-size --lora-extra-vocab-size""",
    ),
    Rule(Effect.WARNS, "llguidance runs every grammar", valued="--grammar-backend --guided-decoding-backend"),
    Rule(Effect.WARNS, "a stream gets each step's tokens as they come", valued="--stream-interval"),
    Rule(Effect.WARNS, "--log-interval paces the lines on throughput, in seconds", valued="--decode-log-interval"),
    Rule(Effect.WARNS, "--log-requests logs outputs with their prompts", switches="--enable-log-outputs"),
    Rule(Effect.WARNS, "probes and /metrics are logged only at debug", valued="--disable-access-log-for-endpoints"),
    Rule(Effect.WARNS, "every trace has the queue, prefill and decoding", valued="--collect-detailed-traces"),
)

_FROM_THE_MODEL = "chat takes its defaults from the model's generation_config.json"
_REFUSING = (
    Rule(
        Effect.REFUSED, "a convolution's state has the weights' dtype", valued="--mamba-cache-dtype", accepts=("auto",)
    ),
    Rule(
        Effect.REFUSED,
        "recurrent state is kept in float32",
        valued="--mamba-ssm-dtype --mamba-ssm-cache-dtype",
        accepts=("auto", "float32"),
    ),
    Rule(
        Effect.REFUSED,
        "--kernels picks the kernels, which compute in --dtype",
        objects="--attention-config",
        harmless_keys=("backend", "flash_attn_version", "mla_prefill_backend", "use_trtllm_attention"),
    ),
    Rule(
        Effect.REFUSED,
        "llguidance runs every grammar, with no options",
        objects="--structured-outputs-config",
        harmless_keys=("backend",),
    ),
    Rule(
        Effect.REFUSED,
        "a checkpoint is read in Hugging Face's layout",
        valued="--tokenizer-mode --config-format",
        accepts=("auto", "hf"),
    ),
    Rule(
        Effect.REFUSED,
        "the draft is loaded as the target is",
        valued="--speculative-draft-load-format",
        accepts=("auto", "safetensors"),
    ),
    Rule(
        Effect.REFUSED,
        "the tokenizer is the target's, or that of --tokenizer-path",
        switches="--skip-tokenizer-init",
        valued="--tokenizer-revision",
    ),
    Rule(
        Effect.REFUSED, "change the config with --hf-overrides", valued="--rope-scaling --rope-theta --hf-config-path"
    ),
    Rule(Effect.REFUSED, "set HF_TOKEN in the environment", valued="--hf-token"),
    Rule(
        Effect.REFUSED,
        "an adapter changes all the modules that it has factors for",
        valued="--lora-target-modules",
        accepts=("all",),
    ),
    Rule(Effect.REFUSED, "an adapter is kept in --dtype", valued="--lora-dtype", accepts=("auto",)),
    Rule(Effect.REFUSED, "a request names its adapter", valued="--default-mm-loras"),
    Rule(
        Effect.REFUSED,
        "there is no pipeline parallelism; use --tp-size or --ep-size",
        valued="--pp-size --pipeline-parallel-size",
        accepts=(1,),
    ),
    Rule(
        Effect.REFUSED,
        "--cp-size shares out a request's pages, over devices of its own",
        valued="--decode-context-parallel-size --prefill-context-parallel-size --dcp-size --attn-cp-size",
        accepts=(1,),
    ),
    Rule(
        Effect.REFUSED,
        "hosts join with --nnodes, --node-rank and --dist-init-addr",
        valued="""--data-parallel-address --data-parallel-rpc-port --data-parallel-size-local --data-parallel-rank
            --data-parallel-start-rank""",
    ),
    Rule(
        Effect.REFUSED,
        "one engine both prefills and decodes",
        objects="--kv-transfer-config",
        prefixes="--disaggregation-",
    ),
    Rule(
        Effect.REFUSED,
        "choose devices with JAX_PLATFORMS and CUDA_VISIBLE_DEVICES",
        valued="--device --device-ids --base-gpu-id",
    ),
    Rule(Effect.REFUSED, "weights stay on the device", valued="--cpu-offload-gb", accepts=(0,)),
    Rule(
        Effect.REFUSED,
        "size the cache with --max-total-tokens",
        valued="--kv-cache-memory-bytes --num-gpu-blocks-override",
    ),
    Rule(
        Effect.REFUSED,
        "acceptance is lossless",
        valued="--speculative-accept-threshold-single --speculative-accept-threshold-acc",
        accepts=(1,),
    ),
    Rule(Effect.REFUSED, "drafts are judged one at a time", switches="--speculative-use-block-verification"),
    Rule(Effect.REFUSED, "a draft attends as its checkpoint says", valued="--speculative-draft-window-size"),
    Rule(Effect.REFUSED, "NEXTN drafts with the first MTP layer", switches="--enable-multi-layer-eagle"),
    Rule(
        Effect.REFUSED,
        "step costs are measured as it runs",
        valued="--speculative-adaptive-config --speculative-dspark-sps-table-path",
    ),
    Rule(Effect.REFUSED, _FROM_THE_MODEL, valued="--generation-config", accepts=("auto",)),
    Rule(Effect.REFUSED, _FROM_THE_MODEL, valued="--sampling-defaults", accepts=("model",)),
    Rule(Effect.REFUSED, _FROM_THE_MODEL, valued="--preferred-sampling-params", objects="--override-generation-config"),
    Rule(
        Effect.REFUSED,
        "the template gets the content in one way",
        valued="--chat-template-content-format",
        accepts=("auto",),
    ),
    Rule(Effect.REFUSED, "a prompt that is too long is an error", switches="--allow-auto-truncate"),
    Rule(Effect.REFUSED, "rounding may depend on the batch", switches="--enable-deterministic-inference"),
    Rule(Effect.REFUSED, "models only generate text", valued="--runner --task", accepts=("auto", "generate")),
    Rule(
        Effect.REFUSED,
        "--max-image-tokens scales images, and there is no video",
        valued="--mm-process-config",
        objects="--mm-processor-kwargs --media-io-kwargs",
    ),
    Rule(
        Effect.REFUSED,
        "a request cannot name the server's files",
        valued="--allowed-local-media-path --allowed-local-media-paths",
    ),
    Rule(Effect.REFUSED, "--reasoning-parser says how reasoning is marked", objects="--reasoning-config"),
    Rule(
        Effect.REFUSED,
        "the server loads no plugins and runs no tools",
        switches="--enable-custom-logit-processor",
        valued="--logits-processors --tool-parser-plugin --reasoning-parser-plugin --tool-server --middleware",
    ),
    Rule(
        Effect.REFUSED,
        "an allowed origin may use every method and header",
        valued="--allowed-methods --allowed-headers",
        accepts=('["*"]',),
    ),
    Rule(
        Effect.REFUSED,
        "TLS, cookies, paths and roles are left to a proxy",
        switches="--allow-credentials",
        valued="--root-path --uds --admin-api-key",
        prefixes="--ssl-",
    ),
)

RULES = (_TRANSLATED, _ALWAYS_ON, *_WARNING, *_REFUSING)
RULE_OF = {flag: rule for rule in RULES for flag in rule.flags}
SWITCHES = {flag for rule in RULES for flag in rule.switches.split()}
OBJECTS = {flag for rule in RULES for flag in rule.objects.split()}
_RULE_OF_PREFIX = {prefix: rule for rule in RULES for prefix in rule.prefixes.split()}

# vLLM's short flags, and its flags for single keys of an object.
SHORT = {
    "-tp": "--tp-size",
    "-dp": "--dp-size",
    "-pp": "--pp-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}


def rule_of(flag: str) -> Rule | None:
    if flag in RULE_OF:
        return RULE_OF[flag]
    for prefix, rule in _RULE_OF_PREFIX.items():
        if flag.startswith(prefix):
            return rule
    return None


def is_known_by_its_prefix(flag: str) -> bool:
    return flag not in RULE_OF and rule_of(flag) is not None


def takes_keys(flag: str) -> bool:
    return flag in OBJECTS or is_known_by_its_prefix(flag)


def check(values: Mapping[str, Any]) -> None:
    """Refuses or warns of the peers' flags among these values. One error names all that are refused."""
    refusals = []
    ignored = []
    for flag, value in values.items():
        rule = rule_of(flag)
        if rule is None:
            continue
        refusal = _refusal(flag, rule, value) if rule.effect is Effect.REFUSED else None
        if refusal:
            refusals.append(f"{refusal}: {rule.reason}")
        elif rule.effect is Effect.WARNS or rule.harmless_keys:
            ignored.append((flag, rule))
    if refusals:
        raise ConfigError("; ".join(refusals))
    for flag, rule in ignored:
        log.warning("%s has no effect: %s", flag, rule.reason)


def _refusal(flag: str, rule: Rule, value: Any) -> str | None:
    """What is refused, if anything. It leaves the value out, which may be a secret."""
    if rule.refuses_every_value:
        return f"{flag} is not supported"
    if rule.harmless_keys:
        others = [key for key in json_object(flag, value) if key not in rule.harmless_keys]
        return f"{flag}.{others[0]} is not supported" if others else None
    if read_as(float, str(value).lower()) in rule.accepts:
        return None
    return f"{flag} is supported only as {' or '.join(map(str, rule.accepts))}"
