"""Brings files from outside docs/ into the site, so that one link works there and on a code host.

The README and CONTRIBUTING become pages. Any other file that a page links to, such as an example,
becomes a listing under files/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = {ROOT / "README.md": "index.md", ROOT / "CONTRIBUTING.md": "contributing.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files, config):
    for source, uri in PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(source)))
    sources = [Path(page.abs_src_path) for page in files.documentation_pages()]
    linked = {
        (source.parent / link).resolve()
        for source in sources
        for link in LINK.findall(source.read_text(encoding="utf-8"))
    }
    for path in sorted(linked - PAGES.keys()):
        if path.is_file() and path.is_relative_to(ROOT) and not path.is_relative_to(DOCS):
            files.append(File.generated(config, _uri(path), content=_listing(path)))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.abs_src_path is None:  # a listing
        return markdown

    def within_site(link):
        path = (Path(page.file.abs_src_path).parent / link[0]).resolve()
        if not (path.is_file() and path.is_relative_to(ROOT)):
            return link[0]  # for MkDocs to report
        return posixpath.relpath(_uri(path), posixpath.dirname(page.file.src_uri) or ".")

    return LINK.sub(within_site, markdown)


def _uri(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return PAGES.get(path, f"files/{path.relative_to(ROOT).as_posix()}.md")


def _listing(path):
    language, text = path.suffix[1:] or "text", path.read_text(encoding="utf-8")
    return f"# `{path.relative_to(ROOT).as_posix()}`\n\n````{language}\n{text}\n````\n"
