"""The built site, in a real browser. `make test-site` builds it first."""

import functools
import json
import os
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import tensorkit

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
SITE = ROOT / "_docs"
PAGES = sorted(path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html"))
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 700}


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address():
    assert PAGES, "there is no site; run make docs"
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = [os.environ.get("BROWSER_PATH", "chromium"), "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "these tests need Chromium or Chrome, on the PATH or in BROWSER_PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser, address):
    """A tab that notes errors and requests to other hosts, and lets none of those out."""
    page = browser.new_page()
    page.problems = []
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.route(
        lambda url: not url.startswith(address), lambda route: (page.problems.append(route.request.url), route.abort())
    )
    return page


@pytest.fixture
def visit(tab, address):
    def go(path, size=DESKTOP):
        tab.set_viewport_size(size)
        tab.goto("about:blank")
        tab.problems.clear()
        tab.goto(address + path)
        tab.wait_for_function("!document.querySelector('pre.mermaid-js')")  # each gives way to its drawing
        return tab

    return go


FAULTS = """() => {
    const all = selector => [...document.querySelectorAll(selector)];
    const ids = all("[id]").filter(node => !node.closest("svg")).map(node => node.id);
    return [
        ...ids.filter((id, at) => ids.indexOf(id) !== at).map(id => `the id ${id} is used twice`),
        ...all("main img").filter(image => !image.alt).map(image => `${image.src} has no alt text`),
        ...all("main pre.sourceCode, main div.sourceCode").filter(code => code.scrollWidth > code.clientWidth + 2)
            .map(code => `code is clipped: ${code.innerText.slice(0, 40)}`),
        ...all("main pre.sourceCode code > span > span").filter(word => [...word.getClientRects()].some(
            box => box.width && box.left < word.closest("div.sourceCode").getBoundingClientRect().left))
            .map(word => `code is cut off on the left: ${word.innerText}`),
        ...all("main .cell-output-display img").filter(image => !image.closest("figure")?.querySelector("figcaption"))
            .map(image => `${image.src} has no caption`),
        ...all("main p, main li, main td").filter(text => /\\]\\([\\w.\\/#-]+\\.(ipynb|html)/.test(text.innerText))
            .map(text => `raw Markdown: ${text.innerText.slice(0, 40)}`),
        ...all("main .cell-output").filter(output => /cell:\\d/.test(output.innerText) && !all(".numberSource").length)
            .map(output => `no line has a number: ${output.innerText.slice(0, 40)}`),
        ...all("main .cell-output").filter(output => /cell:\\d/.test(output.innerText) && !all(".line-note").length)
            .map(output => `cell:N is not explained: ${output.innerText.slice(0, 40)}`),
        ...all("main pre").filter(block => /^\\s*(```|flowchart |graph [A-Z]{2}|digraph )/.test(block.innerText))
            .filter(block => !block.closest(".cell-output-stdout"))
            .map(block => `a diagram is not drawn: ${block.innerText.slice(0, 40)}`),
        ...all("main pre").filter(block => /^(!|%%|Writing \\S+\\s*$)/.test(block.textContent))
            .map(block => `only a notebook has this: ${block.textContent.slice(0, 40)}`),
        ...all("main td:nth-child(3):not([data-heading])").map(cell => `on a phone, no heading: ${cell.innerText}`),
        ...all("main td").filter(cell => cell.innerText.includes("\\\\|")).map(cell => `an escape: ${cell.innerText}`),
        ...all("main td").filter(cell => /[\\u2018\\u2019\\u201c\\u201d]/.test(cell.innerText))
            .map(cell => `curly quotes: ${cell.innerText.slice(0, 40)}`),
        ...(document.querySelector("link[rel=icon]") ? [] : ["no favicon"]),
    ];
}"""

# Those of the nodes that a reader must scroll sideways to see, or cannot see whole.
OUT_OF_VIEW = """nodes => nodes.filter(node => {
    const box = node.getBoundingClientRect(), page = document.querySelector("main").getBoundingClientRect();
    const beyond = Math.max(page.left - box.left, box.right - page.right, node.scrollWidth - node.clientWidth);
    return box.width && beyond > 2;
}).map(node => node.innerText.slice(0, 40))"""
TEXT_THAT_WRAPS = "main td, main th, main .cell-output pre, main pre.signature, main pre.sh"


