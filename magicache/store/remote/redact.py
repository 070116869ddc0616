"""Keep credentials out of messages about a remote."""

from __future__ import annotations

import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

_SECRET_NAME = re.compile(r"secret|key|token|password|sig|credential", re.IGNORECASE)


def public_url(url: str) -> str:
    """Return the URL without its user, password and query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def describe(error: BaseException, url: str) -> str:
    """Describe a client's error in one line without secrets. Clients quote URLs, and servers quote the request."""
    text = str(error).strip().partition("\n\n")[0]  # obstore appends a dump of the same error
    code = re.search(r"<Code>(\w+)</Code>", text)
    before_body = re.split(r"<\?xml|<Error>|<html", text)[0]
    text = " ".join(before_body.split())
    if code:
        text += f" {code[1]}"
    text = re.sub(r"(\w+://)[^/\s]*@", r"\1", text)
    text = re.sub(r"(\w+://[^?\s]*)\?\S*", r"\1", text)
    for secret in sorted(_secrets(url), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text[:400] or type(error).__name__


def _secrets(url: str) -> set[str]:
    parts = urlsplit(url)
    named = parse_qsl(parts.query)
    named += [(name, value) for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]
    secrets = {value for name, value in named if _SECRET_NAME.search(name)}
    secrets |= {parts.password or "", unquote(parts.password or "")}
    return secrets - {""}
