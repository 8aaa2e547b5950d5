"""Makes a failure fit to be sent to strangers."""

import os
import re
import socket
from pathlib import Path

_LONGEST = 400
_EXCEPTION = re.compile(r"^(?:[\w.]+\.)?(\w*(?:Error|Exception)|error): ", re.M)
_PLACE = re.compile(r"\S*[/\\@]\S*|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[0-9a-f]{0,4}:){3,}[0-9a-f]{1,4}\b")
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL")


def scrubbed(text: str) -> str:
    """On one short line, without paths, addresses, the names of the host and the user, or the environment's secrets."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) > 3]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "...")
    text = _PLACE.sub("...", text)
    for name in filter(None, (socket.gethostname(), os.environ.get("USER"), Path.home().name)):
        text = re.sub(rf"\b{re.escape(name)}\b", "...", text)
    return " ".join(text.split())[:_LONGEST]


def cause(stderr: str, code: int, *, with_message: bool) -> str:
    """Why a process ended: its last exception. The message is left out where it may describe the user's own model."""
    exceptions = list(_EXCEPTION.finditer(stderr))
    if not exceptions:
        return f"exit code {code}"
    last = exceptions[-1]
    return scrubbed(f"{last[1]}: {stderr[last.end() :]}") if with_message else f"{last[1]}, exit code {code}"
