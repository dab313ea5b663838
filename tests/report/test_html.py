"""The report, as a browser sees it."""

import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from evenhand._report.html import render_report

PHONE_WIDTH, DESKTOP_WIDTH = 360, 1100
LIST_CLIPPED_CELLS = """() => [...document.querySelectorAll('td:not(.plot), th, .key div')]
    .filter(cell => cell.scrollWidth > cell.clientWidth + 1).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def open_report(browser, tmp_path_factory):
    """Open a result's report, and assert that it causes no request, console message or error."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    for event_name in ("console", "pageerror", "dialog"):
        page.on(event_name, lambda event: events.append(event))

    def open_report(result, width=DESKTOP_WIDTH):
        path = tmp_path_factory.mktemp("report") / "report.html"
        result.save(path)
        events.clear()
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        return page

    return open_report


def test_report_has_figures_and_fits_phone_width(open_report, result):
    page = open_report(result, PHONE_WIDTH)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
    assert page.evaluate(LIST_CLIPPED_CELLS) == []
    assert page.locator("script, link[rel=stylesheet], img, iframe").count() == 0
    assert page.locator("figure tbody svg").first.bounding_box()["width"] > PHONE_WIDTH * 0.7
    assert page.locator("figure svg circle").count() > 0
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


def test_findings_fit_first_screen(open_report, get_result):
    page = open_report(get_result("outcome"))
    findings = page.locator("#findings li")
    *gaps, robustness = findings.all_inner_texts()
    assert gaps and all("95% interval" in gap for gap in gaps)
    assert "A column that the table lacks" in robustness
    assert findings.last.bounding_box()["y"] < 750


def test_dot_position_matches_estimate(open_report, get_result):
    def get_center_x(element):
        box = element.bounding_box()
        return box["x"] + box["width"] / 2

    result = get_result("outcome")
    figure = open_report(result).locator("#rates figure")
    zero, ten = (get_center_x(figure.get_by_text(tick, exact=True)) for tick in ("0%", "10%"))
    positions = [
        (get_center_x(dot) - zero) / (ten - zero) / 10 for dot in figure.locator("circle").all()
    ]
    rates = [row.estimate for row in result.rows if row.metric == "rate"]
    assert positions == pytest.approx(rates, abs=0.005)


def test_labels_are_escaped(open_report, markup_case):
    result, labels = markup_case
    text = open_report(result).inner_text("main")
    assert all(label in text for label in labels)
    assert "<script" not in result._repr_html_()


def test_pdf_has_expected_page_count(open_report, get_result):
    pages = re.findall(rb"/Type /Page\b", open_report(get_result("outcome")).pdf(format="A4"))
    assert 3 <= len(pages) <= 7


@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        (
            "explained",
            "gaps robustness split rates attribution regression thresholds overlap learners",
        ),
        ("pay", "gaps robustness split rates regression overlap"),
        (
            "intersections",
            "gaps robustness split rates intersections regression thresholds overlap learners",
        ),
        (
            "model",
            "gate model_gaps model_rates amplification model_thresholds calibration"
            " gaps rates intersections",
        ),
        ("impact", "gate impact shortfall local_law_144 intersections"),
        ("scores", "impact shortfall local_law_144"),
    ],
)
def test_sections_match_analysis(get_result, kind, sections):
    section_ids = re.findall(r'<section id="(\w+)"', render_report(get_result(kind)))
    common_ids = ("findings", "notes", "meanings", "record")
    assert [
        n for n in section_ids if n not in common_ids and "further" not in n
    ] == sections.split()


def test_notebook_styles_are_scoped(get_result):
    [styles] = re.findall(r"<style>(.*?)</style>", get_result("outcome")._repr_html_(), re.DOTALL)
    selectors = re.findall(r"^\s*([^@\s{][^{\n]*)\{", styles, re.MULTILINE)
    assert len(selectors) > 10
    assert all(selector.startswith(".evenhand") for selector in selectors)
