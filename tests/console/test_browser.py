import pytest
from playwright.sync_api import expect

from tests.console.console_client import ADVERSARIAL_NAMES, get_results_path
from tests.support.browser import fetch_npm_file, launch_chromium, serve_site
from tests.support.process import wait_until
from tests.support.service import ADMIN_KEY, Service
from tests.support.stores import Postgres

DESKTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
BROWSER_USER_AGENT = "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0 Safari/537.36"


@pytest.fixture(scope="module")
def shared_page(embedded):
    with (
        launch_chromium() as browser,
        browser.new_context(base_url=embedded.url, user_agent=BROWSER_USER_AGENT) as context,
    ):
        context.request.post("/console/sign-in", form={"key": ADMIN_KEY})
        context.clock.install()
        yield context.new_page()


@pytest.fixture(scope="module")
def browser_errors(shared_page):
    """Collect dialogs, uncaught script errors and violations of the content security policy."""
    messages = []
    shared_page.on("pageerror", lambda error: messages.append(error.stack))
    shared_page.on("dialog", lambda dialog: messages.append(dialog.dismiss() or dialog.message))
    shared_page.on("console", lambda line: "Security Policy" in line.text and messages.append(line.text))
    return messages


@pytest.fixture
def page(shared_page, browser_errors):
    """Reset the page, which tests share so that Plotly is compiled once. A browser error fails the test."""
    shared_page.emulate_media(color_scheme="light")
    shared_page.set_viewport_size(DESKTOP_VIEWPORT)
    shared_page.mouse.move(0, 0)
    yield shared_page
    shared_page.evaluate("localStorage.clear(), sessionStorage.clear()")
    messages, browser_errors[:] = list(browser_errors), []
    assert not messages


