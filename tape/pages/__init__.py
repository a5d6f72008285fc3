"""What the web pages share: the styles in `base.css`, the helpers in `base.js`, and `build`."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable
from importlib import resources

_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'"


def build(package: str, title: str, scripts: Iterable[str], facts: object) -> str:
    """One HTML page that loads nothing, and may run no script and no style but its own.

    `package` holds the `scripts`, the page's body as `page.html`, and its styles as `page.css`.
    `facts` is anything that JSON can hold. The scripts find it in the constant of that name.
    """
    css = _read(__name__, "base.css") + _read(package, "page.css")
    js = "\n".join([_read(__name__, "base.js"), *(_read(package, name) for name in scripts)])
    # With no "<" in the data, no text of the user's can end the script element that holds it.
    data = json.dumps(facts, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    policy = f"{_POLICY}; style-src '{_hash(css)}'; script-src '{_hash(js)}'"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{html.escape(title)}</title>
<style>{css}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
{_read(package, "page.html")}<script id="facts" type="application/json">{data}</script>
<script>{js}</script>
</body>
</html>
"""


def _hash(source: str) -> str:
    """What a Content-Security-Policy knows a style or a script by."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _read(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")