@pytest.mark.parametrize("path", PAGES)
def test_a_page_is_clean_offline_and_fits_a_desktop_and_a_phone(visit, path):
    page = visit(path)
    assert page.evaluate(FAULTS) == []
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.eval_on_selector_all(TEXT_THAT_WRAPS, OUT_OF_VIEW) == []
        assert page.inner_text(".navbar-title") == f"tensorkit {tensorkit.__version__}"
    assert page.problems == []


def first_results(page, query):
    page.fill(".aa-Input", "")
    page.wait_for_selector(".search-result-link", state="detached")
    page.fill(".aa-Input", query)
    page.wait_for_selector(".search-result-link")
    return page.eval_on_selector_all(".search-result-link", "links => links.map(link => link.pathname + link.hash)")


@pytest.fixture
def search(visit):
    page = visit("index.html")
    page.click("#quarto-search button")
    return functools.partial(first_results, page)


def test_a_search_for_a_public_name_finds_its_reference_first(search):
    found = {name: search(name)[0] for name in tensorkit.__all__}
    modules = {name: getattr(tensorkit, name).__module__.removeprefix("tensorkit") for name in found}
    assert found == {name: f"{module.replace('.', '/')}.html#{name.lower()}" for name, module in modules.items()}


@pytest.mark.parametrize(
    ("query", "page"),
    [
        ("install", "/index.html#install-with-pip"),
        ("pip", "/index.html#install-with-pip"),
        ("architecture", "/contributing.html#architecture"),
        ("dataframe missing values", "/construct/constructor.html#dataframe-missing-values"),
        ("DataFrame with missing values", "/construct/constructor.html#dataframe-missing-values"),
        ("unknown verdict", "/provenance/scope.html#"),
        ("hugging face constrain", "/constraints/modules.html#"),
        ("exit status", "/command.html#"),
        ("exit code", "/command.html#"),
        ("migration", "/migrating.html#"),
        ("How can I keep a parameter positive?", "/constraints/classes.html#positive"),
        ("which checkpoint saw my data, do you think?", "/tutorials/finetune.html#"),
        ("installation", "/index.html#install-with-pip"),
        ("changelog", "/upgrading.html#"),
        ("How do I install it?", "/index.html#install-with-pip"),
    ],
)
def test_a_search_for_a_task_finds_its_page(search, query, page):
    assert search(query)[0].startswith(page)


@pytest.mark.parametrize(
    ("typed", "written"), [("NaNs", "NaN"), ("huggingface", "Hugging Face"), ("optimizers", "optimiser")]
)
def test_a_search_finds_another_form_of_a_word(search, typed, written):
    assert search(typed)[0] in search(written)[:5]


def test_a_search_matches_words_and_puts_the_manual_before_inner_pages(search):
    entries = {f"/{entry['href']}": entry for entry in json.loads((SITE / "search.json").read_text(encoding="utf-8"))}
    for link in search("NaN"):
        assert re.search(r"(\b|_)nan", " ".join(entries[link][part] for part in ("title", "section", "text")), re.I)
    is_inner = ["inner" in entries[link] for link in search("pandas")]
    assert any(is_inner) and not any(is_inner[:10])


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_sidebar_leads_to_a_reference_whose_heading_can_be_seen(visit, size):
    page = visit("index.html", size)
    sections = page.locator("#quarto-sidebar .sidebar-menu-container > ul > li > div .menu-text")
    assert sections.all_text_contents() == ["Start", "Tutorials", "Reference", "How it works"]
    if size is PHONE:
        page.click(".quarto-btn-toggle")
    sections.nth(2).click()
    page.click("#quarto-sidebar >> text=API index")
    page.click("main a:has(code:text-is('unconstrain'))")
    page.wait_for_function("location.hash === '#unconstrain' && scrollY > 0")
    page.wait_for_timeout(600)  # the top bar slides
    bar, heading = (page.locator(part).bounding_box() for part in ("#quarto-header", "#unconstrain > h2"))
    assert bar["y"] + bar["height"] <= heading["y"] + 1 < size["height"] / 2


