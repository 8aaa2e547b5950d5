"""The spellings and flags that launch lines of vLLM and SGLang bring."""

import pytest

from specjax import train
from specjax.config import peer_flags
from specjax.config.settings import Settings
from specjax.errors import ConfigError
from tests.support.command_line import chain, parse

MTP = f"--speculative-algo NEXTN {chain(2)}"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--speculative-config.method mtp --speculative_config.num_speculative_tokens=2", MTP),
        ("-sc.method deepseek_mtp -sc.num-speculative-tokens 2", MTP),
        ("--spec-method glm4_moe_mtp --spec-tokens 2", MTP),
        ('-sc.num_speculative_tokens 2 -sc {"method":"qwen3_next_mtp","num_speculative_tokens":5}', MTP),
        ('-sc {"method":"mtp","num_speculative_tokens":2,"moe_backend":"triton"} --speculative-algo mtp', MTP),
        ("--spec-model 7 -sc.revision 0123", "--speculative-draft 7 --speculative-draft-model-revision 0123"),
        ("-sc.model d -sc.enable_adaptive_verification True --spec-tokens 3", "--speculative-draft d"),
        ("--language-model-only", "--max-images 0"),
        ("--disable-multimodal --limit-mm-per-prompt.video 0", "--max-images 0"),
        ('--limit-mm-per-prompt {"image":{"count":3,"width":64},"audio":1}', "--max-images 3"),
        ("--limit-mm-per-prompt.image 4", "--max-images 4"),
        ("--load-format safetensors --tokenizer-mode hf --mamba-ssm-dtype float32 -pp 1", ""),
        ("--max-model-len 32k --max-num-batched-tokens 2K", "--context-length 32000 --chunked-prefill-size 2048"),
        ("--max-model-len 32K --max-total-tokens 1.001m", "--context-length 32768 --max-total-tokens 1001000"),
        ("--max-model-len auto", "--fit-context-length"),
        ("--max-model-len -1", "--fit-context-length"),
        ("--uvicorn-log-level trace --disable-log-stats", "--log-level-http debug --log-interval 0"),
        ("--disable-uvicorn-access-log --disable-log-requests --enable-request-id-headers", "--disable-access-log"),
        ("--enable-log-requests --max-log-len 9", "--log-requests --log-requests-level 1 --max-log-len 9"),
        ("--enable-log-requests --log-requests-level 3", "--log-requests --log-requests-level 3"),
        ("--log-requests-format json --log-level WARN", "--log-format json --log-level warning"),
        ("--enable-trace --otlp-traces-endpoint a:4317", "--otlp-traces-endpoint a:4317"),
        ('--allowed-origins http://a http://b --allowed-headers ["*"]', "--allowed-origins http://a,http://b"),
        ("-tp 2 -ep", "--tp 2 --ep 2"),
        ("--allowed-media-domains a.example b.example:81", "--allowed-media-domains a.example,b.example:81"),
    ],
)
def test_their_line_means_ours(theirs, ours):
    assert parse(f"m {theirs}") == parse(f"m {ours}")


def test_json_is_given_whole_or_key_by_key():
    settings = parse(
        'm --hf-overrides {"rope":{"type":"yarn"},"keep":[1]} --hf_overrides.rope.factor 4.0 --hf-overrides.a_b=c=d '
        "--speculative-draft d --speculative-draft-model-override-args.window null "
        "--default-chat-template-kwargs.enable_thinking False"
    )
    assert settings.model_overrides == {"rope": {"type": "yarn", "factor": 4.0}, "keep": [1], "a_b": "c=d"}
    assert settings.draft_overrides == {"window": None}
    assert settings.template_defaults == {"enable_thinking": False}


def test_a_dotted_flag_changes_one_key_of_the_files_object(config):
    file = config(
        "speculative_config: {method: mtp}\nspeculative_config.num_speculative_tokens: 5\nhf_overrides: {a: 1}"
    )
    changed = parse(f"m {file} -sc.num_speculative_tokens 2 --hf-overrides.b 2")
    assert changed == parse(f'm {MTP} --hf-overrides {{"a":1,"b":2}}')
    assert parse(f"m {file}").speculative_num_steps == 5
    assert parse(f'm {file} --hf-overrides {{"b":2}}').model_overrides == {"b": 2}


def test_a_files_mappings_and_lists(config):
    text = """
    max-model-len: 8K
    served-model-name: [a, 1.10]
    api-key:
      - one
      - 02
    hf-overrides:
      rope-type: {theta: 1e6, layers: [010, '010'], on: no, none: ~, day: 2026-01-02}
    default-chat-template-kwargs: '{"enable_thinking": false}'
    limit-mm-per-prompt: {image: 2}
    compilation-config: {sizes: [1, 2]}
    cudagraph-capture-sizes: [1, 2]
    """
    settings = parse(f"m {config(text)}")
    assert (settings.context_length, settings.max_images) == (8192, 2)
    assert (settings.model_names, settings.api_keys) == (["a", "1.10"], ["one", "02"])
    inner = {"theta": 1e6, "layers": [10, "010"], "on": False, "none": None, "day": "2026-01-02"}
    assert settings.model_overrides == {"rope-type": inner}
    assert settings.template_defaults == {"enable_thinking": False}


