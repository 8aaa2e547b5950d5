"""A pod made of folders, behind a stand-in for `gcloud`. Its hosts have Python 3.10, no uv and a small disk."""

import shutil
import subprocess
from pathlib import Path

from tests.support.paths import ROOT

ADDRESSES = ("10.0.0.9", "10.0.0.1", "10.0.0.10")  # of workers 0, 1 and 2

_GCLOUD = """
echo "gcloud $*" >>"$POD/commands"
[[ "$1 $2 $3" == "compute tpus tpu-vm" && " $* " == *" --zone here "* ]] || exit 64
verb=$4 && shift 4
case $verb in
describe) [[ $1 == pod ]] && cat "$POD/address-list" ;;
scp) for home in "$POD"/worker-*; do cp "$1" "$2" "$home"; done ;;
ssh)
    for home in "$POD"/worker-${5/all/*}; do
        (cd "$home" && exec env -i POD="$POD" HOME="$home" PATH="$POD/host-bin:/usr/bin:/bin" \\
            SPECJAX_MEMORY_FOLDER="$home/shm" bash -c "$7") &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || status=1; done
    exit "${status:-0}" ;;
esac
"""
_ON_HOSTS = {
    "hostname": 'echo "172.17.0.1 $(<~/address) "',
    "df": 'echo header; [[ $2 == */shm ]] && echo "tmpfs 700000000" || echo "/dev/root $(<"$POD/disk")"',
    "nvidia-smi": "exit 1",
    "python3": '[[ "$*" == "-m pip install "*" uv" ]] && mkdir -p "$6/bin" && cp "$POD/uv" "$6/bin"',
    **{f"python3.{minor}": "exit 1" for minor in range(11, 15)},
}
_UV = """
case "$1 $2" in
"python install") touch ~/has-python ;;
"python find") [[ -e ~/has-python ]] && echo "$POD/python" ;;
"venv --quiet") mkdir -p "$5/bin" && cp "$4" "$5/bin/python" ;;
esac
"""
# In place of the environment's Python: it notes how the server would have been started, and waits to be stopped.
_PYTHON = """
echo "python $*" >>"$POD/commands"
[[ " $* " != *" --bad-flag "* ]] || { echo "no such flag" >&2; exit 2; }
[[ " $* " != *" --dry-run "* ]] || exit 0
printf '%s\\n' "$@" >~/arguments
trap 'basename ~ >>"$POD/stopped"; exit' TERM
env >~/environment.partial && mv ~/environment.partial ~/environment
for _ in {1..600}; do sleep 0.1 8>&-; done
"""


def _script(file: Path, text: str) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"#!/bin/bash\n{text}\n")
    file.chmod(0o755)


def make_pod(folder: Path, *, workers: int, disk_kib: int = 100 << 20) -> None:
    """Also makes a repository of the scripts as they are now, in `folder / "checkout"`."""
    _script(folder / "bin" / "gcloud", _GCLOUD)
    _script(folder / "uv", _UV)
    _script(folder / "python", _PYTHON)
    for name, text in _ON_HOSTS.items():
        _script(folder / "host-bin" / name, text)
    (folder / "disk").write_text(str(disk_kib))
    for number, address in enumerate(ADDRESSES[:workers]):
        (folder / f"worker-{number}" / "shm").mkdir(parents=True)
        (folder / f"worker-{number}" / "address").write_text(f"{address}\n")
    (folder / "address-list").write_text(";".join(ADDRESSES[:workers]))

    checkout = folder / "checkout"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, checkout)
    git = ("git", "-c", "user.name=t", "-c", "user.email=t@localhost")
    for words in (("init",), ("add", "--all"), ("commit", "--no-gpg-sign", "--no-verify", "--message", "Scripts")):
        subprocess.run([*git, *words], cwd=checkout, check=True, capture_output=True)
