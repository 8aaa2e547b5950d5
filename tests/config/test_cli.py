"""Flags, config files and how an entry point ends."""

import dataclasses
import re
import socket

import pytest

from specjax.config import cli, peer_flags
from specjax.config.fields import flags_of
from specjax.config.server import ServerSettings
from specjax.config.settings import Settings
from tests.support.command_line import chain, parse, python_without, serve_without
from tests.support.conformance import QWEN
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("line", "model", "algorithm"),
    [
        ("", cli.DEFAULT_MODEL, "NGRAM"),
        ("--speculative-algo none", cli.DEFAULT_MODEL, "NONE"),
        ("--speculative-draft d", cli.DEFAULT_MODEL, None),
        ("--model m", "m", None),
        ("--port 1 m --speculative-algorithm=NGram", "m", "NGRAM"),
    ],
)
def test_the_default_model_and_algorithm(line, model, algorithm):
    settings = parse(line)
    assert (settings.model_path, settings.speculative_algorithm) == (model, algorithm)


def test_vllm_spellings():
    line = "m --max-model-len 64 --gpu-memory-utilization 0.5 --max-num-seqs 2 --block-size 4 --seed 0 --dtype half"
    assert parse(line, Settings) == Settings(
        model_path="m",
        context_length=64,
        mem_fraction_static=0.5,
        max_running_requests=2,
        page_size=4,
        random_seed=0,
        dtype="float16",
    )


@pytest.mark.parametrize(
    ("vllm", "sglang"),
    [
        ("--no-enable-prefix-caching --max_model_len=64", "--disable-radix-cache --context-length 64"),
        ("--enable-prefix-caching", ""),
        ("-tp 2 --nnodes 2 --master-addr h --master-port 9", "--tp 2 --nnodes 2 --dist-init-addr h:9"),
        ("--master-addr a --headless", "--dist-init-addr a:29501"),
        (
            '--speculative-config {"method":"eagle3","model":"d","num_speculative_tokens":3,"revision":null}',
            f"--speculative-algo EAGLE3 --speculative-draft d {chain(3)}",
        ),
        (
            '-tp 2 -sc {"model":"d","draft_tensor_parallel_size":1,"draft_sample_method":"probabilistic"}',
            "--tp 2 --speculative-draft d --speculative-draft-tp-size 1 --speculative-use-rejection-sampling",
        ),
        (
            '-sc {"model":"[ngram]","num_speculative_tokens":4,"prompt_lookup_min":2}',
            f"--speculative-algo NGRAM --speculative-ngram-max-trie-depth 2 {chain(4)}",
        ),
        (
            '-sc {"method":"dspark","model":".","subfolder":"d","num_speculative_tokens":7,'
            '"enable_adaptive_verification":true}',
            "--speculative-algo DSPARK --speculative-draft d",
        ),
    ],
)
def test_vllm_flags_that_are_more_than_a_name(vllm, sglang):
    assert parse(f"m {vllm}") == parse(f"m {sglang}")


def test_vllm_flags_in_a_file(config):
    file = config(
        "speculative-config:\n  model: d\n  revision: 0123\n  num_speculative_tokens: 2\n"
        "enable-prefix-caching: false\nmaster-addr: a"
    )
    same = f"--speculative-draft d --speculative-draft-model-revision 0123 {chain(2)} --disable-radix-cache"
    assert parse(f"m {file} --master-port 9") == parse(f"m {same} --dist-init-addr a:9")
    replaced = parse(f'm {file} --enable-prefix-caching -sc {{"model":"e"}}')
    assert replaced == parse("m --speculative-draft e --dist-init-addr a:29501")


def test_flags_that_ask_for_what_the_engine_does():
    line = (
        "--ep-size 1 --enable-metrics --enable-auto-tool-choice --load-format auto --kv-cache-dtype AUTO "
        "--speculative-accept-threshold-acc 1.0 --speculative-draft-model-quantization unquant --speculative-adaptive m"
    )
    assert parse(line) == parse("m")


