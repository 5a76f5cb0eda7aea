"""Jinja templates of the HTML pages. All template variables are HTML-escaped."""

from typing import Any

import jinja2

from voxrl.utils.storage import Storage

REPORT_FILENAME = "report.html"
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("evaluation", "pages"), autoescape=True, trim_blocks=True
)


def render_page(filename: str, /, **variables: Any) -> bytes:
    """Render the template `filename`."""
    return _ENVIRONMENT.get_template(filename).render(**variables).encode(errors="replace")


def write_page(storage: Storage, filename: str, /, **variables: Any) -> str:
    """Render the template `filename` to the file of that name in `storage`, and return its URI."""
    storage.write(filename, render_page(filename, **variables))
    return storage.get_uri(filename)