def test_a_length_on_the_command_line_beats_the_files_auto(config):
    assert parse(f"m {config('context_length: auto')} --max-model-len 64") == parse("m --context-length 64")


@pytest.mark.parametrize(
    ("line", "model", "names", "keys"),
    [
        ("m --served-model-name a org/b --api-key k l", "m", ["a", "org/b"], ["k", "l"]),
        ("--served-model-name a org/b --api-key k --model m", "m", ["a", "org/b"], ["k"]),
        ("--served-model-name a --api-key k org/m", "org/m", ["a"], ["k"]),
        ("--api-key k l --served-model-name a b .", ".", ["a", "b"], ["k", "l"]),
        ("--api-key old --api-key=k m", "m", ["m"], ["k"]),
        ("FILE --api-key k l", "stored", ["stored"], ["k", "l"]),
        ("FILE --api-key k org/m", "org/m", ["org/m"], ["k"]),
    ],
)
def test_several_names_and_keys_leave_the_model_where_it_stands(config, line, model, names, keys):
    settings = parse(line.replace("FILE", config("model: stored")))
    assert (settings.model_path, settings.model_names, settings.api_keys) == (model, names, keys)


@pytest.mark.parametrize(
    "flags",
    [
        "--async-scheduling",
        "--moe-backend triton",
        "--hicache-ratio 2",
        "--cuda-graph-bs 1 2 4",
        "--cuda-graph-config.decode.max_bs 8",
        '--compilation_config {"mode":3}',
        "-cc.pass_config.fuse=True",
        "--attention_config.backend FLASHINFER",
        "-O3",
    ],
)
def test_a_flag_that_tunes_a_peer_warns_once_and_leaves_the_model(flags, caplog):
    assert parse(f"{flags} m") == parse("m")
    assert caplog.text.count("has no effect") == 1


def test_every_flag_of_the_table_does_what_its_rule_says(caplog):
    effects = peer_flags.Effect
    for flag, rule in peer_flags.RULE_OF.items():
        value = "" if flag in peer_flags.SWITCHES else '{"key":"secret"}'
        if rule.effect is effects.REFUSED:
            with pytest.raises(ConfigError, match=f"^{flag}[ .]") as refusal:
                parse(f"m {flag} {value}")
            assert "secret" not in str(refusal.value)
    warning = [flag for flag, rule in peer_flags.RULE_OF.items() if rule.effect is effects.WARNS]
    line = " ".join(flag if flag in peer_flags.SWITCHES else f"{flag} 1" for flag in warning)
    assert parse(f"m {line}") == parse("m")
    assert [record.getMessage().split()[0] for record in caplog.records] == warning


def test_no_flag_has_two_rules():
    assert sum(len(rule.flags) for rule in peer_flags.RULES) == len(peer_flags.RULE_OF)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --mamba-ssm-dtype bfloat16", "--mamba-ssm-dtype is supported only as auto or float32"),
        ("m -ac.use_prefill_query_quantization true", "--attention-config.use_prefill_query_quantization is not"),
        ("m --generation-config vllm", "--generation-config is supported only as auto"),
        ("m --override-generation-config.temperature 0", "--override-generation-config is not supported"),
        ("m --ssl-keyfile k.pem", "--ssl-keyfile is not supported"),
        ("m --allowed-origins a.example", "--allowed-origins must list exact origins"),
        ("m --allowed-origins https://*.example", "--allowed-origins must list exact origins"),
        ("m --allowed-origins [http://a]", "--allowed-origins is not valid JSON"),
        ("--allowed-origins http://a http://b", "--allowed-origins has several values, and no model is named"),
        ('m --allowed-methods ["GET"]', '--allowed-methods is supported only as ["*"]'),
        ("m --log-level loud", "--log-level loud is not supported; choose from debug"),
        ("m --enable-trace", "--enable-trace needs --otlp-traces-endpoint"),
        ("m --otlp-traces-endpoint a:port", "--otlp-traces-endpoint must be HOST:PORT"),
        ("m --otlp-traces-endpoint https://me:secret@a", "set OTEL_EXPORTER_OTLP_HEADERS"),
        ("m --default-mm-loras a b", "--default-mm-loras is not supported"),
        ("m --default-mm-loras a --mamba-cache-dtype fp8", "adapter; --mamba-cache-dtype is supported only as auto"),
        ("m -q bitsandbytes", "--quantization bitsandbytes is not supported"),
        ("m --load-format gguf", "--load-format gguf is not supported"),
        ("m --max-model-len 32x", "--context-length must be an integer, got '32x'"),
        ("m --max-model-len -2", "--context-length must be between"),
        ("m --max-total-tokens auto", "--max-total-tokens must be an integer"),
        ("m --attn-dp-size 2 --tp 2 --chunked-prefill-size x", "--chunked-prefill-size must be at least 1, got x"),
        ("m --language-model-only --max-images 2", "--max-images is 2, but --language-model-only makes it 0"),
        ("m --limit-mm-per-prompt.images 2", "images is not supported"),
        ("m --limit-mm-per-prompt.image two", "image must be a count"),
        ("m --hf-overrides {a:1}", "--json-model-override-args is not valid JSON"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "a is not an object"),
        ("m --hf-overrides.a+ 1", "give the whole list as JSON"),
        ("m --hf-overrides. 1", "has an empty key"),
        ("m --speculative-draft-model-override-args {}", "needs --speculative-draft-model-path"),
        ("m --speculative-algo mtp --speculative-draft-model-override-args {}", "does not apply to an MTP layer"),
        ("m -sc.model d -sc.num_speculative_tokens three", "num_speculative_tokens must be an integer"),
        ("m -sc.model d -sc.kv_cache_dtype fp8_e5m2", "kv-cache-dtype fp8_e5m2 is not supported"),
        ("m --port.a 1", "unknown flag --port.a"),
        ("--api-key k mistyped", "--api-key has several values, and no model is named"),
        ("--served-model-name a org/b --api-key k org/m", "name it first"),
    ],
)
def test_what_cannot_be_honoured_is_named(error_of, line, message):
    assert message in error_of(line)


