"""Writes a page as one file that needs no network."""

import math
from pathlib import Path
from typing import Any

from mc2_harness.results.files import printable, replace_file
from mc2_harness.results.wording import counted

# What a page's script is given, as JSON.
View = dict[str, Any]


def write_page(template: str, path: Path, data: View, has_plots: bool, **context: object) -> None:
    """The plotting library is some megabytes, so a page that has nothing to plot goes without it."""
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["counted"] = counted
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    library = get_plotlyjs() if has_plots else ""
    page = environment.get_template(template).render(data=_plain(data), library=library, **context)
    replace_file(path, page.encode(errors="backslashreplace"))


def _plain(value: Any) -> Any:
    """As short as a reader needs it, and legal in JSON."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
