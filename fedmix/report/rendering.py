"""Fills in the pages' templates. Whatever is not `Markup` is shown as text."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from fedmix import wording
from fedmix_common.wire.errors import printable

TEMPLATES = Path(__file__).with_name("templates")


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["wording"] = wording


def render(page: str, **values: Any) -> str:
    return _templates.get_template(f"{page}.html.jinja").render(values)