def test_a_name_links_only_if_it_is_public(visit):
    for path in ("syncs/scopes.html", "contributing.html", "constraints/modules.html"):
        linked = visit(path).locator("main a[href*='.html#']:has(code)").all_text_contents()
        assert linked and {name.split(".")[0].removesuffix("()") for name in linked} <= set(tensorkit.__all__)


def count_diagrams(path):
    notebook = (ROOT / "nbs" / path).with_suffix(".ipynb").read_text(encoding="utf-8")
    return len(re.findall(r'^ *"```\{?mermaid', notebook, re.MULTILINE))


@pytest.mark.parametrize("path", list(filter(count_diagrams, PAGES)))
def test_each_diagram_is_drawn_and_can_be_read_on_a_phone(visit, path):
    page = visit(path, PHONE)
    assert page.locator("main svg:has(.nodeLabel)").count() == count_diagrams(path)
    heights = page.eval_on_selector_all(".nodeLabel", "all => all.map(label => label.getBoundingClientRect().height)")
    assert min(heights) >= 12


@pytest.mark.parametrize("path", [path for path in PAGES if "<img" in (SITE / path).read_text(encoding="utf-8")])
def test_no_plot_is_shrunk_past_reading_on_a_phone(visit, path):
    scale = (
        'all => all.map(plot => plot.getBoundingClientRect().width / (plot.getAttribute("width") ?? plot.naturalWidth))'
    )
    assert min(visit(path, PHONE).eval_on_selector_all("main img", scale)) >= 0.7


RATIOS = """cells => cells.filter(cell => /ratio/.test(cell.closest("table").rows[0].cells[cell.cellIndex].textContent))
    .filter(cell => cell.textContent).map(cell => {
        const {left, right, width} = cell.getBoundingClientRect();
        const heading = cell.closest("table").rows[0].cells[cell.cellIndex];
        const isNamed = heading.checkVisibility() || /ratio/.test(getComputedStyle(cell, "::before").content);
        return width > 0 && left >= 0 && right <= innerWidth && isNamed;
    })"""


def test_each_ratio_of_the_benchmarks_is_in_view_with_its_heading_on_a_phone(visit):
    in_view = visit("benchmarks.html", PHONE).eval_on_selector_all("main td", RATIOS)
    assert len(in_view) > 50 and all(in_view)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_copy_button_of_a_command_gives_a_line_for_a_shell(visit, size):
    page = visit("command.html", size)
    page.context.grant_permissions(["clipboard-read"])
    page.locator(".code-copy-outer-scaffold:has(pre.sh) button").first.click()
    assert re.match(r"tensorkit \w+ ", page.evaluate("navigator.clipboard.readText()"))


def test_the_home_page_leads_to_track_trainer_and_on_to_seen(visit):
    page = visit("index.html")
    page.click("main a:has-text('track_trainer')")
    page.click("main a:has-text('tensorkit seen') >> nth=0")
    page.wait_for_url("**/command.html#seen")


@pytest.mark.parametrize("path", ["benchmarks.html", "migrating.html", "contributing.html"])
def test_a_name_of_another_library_does_not_link_to_ours(visit, path):
    before = visit(path).eval_on_selector_all("main a:has(code)", "links => links.map(a => a.previousSibling?.data)")
    assert not [text for text in before if re.search(r"(GPyTorch|Pyro|fastai).s $", text or "")]


def test_every_ratio_of_the_benchmarks_has_one_direction(visit):
    headings = visit("benchmarks.html").locator("main th").all_text_contents()
    assert headings.count("ratio") >= 8 and not [heading for heading in headings if re.search("speed|times", heading)]


def test_no_name_in_the_api_index_is_split_on_a_phone(visit):
    split = "names => names.filter(name => name.getClientRects().length > 1).map(name => name.innerText)"
    assert [name for name in visit("api.html", PHONE).eval_on_selector_all("td code", split) if " " not in name] == []


def test_the_fine_tune_tutorial_shows_no_cell_that_downloads(visit):
    cells = visit("tutorials/finetune.html").locator("main pre.sourceCode").all_text_contents()
    assert cells and not [cell for cell in cells if "distilbert/" in cell]
