"""Links that leave the manual's own pages.

A link to a source file or a folder of the repository leads to a page that shows it, and a name
such as `nn.LSTM` or `g.tanh` leads to its entry in the reference.
"""

import re
from html import escape
from pathlib import Path

from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, find_lexer_class_for_filename
from sphinx import addnodes
from sphinx.util.docutils import SphinxDirective
from sphinx.util.nodes import make_refnode

ROOT = Path(__file__).resolve().parents[2]
TEXT = {".py", ".js", ".css", ".toml", ".txt", ""}  # any other file is offered as a download
PREFIXES = {"g": ["tape.ops", "tape.Graph", "tape.Tape"]}
shown = set()  # the files and folders that need a page; `make docs` always reads every page


def page_of(path):
    return f"source/{path.relative_to(ROOT).as_posix()}"


def link_to(env, path, children, anchor=""):
    shown.add(path)
    address = "../" * env.docname.count("/") + f"{page_of(path)}.html{anchor}"
    return nodes.reference("", "", *children, refuri=address, internal=True)


class Source(SphinxDirective):
    """`{source} PATH LINE`: the link from a docstring to its code."""

    required_arguments = 2

    def run(self):
        path, line = self.arguments
        link = link_to(self.env, ROOT / path, [nodes.Text("source")], f"#L-{line}")
        return [nodes.paragraph("", "", link, classes=["source"])]


def link_sources(app, tree):
    """What does not exist is left for MyST, which reports it."""
    folder = (ROOT / app.env.docname).parent
    kinds = addnodes.download_reference, addnodes.pending_xref
    for node in list(tree.findall(lambda node: isinstance(node, kinds))):
        if node.get("reftype") == "myst" and node.get("refdomain") != "doc":
            path = (folder / node["reftarget"]).resolve()
            if path.exists() and path.suffix in TEXT:
                node.replace_self(link_to(app.env, path, node.children))


def source_pages(app):
    waiting = sorted(shown)
    for path in waiting:
        if path.is_dir():
            inside = sorted(one for one in path.iterdir() if not one.name.startswith((".", "__p")))
            waiting += [one for one in inside if one.suffix in TEXT and one not in waiting]
            body = f"<ul>{''.join(item(app, path, one) for one in inside)}</ul>"
        else:
            lexer = find_lexer_class_for_filename(path.name) or TextLexer
            style = HtmlFormatter(linenos="inline", lineanchors="L")
            body = highlight(path.read_text(encoding="utf-8"), lexer(stripnl=False), style)
        title = escape(path.relative_to(ROOT).as_posix())
        yield page_of(path), {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"


def item(app, folder, path):
    page = page_of(path) if path.suffix in TEXT else app.env.path2doc(path)
    if path.suffix not in TEXT and page not in app.env.found_docs:
        return f"<li>{escape(path.name)}</li>"
    address = app.builder.get_relative_uri(page_of(folder), page)
    return f'<li><a href="{escape(address)}">{escape(path.name)}</a></li>'


def link_names(app, tree, page):
    entries = app.env.get_domain("py").objects
    for node in list(tree.findall(nodes.literal)):
        found = re.fullmatch(r"(\w+)((?:\.\w+)*)(?:\(.*\))?", node.astext())
        if not found or is_in_link_or_title(node):
            continue
        first, rest = found.groups()
        homes = PREFIXES.get(first, [first, f"tape.{first}"])
        names = [home + rest for home in homes if home + rest in entries]
        if names and (rest or first[0].isupper()):  # a bare `load` or `grad` could be anything
            entry = entries[names[0]]
            link = make_refnode(app.builder, page, entry.docname, entry.node_id, node.deepcopy())
            node.replace_self(link)


def is_in_link_or_title(node):
    kinds = nodes.reference, nodes.title, addnodes.desc_signature
    return node is not None and (isinstance(node, kinds) or is_in_link_or_title(node.parent))


def setup(app):
    app.add_directive("source", Source)
    app.connect("doctree-read", link_sources, priority=100)  # before downloads are collected
    app.connect("doctree-resolved", link_names)
    app.connect("html-collect-pages", source_pages)
