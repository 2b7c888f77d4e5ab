"""Sphinx's settings for `make docs`. The site's source folder is the repository's root."""

import inspect
import posixpath
import re
import shutil
from importlib import metadata
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.util.docutils import SphinxRole
from sphinx.util.inspect import stringify_signature

project = html_title = "tf_sparse"
release = metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/**"]
myst_heading_anchors = 4  # as GitHub makes them
smartquotes = False

html_theme = "furo"
html_copy_source = html_show_copyright = False

add_module_names = False  # the objects that calls return are defined in private modules
autodoc_typehints = "none"  # most say `Any`, where the docstring says what is meant
default_role = "code-or-link"
maximum_signature_line_length = 100
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# These pages list others in a table, which reads well in the repository too. The menu follows their
# links, and then has any other page of the folder.
MENUS = {"README": "docs", "docs/reference": "docs/reference"}


def add_menu(app, page, source):
    if page in MENUS:
        links = re.findall(r"^\| \[.*?\]\(([\w/-]+)\.\w+\)", source[0], re.MULTILINE)
        linked = [posixpath.join(posixpath.dirname(page), link) for link in links]
        others = [name for name in app.env.found_docs if posixpath.dirname(name) == MENUS[page]]
        entries = "".join(f"/{name}\n" for name in dict.fromkeys([*linked, *sorted(others)]))
        source[0] += f"\n```{{toctree}}\n:hidden:\n{entries}```\n"


class CodeOrLink(SphinxRole):
    """Shows a docstring's `text` as code, which is a link if it names something in the reference.

    A plain word is never a link, because it is more often an argument than the method of that name.
    """

    def run(self):
        code = nodes.literal(self.rawtext, self.text)
        if not re.fullmatch(r"\w+(\.\w+)*", self.text) or re.fullmatch("[a-z]+", self.text):
            return [code], []
        link = addnodes.pending_xref("", code, refdomain="py", reftype="obj", reftarget=self.text)
        link["py:module"], link["py:class"] = "tf_sparse", self.env.ref_context.get("py:class")
        if self.text[0].isupper():
            link["refspecific"] = True  # a class is found in any module
        link["refwarn"] = bool(re.match(r"(tf_sparse|[A-Z]\w+)\.", self.text))
        self.set_source_info(link)
        return [link], []


def signature_of_layer(app, what, name, thing, options, signature, result):
    """Shows the arguments of `__init__`, where autodoc has found those of Keras's `__new__`."""
    if what == "class" and signature == "(*args, **kwargs)":
        found = inspect.signature(thing.__init__.__get__(thing))
        return stringify_signature(found, False, False), None


def add_front_page(app, error):
    if not error and app.builder.name == "html":
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.add_role("code-or-link", CodeOrLink())
    app.connect("source-read", add_menu)
    app.connect("autodoc-process-signature", signature_of_layer)
    app.connect("build-finished", add_front_page)
