"""The pages, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from fedmix.report import report_on, write_report
from support.federation import small
from support.pages import AWKWARD, monitored, train_pictures

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page = browser.new_page()
    yield page
    page.close()


def open_self_contained(page, path):
    """Fails if the page fetches anything, logs anything or is wider than a phone."""
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(path.as_uri())
    assert (requests, messages) == ([path.as_uri()], [])
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    expect(page.get_by_role("img", name="Curves")).to_be_visible()


def test_the_report_draws_its_images_and_shows_names_as_text(lab, page):
    open_self_contained(page, write_report(train_pictures(lab)))
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [5] + [6] * 3
    assert sorted(page.locator(".classes span").all_inner_texts()) == sorted(AWKWARD)


def test_a_comparison_has_a_row_for_each_experiment(lab, page):
    runs = [lab.train(small({"method.name": name}), name).path for name in ("fedavg", "fedmix")]
    open_self_contained(page, report_on(runs, lab.root / "both.html"))
    assert page.locator(".rows b").all_inner_texts() == ["fedavg", "fedmix"]


def test_the_live_page_follows_a_run_and_says_when_it_is_gone(lab, caplog, page):
    with monitored(lab, caplog, small()) as (server, port):
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.get_by_text("Waiting for a worker to join.")).to_be_visible()
        server.worker()
        expect(page.get_by_text("Round 2 of 2")).to_be_visible()
        expect(page.get_by_role("cell", name="worker-1")).to_be_visible()
        expect(page.get_by_role("img", name="Curves")).to_be_visible()
        expect(page.locator("#gone")).to_be_hidden()
    expect(page.locator("#gone")).to_be_visible()
