import re
import sys

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import extend_page_timers, launch_chromium
from tests.support.process import Server, wait_until
from tests.support.programs import ROOT
from tests.support.service import ApiClient

COLOURS = {"blue": "rgb(29, 78, 216)", "orange": "rgb(194, 65, 12)"}


class Shop(Server):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def build_command(self):
        return [sys.executable, ROOT / "examples/shop/shop.py", "--port", self.port]


@pytest.fixture(scope="module")
def shop():
    with Shop() as shop:
        yield shop
        processes = shop.list_processes()
        shop.process.terminate()
        assert shop.process.wait(20) == 0
        assert not psutil.wait_procs(processes, timeout=20)[1]
        assert "Traceback" not in shop.log


@pytest.fixture
def api(shop):
    with ApiClient(*re.search(r"(\S+)/console\nadmin key +(\S+)", shop.log).groups()) as api:
        yield api


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def wait_for_enrolment(page):
    """Reload until both experiments have a decision. A stalled service returns the control without one."""
    decisions = "Promise.all(['button', 'headline'].map(name => banditd.choose(name)))"
    wait_until(
        lambda: all(decision["decision_id"] for decision in page.evaluate(decisions)) or not page.reload()
    )


def place_order(page, quantity):
    page.get_by_label("Quantity").fill(str(quantity))
    page.click("#buy")
    expect(page.get_by_role("status")).to_contain_text(f"€{24 * quantity}.00")


def test_shop_shows_variants_and_reports_purchases(shop, api, page):
    extend_page_timers(page).goto(shop.url)
    wait_for_enrolment(page)
    variant = page.wait_for_selector("#buy[data-variant]").get_attribute("data-variant")
    expect(page.locator("#buy")).to_have_css("background-color", COLOURS[variant])
    place_order(page, 2)

    with page.expect_navigation():
        page.click("text=warm")
    expect(page.locator("h1")).to_have_text("Your coffee deserves this mug")
    place_order(page, 5)  # A purchase during a preview must not be counted.

    with page.expect_navigation():
        page.click("#banditd-preview")
    with page.expect_navigation():
        page.click("#reset-visitor")
    wait_for_enrolment(page)
    wait_until(lambda: api.get_total("button", "count") == 2)
    wait_until(lambda: api.get_total("headline", "conversions") == 1)
    assert {row["id"]: row["reward_sum"] for row in api.get_stats("button")["variants"]} == {
        name: 48 * (name == variant) for name in COLOURS
    }
    page.reload()
    expect(page.locator("#button tr", has_text=variant)).to_contain_text("€48")


def test_purchases_are_counted_once_after_outages_and_going_back(shop, api, page):
    page.goto(shop.url)
    wait_for_enrolment(page)
    initial_revenue = api.get_total("button", "reward_sum")
    [_, service] = shop.list_processes()
    service.suspend()
    try:
        page.reload()
        place_order(page, 1)
        page.goto(f"{shop.url}page.js")
        page.go_back()
        place_order(page, 2)

        # The shop stores this order, but the page gets no response.
        page.route("**/checkout", lambda route: route.fetch() and route.abort(), times=1)
        page.get_by_label("Quantity").fill("4")
        page.click("#buy")
        expect(page.get_by_role("status")).to_contain_text("try again")
        place_order(page, 4)
        expect(page.locator("#results")).to_contain_text("not responding")
    finally:
        service.resume()
    place_order(page, 8)
    wait_until(lambda: api.get_total("button", "reward_sum") == initial_revenue + 24 * 15)