@pytest.mark.parametrize("flags", ["--trust-remote-code", "--cuda-graph-bs 1 2 4", "--attention-backend fa3"])
def test_flags_that_only_warn(flags, caplog):
    assert parse(f"m {flags}") == parse("m")
    assert f"{flags.split()[0]} has no effect" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--attn-dp-size 2", "with --attn-dp-size, --tp-size counts all devices"),
        ("--pp-size 2", "there is no pipeline parallelism"),
        ("--enable-lora", "--enable-lora goes with --lora-paths"),
        ("--attn-dp-size two", "--attn-dp-size must be a positive integer"),
        ("--enable-dp-attention --tp 8 --dp 2 --ep 4", "--ep-size must be above the 4 devices of a rank"),
        ("--enable-dp-attention --tp 2 --dp 0", "--dp-size must be at least 1, got 0"),
        ("--attn-dp-size 2 --tp 2 --chunked-prefill-size -1", "--chunked-prefill-size must be at least 1, got -1"),
        ("--enable-expert-parallel --tp 4 --ep 2", "makes --ep-size equal --tp-size"),
        ("--speculative-algo MEDUSA", "--speculative-algorithm MEDUSA is not supported"),
        ("--tool-call-parser morse", "--tool-call-parser morse is not supported; choose from"),
        ("--tool-call-parser qwen --reasoning-parser gpt-oss", "must both be gpt-oss's, or neither"),
        ("--tool-call-parser openai --reasoning-parser qwen3", "must both be gpt-oss's, or neither"),
        ("--master-port 1", "--master-port needs --master-addr"),
        ("--api-key=", "--api-key must be"),
        ("--enable-prefix-caching --disable-radix-cache", "but --enable-prefix-caching makes it False"),
        ("--speculative-accept-threshold-single 0.9", "lossless"),
        ("--speculative-config {}", "needs a method or a model"),
        ("--speculative-config {method:ngram}", "not valid JSON"),
        ("--speculative-config []", "must be a JSON object"),
        ('-sc {"method":"medusa"}', "method medusa is not supported"),
        ('-sc {"model":"d","rejection_sample_method":"synthetic"}', "rejection_sample_method synthetic is not"),
        ('-sc {"model":"d","quantization":"gguf"}', "quantization gguf is not supported"),
        ('-sc {"model":"a/b","subfolder":"c"}', "subfolder is supported only"),
        ('-sc {"model":"d","num_speculative_tokens":"3"}', "num_speculative_tokens must be an integer"),
        ('-sc {"model":"d","num_speculative_tokens":0}', "num_speculative_tokens must be between"),
        ('-sc {"model":"d","num_speculative_tokens_per_batch_size":[]}', "per_batch_size is not supported"),
        ('-sc {"model":"d","tokens":1}', "tokens is not supported"),
        ('-sc {"model":"d"} --speculative-draft e', "-model-path is e, but --speculative-config makes it d"),
        ("--speculative-adaptive --speculative-num-steps 3", "leave out --speculative-num-steps,"),
        ("--page 4", "unknown flag --page; did you mean --page-size?"),
        ("--page-size x", "--page-size"),
        ("--port 70000", "--port must be between"),
        ("--dtype int8", "--dtype int8 is not supported"),
        ("--speculative-algo eagle3", "--speculative-algorithm EAGLE3 needs --speculative-draft-model-path"),
        ("a --model b", "two models"),
        ("--config /no/model_path/c.yaml", "cannot read /no/model_path/c.yaml"),
    ],
)
def test_a_bad_flag_is_named(error_of, line, message):
    assert message in error_of(line)