def _aliases_that_multiply():
    lines = [f"  k{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 12)]
    return "\n".join(["hf_overrides:", "  k0: &a0 [1]", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model_family: a:b", "must be given on the command line"),
        ("hf_overrides: [1]", "takes one value"),
        ("hf_overrides: {a: {b: 1, b: 2}}", "'b' is set twice"),
        ("hf_overrides: {<<: {a: 1}}", "cannot merge"),
        ("hf_overrides: &loop {a: *loop}", "32 levels"),
        pytest.param(_aliases_that_multiply(), "over 10000 items", id="aliases"),
        ("api_key: []", "--api-key must be text, or a list of texts"),
        ("api_key: [[a]]", "each item of --api-key takes one value"),
        ("port.a: 1", "unknown setting 'port.a'"),
        ("[port]: 1", "name must be text"),
    ],
)
def test_a_bad_object_or_list_in_a_file_is_named(error_of, config, content, message):
    assert message in error_of(config(content))


def test_training_takes_a_family_from_its_flags_and_not_from_a_file(config):
    flags = "--model-path m --data d --output o --method eagle3"
    assert train.parse(f"{flags} --model-family a:b".split()).model_family == "a:b"
    with pytest.raises(ConfigError, match="model_family imports code"):
        train.parse(f"{flags} {config('model_family: a:b')}".split())


@pytest.mark.parametrize(
    ("flag", "suggestion"),
    [
        ("--max-modle-len", "--max-model-len"),
        ("--max_model_lne", None),  # short words are not corrected
        ("--maxmodel_len", "--max-model-len"),
        ("--speculativ-config", "--speculative-config"),
        ("--mem-frac", "--mem-fraction"),
        ("--tensor-parallel", "--tensor-parallel-size"),
        ("--speculative-num", None),  # steps, or draft tokens
        ("--post", None),  # host, or port
        ("--sp-size", None),
        ("--enable-radix-cache", None),
        ("--min-model-len", None),
        ("--max-num-queued-reqs", None),
        ("--language-only", None),
    ],
)
def test_a_suggestion_is_made_only_where_it_cannot_mislead(error_of, flag, suggestion):
    hint = f"; did you mean {suggestion}?" if suggestion else ""
    assert error_of(f"m {flag} secret") == f"error: unknown flag {flag}{hint}"


def test_all_unknown_flags_are_named_at_once(error_of):
    assert error_of("m --first=secret -zz 1") == "error: unknown flag --first; unknown flag -zz"


def test_a_keyword_of_vllm_leads_to_ours():
    with pytest.raises(ConfigError, match="did you mean json_model_override_args"):
        Settings.from_dict({"model_path": "m", "hf_overrides": {}})


def test_the_peers_spellings_of_quantisation():
    line = "m -q awq_marlin --kv-cache-dtype fp8_e4m3 -sc.model d -sc.quantization fp8 -sc.kv_cache_dtype auto"
    own = "m --quantization awq --kv-cache-dtype fp8 --speculative-draft d --speculative-draft-model-quantization fp8"
    assert parse(line) == parse(f"{own} --speculative-draft-kv-cache-dtype auto") != parse(own)
