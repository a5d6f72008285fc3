"""How Sphinx builds the manual: `make docs`. It needs no network, and nor does the site.

The source folder is the top of the repository, so a link that works there works in the site.
"""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE / "site"), str(HERE.parent)]

import tape  # noqa: E402

project, release = "tape", tape.__version__
extensions = ["myst_nb", "contents", "docstrings", "links", "mathml"]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/**", "benchmarks/README.md", "examples/course/**"]
exclude_patterns = ["**/.*", ".*", "build", "dist"]

myst_heading_anchors = 6
myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_space = myst_dmath_allow_digits = False  # so that prices and prompts stay text
nb_execution_mode = "off"  # notebooks are stored with their outputs, and the tests run them
nb_render_error_lexer = "myst-ansi"  # the default chokes on a hint in plain English
smartquotes = False  # which would make a dash of an option's two hyphens
highlight_language = "text"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"tape {release}"
html_static_path = ["site/manual.css"]
html_css_files = ["manual.css"]
html_additional_pages = {"index": "index.html"}
templates_path = ["site/templates"]
html_math_renderer = "mathml"
html_copy_source = html_show_copyright = False
html_show_search_summary = False  # summaries are fetched, which a page opened as a file may not do