def test_the_key_may_come_from_the_environment_and_is_not_shown(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert parse("m").api_key == "theirs"
    monkeypatch.setenv("SPECJAX_API_KEY", "ours")
    settings = parse("m --api-key hunter2")
    assert (parse("m").api_key, settings.api_key) == ("ours", "hunter2")
    assert "hunter2" not in repr(settings) + repr(cli.engine_options(settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_reads_as_its_flags_do(config, encoding):
    text = (
        "version: 1\r\nmodel: m  # a comment\r\npage-size:\xa0010\r\nmem_fraction_static: 5e-1\r\nrevision: 1234567\r\n"
        "incremental_streaming_output: Yes\r\ntp-size: 1\r\nenable-metrics: false\r\ncontext_length:\r\n"
    )
    flags = "m --page-size 10 --mem-fraction 0.5 --revision 1234567 --incremental-streaming-output"
    assert parse(config(text.encode(encoding))) == parse(flags)


def test_flags_beat_the_file(config):
    file = config("model_path: a\nport: 1\npage_size: 2\nincremental_streaming_output: true\ntp_size: 8")
    assert parse(f"b {file} --port 3 --no-incremental-streaming-output --tp-size 1") == parse(
        "b --port 3 --page-size 2"
    )


def test_a_tool_keeps_its_own_flags_and_tolerates_the_servers_keys(config):
    parser = cli.build_parser("tool", "")
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args([*config("model: m\nport: 1").split(), "--rounds", "3"])
    assert (cli.parse_settings(parser, args), args.rounds) == (Settings(model_path="m"), 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("future: 1\nversion: 2", "line 2: version 2 is not supported"),
        ("page_sise: 1", "line 1: unknown setting 'page_sise'; did you mean 'page_size'?"),
        ("page_size: 1\nblock-size: 2", "line 2: 'block-size' is set twice"),
        ("page_size: 1.5", "--page-size must be an integer"),
        ("port: [1]", "--port takes one value"),
        ("incremental_streaming_output: 2", "must be true or false"),
        ("speculative_config: {model: [d]}", "model must be text"),
        ("speculative_config: {model: d, model: e}", "'model' is set twice"),
        ("speculative_drafter: a:b", "must be given on the command line"),
        ("# nothing", "is empty"),
        ("- a", "setting: value"),
        ("a: [", "not valid YAML"),
        (b"model: \xe9a", "not UTF-8"),
    ],
)
def test_a_bad_config_file_is_named(error_of, config, content, message):
    assert message in error_of(config(content))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_parse(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert parse(f"--config {path.name}").speculative_algorithm


def test_the_docs_list_every_flag():
    pages = [(ROOT / "docs" / name).read_text() for name in ("settings.md", "moving.md")]
    documented = set(re.findall(r"`(--?[a-z0-9-]+)", "".join(pages)))
    flags = {flag for field in dataclasses.fields(ServerSettings) for flag in flags_of(field)}
    assert not {*flags, *peer_flags.RULE_OF, *peer_flags.SHORT} - documented


@pytest.mark.parametrize(
    ("body", "code", "stderr"),
    [
        ("raise KeyboardInterrupt", 130, ""),
        ("Thread(target=Event().wait).start(); raise KeyboardInterrupt", 130, ""),  # a thread that never ends
        ("finalize(Event(), default_int_handler, 2, None); Event().wait(60)", 130, ""),  # where Python drops it
        ("raise cli.ConfigError('a\\nb')", 2, "error: a b\n"),
    ],
)
def test_how_a_run_ends(body, code, stderr):
    imports = "from threading import Event, Thread; from specjax.config import cli"
    imports += "; from signal import default_int_handler; from weakref import finalize"
    done = python_without([], f"{imports}\ndef main(): print('so far'); {body}\ncli.run(main)")
    assert (done.returncode, done.stdout, done.stderr) == (code, "so far\n", stderr)


def test_help_and_a_taken_port_do_not_wait_for_jax():
    assert "--speculative-algorithm" in serve_without(["jax", "fastapi"], "--help").stdout
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = serve_without(["jax", "fastapi"], "--port", str(taken.getsockname()[1]))
    assert done.returncode == 2
    assert re.fullmatch(r"error: cannot listen on .* --port.*\n", done.stderr)


def test_the_server_reads_a_tokenizer_without_importing_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch-2.11.0.dist-info").mkdir()
    (tmp_path / "torch-2.11.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.11.0")
    code = f"sys.path.insert(0, {str(tmp_path)!r}); import specjax.serve; specjax.serve.spare_torch()\n"
    code += f"import transformers; transformers.AutoTokenizer.from_pretrained({QWEN!r})\n"
    done = python_without([], code + "print('read'); import torch")
    assert (done.stdout, done.stderr) == ("read\n", "torch was imported\n")


def test_a_bad_model_fails_with_one_line(tmp_path):
    done = serve_without([], str(tmp_path), "--port", "0")
    assert done.returncode == 2
    assert re.fullmatch(r"error: cannot read .*config\.json.*\n", done.stderr)


def test_the_engine_imports_without_the_servers_packages():
    code = "from specjax import *; import specjax.config.cli; print(Engine.__name__)"
    done = python_without(["fastapi", "pydantic", "starlette", "uvicorn"], code)
    assert done.stdout == "Engine\n", done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "-tp 2 -dp 4 --enable-expert-parallel --max-num-seqs 16",
        "--tp 8 --dp 4 --enable-dp-attention --max-running-requests 64",
        "--tp 8 --attn-dp-size 4 --ep 8 --max-running-requests 64",
    ],
)
def test_launch_lines_for_data_parallel_attention(line):
    assert parse(f"m {line}") == parse("m --tp 2 --dp 4 --ep 8 --max-running-requests 16")


def test_launch_lines_for_experts_and_mtp():
    parser = cli.build_parser("serve", "")
    line = ["m", "-tp", "4", "--enable-expert-parallel", "-sc", '{"method": "mtp", "num_speculative_tokens": 2}']
    settings = cli.parse_settings(parser, parser.parse_args(line))
    assert (settings.ep_size, settings.drafts_with_mtp, settings.speculative_num_steps) == (4, True, 2)
