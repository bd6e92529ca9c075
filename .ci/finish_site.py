"""Give the built site what Quarto has no setting for: its own search, and no script from another host."""

import html
import json
import re
import shutil
import sys
from pathlib import Path

import tensorkit

# Quarto loads these from a CDN for any HTML output, in case it is a widget. Ours are plain tables.
WIDGET_SCRIPTS = re.compile(
    r"<script[^>]*(?:requirejs|require\.js|jquery)[^>]*></script>|<script[^>]*>define\('jquery'.*?</script>"
)


def drop_widget_scripts(page: Path) -> None:
    page.write_text(WIDGET_SCRIPTS.sub("", page.read_text(encoding="utf-8")), encoding="utf-8")


def rank_the_reference_first(index: Path) -> None:
    """A page on how it works is found by its title and its problem. Its source would outrank the reference."""
    entries = json.loads(index.read_text(encoding="utf-8"))
    kept = [entry for entry in entries if not is_internal(entry) or not entry["section"]]
    for entry in filter(is_internal, kept):
        entry.update(inner=True, text=entry["text"].partition("Exported source")[0][:300])
    for entry in kept:
        if not entry["section"]:  # a page's opening
            page = entry["href"].partition("#")[0]
            entry["subtitle"] = subtitle_of(index.parent / page)
            entry["text"] = f"{entry['subtitle']}\n{entry['text']}"
            entry["href"] = f"{page}#title-block-header"  # or Quarto would put it above a section that matches better
    index.write_text(json.dumps(kept), encoding="utf-8")


def subtitle_of(page: Path) -> str:
    found = re.search(r'<div class="description">(.*?)</div>', page.read_text(encoding="utf-8"), re.DOTALL)
    return html.unescape(re.sub(r"<[^>]*>", "", found[1])).strip() if found else ""


def is_internal(entry: dict) -> bool:
    is_reference = entry["section"] in tensorkit.__all__
    return not is_reference and entry.get("crumbs", [])[:1] == ["How it works"] and "/" in entry["href"]


if __name__ == "__main__":
    site = Path(sys.argv[1])
    for page in site.rglob("*.html"):
        drop_widget_scripts(page)
    rank_the_reference_first(site / "search.json")
    (engine,) = site.glob("site_libs/quarto-search/fuse*.js")
    shutil.copy("nbs/search.js", engine)
