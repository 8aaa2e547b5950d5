"""Flags of SGLang and vLLM that are no setting here. Each is accepted, warned about or refused by name."""

import logging
from typing import NamedTuple

from specjax.errors import ConfigError

log = logging.getLogger(__name__)


class Rule(NamedTuple):
    flags: str  # separated by spaces; a final "=" marks a flag that takes a value
    reason: str
    accepts: str | float | bool | None = None  # the value that asks for what the engine does anyway
    warns: bool = False  # any value is accepted, with a warning


CUDA_GRAPH = "--cuda-graph-"  # every flag that starts so counts as the first of them in the table
RULES = (
    Rule("--tp-size= --tp= --tensor-parallel-size= --dp-size= --dp= --data-parallel-size=", "one device is used", 1),
    Rule("--ep-size= --attn-dp-size= --nnodes=", "one device is used", 1),
    Rule("--node-rank=", "one host is used", 0),
    Rule("--dist-init-addr= --master-addr= --master-port=", "one host is used"),
    Rule("--enable-expert-parallel --enable-dp-attention", "one device is used"),
    Rule("--kv-cache-dtype=", "the KV cache has the weights' dtype", "auto"),
    Rule("--quantization=", "weights are not quantised"),
    Rule("--speculative-draft-model-quantization=", "weights are not quantised", "unquant"),
    Rule("--disable-radix-cache --no-enable-prefix-caching", "there is no prefix cache", True),
    Rule("--enable-prefix-caching", "there is no prefix cache"),
    Rule("--speculative-accept-threshold-single= --speculative-accept-threshold-acc=", "acceptance is lossless", 1),
    Rule("--speculative-use-block-verification", "drafts are judged one at a time"),
    Rule("--speculative-draft-window-size=", "a draft attends as its checkpoint says"),
    Rule("--speculative-adaptive", "the shape is tuned unless it is pinned", True),
    Rule("--speculative-adaptive-config= --speculative-dspark-sps-table-path=", "step costs are measured as it runs"),
    Rule("--speculative-config=", "use --speculative-algorithm, --speculative-draft-model-path and their family"),
    Rule("--api-key=", "the server checks no credentials; put it behind a proxy that does"),
    Rule("--enable-metrics", "there is no /metrics; /server_info has the live figures"),
    Rule("--reasoning-parser= --tool-call-parser=", "replies are returned as plain text"),
    Rule("--trust-remote-code", "nothing from a checkpoint is ever executed", warns=True),
    Rule("--cuda-graph-max-bs= --disable-cuda-graph --enforce-eager", "XLA compiles every step", warns=True),
    Rule("--attention-backend= --speculative-attention-mode=", "--kernels picks the attention kernel", warns=True),
)
RULE_OF = {flag.rstrip("="): rule for rule in RULES for flag in rule.flags.split()}
SWITCHES = {flag for rule in RULES for flag in rule.flags.split() if not flag.endswith("=")}


def rule_of(flag: str) -> Rule | None:
    return RULE_OF.get("--cuda-graph-max-bs" if flag.startswith(CUDA_GRAPH) else flag)


def check(flag: str, value: str | bool) -> None:
    """`value` is the text that was given, or True for a switch. Refusals leave it out, as it may be a secret."""
    rule = rule_of(flag)
    assert rule is not None
    if rule.warns:
        log.warning("%s has no effect: %s", flag, rule.reason)
    elif rule.accepts is None:
        raise ConfigError(f"{flag} is not supported: {rule.reason}")
    elif _read(value) != rule.accepts:
        raise ConfigError(f"{flag} is supported only as {rule.accepts}: {rule.reason}")


def _read(value: str | bool) -> str | float:
    try:
        return float(value)
    except ValueError:
        return str(value).lower()
