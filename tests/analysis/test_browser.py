"""The report as Chromium renders it."""

import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import ray_persona
from tests.analysis.markup_corpus import GROUPS, LABELS, POST_SUFFIX

EXPECTED_CHART_COUNTS = {
    "Effect sizes": 1,
    "Posts over time": 1,
    "Users by their number of posts": 1,
    "The distribution of each score": 3,
    "Reliability against the number of posts": 3,
    "The mean of each group": 3,
    "The scores over time": 2,
    "Post vectors on their first two principal components": 2,
    "Correlations between the scores": 1,
}


@pytest.fixture(scope="module")
def browser_session(request):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs `chromium` on PATH")
    from playwright.sync_api import sync_playwright

    file = Path(ray_persona.report(request.getfixturevalue("full_run")))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        )
        page, messages, requested_urls = browser.new_page(), [], []
        for event in ("console", "pageerror", "dialog"):  # CSP violations are logged to the console
            page.on(event, lambda message: messages.append(str(message)))
        page.on("request", lambda event: requested_urls.append(event.url))
        page.set_default_timeout(300_000)  # ms; allows for a heavily loaded machine
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        yield SimpleNamespace(page=page, messages=messages, requested_urls=requested_urls, file=file)
        browser.close()


def test_charts_render_data(browser_session):
    for aria_label, count in EXPECTED_CHART_COUNTS.items():
        charts = browser_session.page.locator(f"[aria-label='{aria_label}'] svg").all()
        assert len(charts) == count, aria_label
        for chart in charts:
            box = chart.bounding_box()
            assert box["width"] > 300 and box["height"] > 60, aria_label
            # Unlike axes and labels, data marks have a clip path, or are images or filled markers.
            assert chart.evaluate(
                "svg => [...svg.querySelectorAll('[clip-path], image, use[style*=fill]')]"
                ".some(mark => mark.getBoundingClientRect().width > 2)"
            ), aria_label


def test_page_makes_no_requests_and_logs_no_errors(browser_session):
    assert browser_session.messages == []
    assert [url for url in browser_session.requested_urls if not url.startswith("data:")] == [
        browser_session.file.as_uri()
    ]


def test_markup_is_escaped(browser_session):
    page = browser_session.page
    assert page.locator("script, img, u, h1 i, svg b, bdi *").count() == 0
    assert page.locator("h1").inner_text() == "<i>out"
    quotes = page.locator("blockquote").all_inner_texts()
    assert quotes and all(POST_SUFFIX in quote for quote in quotes)
    assert "By <u>community" in page.locator("h3").all_inner_texts()
    assert page.locator("#groups h2").inner_text() == "Differences by <u>community"
    assert set(LABELS) <= set(page.locator("td bdi").all_inner_texts())
    groups = (f"{name} ({count})" for name, count in zip(GROUPS, (21, 13, 6), strict=True))
    assert {*groups, *LABELS} <= set(page.locator("svg text").all_text_contents())


def test_charts_can_be_saved(browser_session):
    page = browser_session.page
    assert page.locator("figure a[download]").count() == sum(EXPECTED_CHART_COUNTS.values())
    with page.expect_download() as download:
        page.locator("#groups a[download]").click()
    assert download.value.suggested_filename == "effect-sizes.svg"
    assert "big5" in {element.text for element in ElementTree.parse(download.value.path()).iter()}


def test_page_omits_user_ids(browser_session):
    text = browser_session.page.locator("body").text_content()
    assert not [name for name in ("HYPERLINK", "zoë", "alert(3)", "user12") if name in text]


def test_page_fits_mobile_viewport(browser_session):
    browser_session.page.set_viewport_size({"width": 400, "height": 800})
    assert browser_session.page.evaluate("document.documentElement.scrollWidth") == 400
    browser_session.page.set_viewport_size({"width": 1280, "height": 720})
