"""The page at `/`."""

import base64
import hashlib
import re
from importlib import resources

from fastapi.responses import HTMLResponse

_HTML = (resources.files(__package__) / "page.html").read_text("utf-8")


def _only(tag: str) -> str:
    source = re.findall(f"<{tag}>(.*?)</{tag}>", _HTML, re.S)[0]
    return f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# The browser runs the page's own script and style and nothing else, and talks to this server alone.
_POLICY = (
    f"default-src 'none'; connect-src 'self'; img-src data:; form-action 'none'; {_only('script')}; {_only('style')}"
)


def page_response(status: int = 200) -> HTMLResponse:
    return HTMLResponse(_HTML, status, {"content-security-policy": _POLICY, "cache-control": "no-cache"})
