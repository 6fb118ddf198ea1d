"""Loads Jinja templates. Those for HTML escape all that they are given."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def templates_of(package: str, is_html: bool = True) -> Environment:
    """Returns a Jinja environment for the templates in the package's `assets` folder."""
    return Environment(
        loader=PackageLoader(package, "assets"),
        autoescape=is_html,
        keep_trailing_newline=not is_html,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
