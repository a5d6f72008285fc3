"""The sidebar is made from the lists in `index.md`, so that page can stay plain Markdown."""

import re

COURSE = "examples/course/README"
SECTION = re.compile(r"^## (.+)\n((?:(?!## ).*\n)*)", re.MULTILINE)
ITEM = re.compile(r"^- \[([^\]]+)\]\(([^)#]+)\.md\)", re.MULTILINE)


def toctree(*lines):
    return "\n".join(["", "```{toctree}", ":hidden:", *lines, "```", ""])


def add_contents(app, name, source):
    if name == app.config.root_doc:
        for caption, text in SECTION.findall(source[0]):
            pages = [f"{title} <{page}>" for title, page in ITEM.findall(text)]
            source[0] += toctree(f":caption: {caption}", "", *pages)
    elif name == COURSE:
        source[0] += toctree(":glob:", "", "*")
    elif name.startswith("examples/course/solutions/"):  # linked to, but kept out of sight
        app.env.metadata[name]["orphan"] = True


def setup(app):
    app.connect("source-read", add_contents)
