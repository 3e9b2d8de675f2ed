"""MkDocs hooks that make the manual's links work on the site as they do in the repository.

Pages link to files outside docs/, such as the README and source files, which MkDocs would not
publish. Each of those files becomes a page, and every link is pointed at its target's page.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# The path in a relative Markdown link, without its anchor.
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig, **_: Any) -> Files:
    """Give the site the manual's pages and every file that they link to, with their links rewritten."""
    waiting = [ROOT / "README.md", *DOCS.rglob("*.md")]
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done:
            continue
        done.add(path)
        if path.suffix == ".md":
            text, targets = _rewrite_links(path)
            waiting += targets
        elif path.is_relative_to(DOCS):
            continue  # MkDocs copies pictures itself.
        else:
            text = _source_page(path)
        name = _site_name(path)
        if path.is_relative_to(DOCS):
            files.remove(files.src_uris[name])
        files.append(File.generated(config, name, content=text))
    return files


def _site_name(path: Path) -> str:
    """Return the place of a repository's file among the site's sources."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path == ROOT / "README.md":
        return "index.md"
    if path.suffix == ".md":
        return path.name.lower()
    return f"source/{path.relative_to(ROOT)}.md"


def _rewrite_links(page: Path) -> tuple[str, list[Path]]:
    """Return a page's text with links for the site, and the files that it links to."""
    targets = []

    def site_link(match: re.Match[str]) -> str:
        target = (page.parent / match[0]).resolve()
        if not target.is_file():
            return match[0]  # MkDocs reports the broken link.
        targets.append(target)
        return posixpath.relpath(_site_name(target), posixpath.dirname(_site_name(page)) or ".")

    return LINK.sub(site_link, page.read_text(encoding="utf-8")), targets


def _source_page(path: Path) -> str:
    """Return a page that shows a source file, and that the site's search leaves out."""
    header = f"---\nsearch: {{exclude: true}}\n---\n# `{path.relative_to(ROOT)}`"
    return f"{header}\n\n````{path.suffix.lstrip('.')}\n{path.read_text(encoding='utf-8')}````\n"
