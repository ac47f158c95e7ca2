"""Self-contained HTML pages: one style, no network, and users' text escaped."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from hrvrl_fast import __version__
from hrvrl_fast.runtime.files import write_atomically

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("hrvrl_fast.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, /, **values: Any) -> None:
    """Render `template`, which extends `base.html`, with `values` to `path`."""
    with write_atomically(path) as temporary:
        _templates.get_template(template).stream(version=__version__, **values).dump(str(temporary), encoding="utf-8")


def encode_data_url(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 data URL."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
