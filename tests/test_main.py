"""The `specjax` command."""

import tomllib

import pytest

import specjax
from specjax.__main__ import COMMANDS
from tests.support.command_line import python_without
from tests.support.marks import slow
from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def specjax_command(*words, without=("jax",)):
    entry = f"import pkgutil; sys.argv[1:] = {words!r}; pkgutil.resolve_name({PROJECT['scripts']['specjax']!r})()"
    return python_without(without, entry)


def test_the_version_has_one_source():
    assert "version" in PROJECT["dynamic"]
    assert specjax_command("--version").stdout == f"specjax {specjax.__version__}\n"
    assert f"\n## {specjax.__version__}\n" in (ROOT / "docs" / "changelog.md").read_text()


@pytest.mark.parametrize(("words", "code"), [((), 2), (("--help",), 0), (("srve",), 2), (("--port", "1"), 2)])
def test_the_commands_are_listed(words, code):
    done = specjax_command(*words)
    assert done.returncode == code
    assert all(name in done.stdout + done.stderr for name in COMMANDS)


@pytest.mark.parametrize("name", ["serve", "train", "bench", slow("check"), slow("compile"), slow("report")])
def test_a_command_has_its_own_help(name):
    assert specjax_command(name, "--help", without=()).stdout.startswith(f"usage: specjax {name} ")


def test_a_command_gets_its_flags_and_fails_in_one_line():
    assert "model_path: gs://models/mine\n" in specjax_command("serve", "gs://models/mine", "--dry-run").stdout
    done = specjax_command("serve", "--tp-size", "0", "--dry-run")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.slow
def test_importing_transformers_without_torch_adds_no_line_to_the_log(monkeypatch):
    """Such a line would be neither timed nor JSON, and the image has no torch."""
    monkeypatch.delenv("TRANSFORMERS_NO_ADVISORY_WARNINGS", raising=False)
    code = "from specjax import serve; serve.logs.configure(serve.ServerSettings(model_path='m')); import transformers"
    done = python_without(("torch",), code)
    assert (done.returncode, done.stderr) == (0, "")
