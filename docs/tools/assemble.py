"""Gathers the site's sources in build/manual, so that one link works there and on a code host.

The README, CONTRIBUTING and the changelog become pages. Any other file that a page links to, such
as an example, becomes a listing under files/.
"""

import posixpath
import re
import shutil
from pathlib import Path

from reference import filled_in

ROOT = Path(__file__).resolve().parents[2]
DOCS, OUT = ROOT / "docs", ROOT / "build" / "manual"
PAGES = {ROOT / "README.md": "index.md"}
PAGES |= {ROOT / f"{name}.md": f"{name.lower()}.md" for name in ("CONTRIBUTING", "CHANGELOG")}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def main():
    shutil.rmtree(OUT, ignore_errors=True)
    shutil.copytree(DOCS, OUT, ignore=shutil.ignore_patterns("tools"))
    for page in [*DOCS.rglob("*.md"), *PAGES]:
        write(page, filled_in(with_links_in_site(page)))


def with_links_in_site(page):
    def within_site(link):
        path = (page.parent / link[0]).resolve()
        if not (path.is_file() and path.is_relative_to(ROOT)):
            return link[0]  # for the build to report
        if not (path.is_relative_to(DOCS) or path in PAGES):
            write(path, listing(path))
        return posixpath.relpath(uri(path), posixpath.dirname(uri(page)) or ".")

    return LINK.sub(within_site, page.read_text(encoding="utf-8"))


def uri(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return PAGES.get(path, f"files/{path.relative_to(ROOT).as_posix()}.md")


def listing(path):
    language, text = path.suffix[1:] or "text", path.read_text(encoding="utf-8")
    return f"# `{path.relative_to(ROOT).as_posix()}`\n\n````{language}\n{text}\n````\n"


def write(path, markdown):
    (target := OUT / uri(path)).parent.mkdir(parents=True, exist_ok=True)
    target.write_text(markdown, encoding="utf-8")


if __name__ == "__main__":
    main()
