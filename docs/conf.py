"""Sphinx's settings for `make docs`. The site is built from the repository's root, so links are as in a checkout."""

import html
import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

ROOT = Path(__file__).resolve().parents[1]

project = "pserver"
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 6
smartquotes = False

html_theme = "furo"
html_title = "pserver"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False


def add_navigation(app, page, source):
    """Make a group of the navigation from each section of the index, with the pages that its table lists."""
    if page != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        title = section.partition("\n")[0]
        links = re.findall(r"^\| \[(.*?)\]\((.*?)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{text} <{path}>\n" for text, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{entries}```\n"


def link_source_pages(app, doctree):
    """Point each link to a source file at a page that shows it. The parser has made it a download."""
    folder = Path(app.env.docname).parent
    for link in list(doctree.findall(addnodes.download_reference)):
        path = (ROOT / folder / link["reftarget"]).resolve().relative_to(ROOT)
        app.env.metadata[app.env.docname].setdefault("sources", []).append(path)
        address = app.builder.get_relative_uri(app.env.docname, f"source/{path}")
        link.replace_self(nodes.reference("", "", *link.children, refuri=address, internal=True))


def source_pages(app):
    for path in {path for page in app.env.metadata.values() for path in page.get("sources", [])}:
        language = {".py": "python", ".proto": "protobuf", ".yaml": "yaml"}.get(path.suffix, "text")
        code = app.builder.highlighter.highlight_block((ROOT / path).read_text(), language, force=True)
        title = html.escape(str(path))
        yield f"source/{path}", {"title": title, "body": f"<h1>{title}</h1>{code}"}, "page.html"


def add_front_page(app, error):
    if error is None:
        redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
        (app.outdir / "index.html").write_text(redirect)


def setup(app):
    app.connect("source-read", add_navigation)
    # Before Sphinx's own handler, which would copy the downloads.
    app.connect("doctree-read", link_source_pages, priority=100)
    app.connect("html-collect-pages", source_pages)
    app.connect("build-finished", add_front_page)