def assert_accessible(page):
    """Run axe-core and check for horizontal overflow, in light mode on a desktop and dark mode on a phone."""
    page.evaluate(fetch_npm_file("axe-core", "4.14.2", "axe.min.js").read_text())
    for scheme, viewport in (("light", DESKTOP_VIEWPORT), ("dark", PHONE_VIEWPORT)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(viewport)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        violations = page.evaluate("axe.run({reporter: 'no-passes', preload: false})")["violations"]
        assert not [(violation["id"], violation["nodes"][0]["html"], scheme) for violation in violations]


def advance_to_next_refresh(page):
    page.clock.fast_forward(5_000)


def read_traces(page, chart):
    element = page.locator(f"[data-chart={chart}]")
    expect(element.locator(".scatterlayer .trace").first).to_be_attached()
    return {
        trace["name"].strip("\u2068\u2069"): trace["y"]
        for trace in element.evaluate("chart => chart.data")
        if "name" in trace
    }


def hover_until_label_appears(chart, label):
    """Hover repeatedly, because a chart that is still being drawn may miss a single mouse move."""
    wait_until(
        lambda: chart.hover() or label in chart.locator(".hoverlayer").text_content(), timeout_seconds=30
    )


def test_creation_form_updates_time_to_verdict_while_typing(page, api):
    page.goto("/console/new")
    for title in ("Time to a verdict", "Policy"):
        page.locator("summary").get_by_text(title, exact=True).click()
    for label, text in {
        "Visitors a day": "5,000",
        "Conversion rate (%)": "3",
        "Expected lift (%)": "15",
    }.items():
        page.get_by_label(label).fill(text)
    plan = api.request_json("POST", "/plan", {"daily_visitors": 5000, "base_rate": 0.03, "lift": 0.15})
    expect(page.locator("#plan output")).to_have_text(plan["summary"])
    page.get_by_label("Control share (%)").fill("0")
    expect(page.locator("#plan output")).to_contain_text("reserves no traffic")


def test_charts_end_at_current_results(page, api, proven_experiment):
    page.goto(get_results_path(proven_experiment))
    shares, estimates, stats = (
        read_traces(page, "share"),
        read_traces(page, "estimate"),
        api.get_stats(proven_experiment),
    )
    for variant in stats["variants"]:
        assert shares[variant["id"]][-1] == variant["weight"]
        assert estimates[variant["id"]][-1] == pytest.approx(variant["estimate"], abs=0.02)
    assert read_traces(page, "gain")["Gain"][-1] == pytest.approx(stats["gain"], abs=1)
    assert_accessible(page)


def test_chart_follows_theme_and_results_when_hovered(page, api):
    """Plotly's hover label has the class `legend`, which charts.js must not take for the page's legend."""
    experiment = api.create_experiment(policy={"type": "fixed"})
    api.choose(experiment)
    page.goto(get_results_path(experiment))
    chart = page.locator("[data-chart=share]")
    assert list(read_traces(page, "share")) == ["blue", "orange"]
    hover_until_label_appears(chart, "orange")
    page.get_by_label("light and dark").dispatch_event("click")
    assert chart.evaluate("chart => chart.data[0].line.color") == "rgb(108, 155, 255)"
    api.request_json("POST", f"/experiments/{experiment}/variants", {"id": "green"})
    api.choose(experiment)
    advance_to_next_refresh(page)
    page.wait_for_function("chart => chart.data.length === 3", arg=chart.element_handle())


def test_results_page_collapses_variants_when_there_are_many(page, large_experiment):
    page.goto(get_results_path(large_experiment))
    shares = read_traces(page, "share")
    assert list(shares)[8:] == ["33 others"]
    assert sum(values[-1] for values in shares.values()) == pytest.approx(1)
    hover_until_label_appears(page.locator("[data-chart=share]"), ADVERSARIAL_NAMES[1][-8:])
    assert_accessible(page)
    expect(page.locator(".variants tbody tr:visible")).to_have_count(8)
    page.get_by_label("Show all 41 variants").check()
    expect(page.locator(".variants tbody tr:visible")).to_have_count(41)


@pytest.mark.parametrize(
    "path", ["/console?q=large", "/console/sign-in", "/console/keys", "{}/settings", "{}/ship"]
)
def test_page_has_no_accessibility_violations(page, large_experiment, path):
    assert page.goto(path.format(get_results_path(large_experiment))).ok
    assert_accessible(page)


def test_creation_form_works_by_keyboard_when_first_submission_is_invalid(page, api):
    page.goto("/console/new")
    expect(page.get_by_label("Id", exact=True)).to_be_focused()
    page.keyboard.type("by keyboard")
    page.keyboard.press("Tab")
    page.keyboard.type("blue\norange\ngreen\n\n")
    expect(page.locator("[aria-invalid][name=id]")).to_be_focused()
    assert_accessible(page)
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("by-keyboard\n")
    expect(page.locator("h1")).to_have_text("by-keyboard")
    created = api.request_json("GET", "/experiments/by-keyboard")
    assert [variant["id"] for variant in created["variants"]] == ["blue", "orange", "green"]


def test_creation_form_describes_decay_splits_pasted_names_and_disables_incompatible_policies(page):
    page.goto("/console/new")
    for title in ("Reward", "Policy"):
        page.locator("summary").get_by_text(title, exact=True).click()
    page.get_by_label("epsilon_decreasing").check()
    page.get_by_role("textbox", name="Decay").fill("0,999")
    expect(page.locator(".policy output")).to_have_text(
        "ε halves every 693 visitors, and reaches its floor of 1% after 4,603."
    )
    page.locator("[name='variants.0.id']").evaluate(
        """input => {
            const clipboardData = new DataTransfer();
            clipboardData.setData("text", "a\\r\\nb\\r\\n\\r\\nc\\r\\n");
            input.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
        }"""
    )
    assert [field.input_value() for field in page.get_by_label("Name", exact=True).all()] == ["a", "b", "c"]
    page.get_by_label("People rank").check()
    expect(page.locator("[value=ucb]")).to_be_disabled()
    expect(page.locator("[value=ppo]")).to_be_enabled()


def test_settings_restore_unsaved_input_and_detect_its_conflict_when_operator_returns(page, api):
    experiment = api.create_experiment()
    page.goto(f"{get_results_path(experiment)}/settings")
    page.get_by_label("Traffic (%)").fill("40")
    page.get_by_role("button", name="Add another attribute").click()
    page.locator("[name='context.1.name']").fill("device")
    page.locator("[name='context.1.values']").fill("mobile")
    page.get_by_role("link", name="Retire").click()
    api.request_json("PATCH", f"/experiments/{experiment}", {"traffic": 0.05, "description": "theirs"})
    page.go_back()
    expect(page.get_by_label("Traffic (%)")).to_have_value("40")
    expect(page.get_by_role("textbox", name="Description")).to_have_value("theirs")
    page.get_by_role("button", name="Save changes").click()
    expect(page.locator(".error")).to_contain_text("changed this to “5”")
    page.get_by_role("button", name="Save changes").dblclick()
    expect(page.get_by_role("status")).to_have_text("Settings saved.")
    saved = api.request_json("GET", f"/experiments/{experiment}")
    assert (saved["traffic"], saved["description"], saved["context"]) == (
        0.4,
        "theirs",
        {"device": ["mobile"]},
    )
    assert page.evaluate("sessionStorage.length") == 0


def test_creation_form_restores_input_when_operator_leaves_after_an_error(page):
    page.goto("/console/new")
    page.get_by_label("Name", exact=True).first.fill("a, b, c")
    page.locator("summary").get_by_text("Schedule", exact=True).click()
    page.get_by_label("Finish as soon as").check()
    page.get_by_role("button", name="Create and start").click()
    page.locator("[aria-invalid][name=id]").fill("unsaved")
    page.goto("/console/keys")
    page.goto("/console/new")
    expect(page.get_by_label("Finish as soon as")).to_be_checked()
    assert [field.input_value() for field in page.get_by_label("Name", exact=True).all()] == ["a", "b", "c"]
    page.get_by_role("link", name="Discard it").click()
    expect(page.get_by_label("Id", exact=True)).to_be_empty()


def test_refresh_preserves_focused_button(page, api):
    experiment = api.create_experiment()
    page.goto(get_results_path(experiment))
    page.get_by_role("button", name="Pause").focus()
    api.request_json("POST", f"/experiments/{experiment}/pause")
    advance_to_next_refresh(page)
    expect(page.locator(".state")).to_have_text("Paused")
    expect(page.get_by_role("button", name="Pause")).to_be_focused()
    api.request_json("DELETE", f"/experiments/{experiment}")
    advance_to_next_refresh(page)
    expect(page.locator("#stale")).to_contain_text("has been deleted")


def test_refresh_pauses_with_warning_when_text_is_selected(page, api):
    experiment = api.create_experiment(policy={"type": "fixed"})
    api.choose(experiment)
    page.goto(get_results_path(experiment))
    read_traces(page, "share")
    page.keyboard.press("ControlOrMeta+a")
    api.request_json("POST", f"/experiments/{experiment}/variants", {"id": "green"})
    advance_to_next_refresh(page)
    expect(page.locator("#stale")).to_contain_text("while you have text selected")
    expect(page.locator("#legend li")).to_have_text(["blue", "orange", "Times are UTC"])
    page.get_by_label("light and dark").dispatch_event("click")
    page.locator("#connect-title").select_text()
    advance_to_next_refresh(page)
    expect(page.locator("#legend li")).to_have_text(["blue", "orange", "green", "Times are UTC"])
    expect(page.locator("#stale")).to_be_hidden()
    assert page.evaluate("String(getSelection())") == "Connect your code"


def test_refresh_shows_segments_when_context_is_added(page, api):
    experiment = api.create_experiment()
    page.goto(get_results_path(experiment))
    api.request_json("PATCH", f"/experiments/{experiment}", {"context": {"device": ["mobile"]}})
    advance_to_next_refresh(page)
    expect(page.locator(".attributes")).to_have_text("device No traffic yet")


def test_experiment_list_filters_while_typing_and_preserves_focused_row(page, api):
    first = api.create_experiment(description="a needle")
    page.goto("/console")
    page.get_by_role("searchbox").press_sequentially("needle")
    expect(page.locator("tbody th a")).to_have_text([first])
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("link", name=first).focus()
    second = api.create_experiment(description="another needle")
    advance_to_next_refresh(page)
    expect(page.locator("tbody th a")).to_have_text([second, first])
    expect(page.get_by_role("link", name=first)).to_be_focused()
    api.request_json("DELETE", f"/experiments/{first}")
    third = api.create_experiment(description="a third needle")
    advance_to_next_refresh(page)
    expect(page.locator("tbody th a")).to_have_text([third, second])


def test_theme_persists_after_reload(page):
    page.goto("/console/sign-in")
    page.get_by_label("light and dark").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_label("light and dark").click()
    expect(page.locator("html")).to_have_css("color-scheme", "light dark")


def test_browser_snippet_runs_and_its_origin_cannot_submit_console_forms(page, admin_client, embedded, api):
    experiment = api.create_experiment(reward={"source": "browser"}, context={"device": ["mobile"]})
    console = admin_client.open_page(get_results_path(experiment))
    attributes = f'"{api.create_key("browser")}" data-timeout="30000"'
    snippet = console.select_one("#snippet-Browser").get_text().replace('"BROWSER_KEY"', attributes)
    form = console.select_one("#pause").find_parent("form")
    form["action"] = embedded.url + form["action"]
    with serve_site({"/": f"{snippet}{form}"}) as shop:
        page.goto(shop)
        page.wait_for_function("() => window.converted")
        page.evaluate("converted()")
        wait_until(lambda: api.get_total(experiment, "conversions") == 1)
        page.get_by_text("Pause").click()
        expect(page.locator("main")).to_contain_text("sent from another site")
    stats = api.get_stats(experiment)
    assert (stats["state"], stats["context"]["segments"][0]["context"]) == ("running", {"device": "mobile"})


def test_onboarding_preserves_form_input_when_database_is_down(page):
    with Postgres() as postgres, Service(database_url=postgres.create_database()) as service:
        page.goto(service.url)
        page.get_by_label("Key").fill(ADMIN_KEY)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Create your first experiment").click()
        page.get_by_label("Id", exact=True).fill("first")
        page.get_by_label("Name").first.fill("blue, orange")
        postgres.stop()
        page.get_by_role("button", name="Create and start").click()
        expect(page.get_by_role("alert")).to_contain_text("unreachable")
        with page.context.new_page() as other_page:
            assert other_page.goto(f"{service.url}/console").status == 503
            expect(other_page.locator("h1")).to_have_text("Results are unavailable")
            postgres.start()
            wait_until(lambda: service.api.get("/changes").is_success)
            advance_to_next_refresh(other_page)
            expect(other_page.locator("h2")).to_have_text("No experiments yet")
        page.get_by_role("button", name="Create and start").click()
        expect(page.locator("h1")).to_have_text("first")
        postgres.stop()
        advance_to_next_refresh(page)
        expect(page.locator("#stale")).to_contain_text("The database is unreachable. These results are from")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("status")).to_contain_text("a copy of your cookie may work")
        assert not [
            cookie for cookie in page.context.cookies() if cookie["name"].endswith(f"_{service.port}")
        ]
        assert "Traceback" not in service.log
