"""Sphinx's settings. `make docs` builds the site, and needs no network."""

from pathlib import Path

from sphinx.application import Sphinx

import fastnn

project = "fastnn"
release = fastnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"
myst_heading_anchors = 3

add_module_names = False
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # an array of any library is Any
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fastnn {release}"
html_show_copyright = False


def relink(app: Sphinx, path: Path, parent: str, content: list[str]) -> None:
    """The README and the changelog link from the repository's root, but the site includes them in docs/."""
    for in_repository, in_site in {"docs/": "", "CHANGELOG.md": "changes.md", "LICENSE": "../LICENSE"}.items():
        content[0] = content[0].replace(f"]({in_repository}", f"]({in_site}")


def setup(app: Sphinx) -> None:
    app.connect("include-read", relink)
