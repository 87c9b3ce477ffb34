"""Consent, sign-in, outages, clicks and previews, in Chromium and Firefox."""

import base64
import hashlib
import re
import secrets
from contextlib import closing

import pytest

from banditd.client import Client
from banditd.console.snippets import render_script_tag
from tests.javascript.visitor import (
    BROWSER_REWARD,
    LIST_STORED_KEYS,
    report_purchase,
    wait_for_conversion,
)
from tests.support.process import wait_until

MANY_VARIANTS = [f"v{index}" for index in range(20)]
"""With these, two units rarely get the same variant by chance."""
TEXT_VARIANT = [{"id": "new", "payload": {"text": "New"}}]
UNIT_INPUT = "<input type=hidden data-banditd-unit>"
READ_INPUT = "document.querySelector('input').value"
IS_BUTTON_VISIBLE = "getComputedStyle(document.querySelector('button')).visibility == 'visible'"


def build_form(experiment):
    return f"{UNIT_INPUT}<button data-banditd='{experiment}' data-banditd-reward>Old</button>"


def is_enrolled(api, experiment, unit_id):
    return api.choose(experiment, unit_id, record=False)["decision_id"] is not None


@pytest.fixture
def create_account(embedded, server_key):
    """Return a function that returns a new account's id and its link token."""
    with closing(Client(embedded.url, server_key)) as client:
        yield lambda: (user_id := f"user-{secrets.token_hex(4)}", client.create_link_token(user_id))


@pytest.mark.parametrize(("consent", "has_snippet"), [("false", False), ("pending", True)])
def test_visitor_is_one_unit_when_consent_follows_each_load(visitor, api, consent, has_snippet):
    experiment = api.create_experiment(MANY_VARIANTS)
    body = f"{build_form(experiment)}<script>setTimeout(() => banditd.consent(true), 100)</script>"
    views = set()
    for _ in range(2):
        visitor.open_page(body, consent=consent, has_snippet=has_snippet)
        views.add((visitor.wait_for_variant(), visitor.evaluate(READ_INPUT)))
    [(_, unit_id)] = views
    assert report_purchase(api, unit_id) == {experiment: "counted"}
    assert api.get_total(experiment, "count") == 1


def test_stored_variant_is_shown_when_consent_arrives_during_the_request(visitor, relay, api):
    experiment = api.create_experiment(MANY_VARIANTS)
    decision = visitor.open_page().choose(experiment)
    relay.fault = "late"
    script = f"<script>pending = banditd.choose('{experiment}')</script>"
    visitor.open_page(build_form(experiment) + script, consent="false")
    wait_until(lambda: len(relay.bodies) == 2)
    visitor.evaluate("banditd.consent(true)")
    relay.release.set()
    assert visitor.evaluate("pending") == decision | {"reason": "sticky"}
    assert visitor.wait_for_variant() == decision["variant"]


def test_visitor_is_enrolled_only_after_pending_consent_is_granted(visitor, relay, api):
    experiment = api.create_experiment(MANY_VARIANTS)
    visitor.open_page(build_form(experiment), consent="pending")
    assert visitor.choose(experiment)["reason"] == "pending"
    assert visitor.evaluate(IS_BUTTON_VISIBLE)
    assert visitor.evaluate(LIST_STORED_KEYS) == relay.bodies == []
    visitor.evaluate("banditd.consent(true)")
    variant = visitor.wait_for_variant()
    assert visitor.open_page(build_form(experiment), consent="pending").wait_for_variant() == variant
    assert api.get_total(experiment, "count") == 1


def test_storage_is_empty_when_consent_is_the_string_false(visitor, api):
    visitor.open_page(cookie_domain="127.0.0.1").choose(api.create_experiment())
    visitor.evaluate("banditd.consent('false')")
    assert visitor.choose(api.create_experiment())["reason"] == "assigned"
    assert visitor.evaluate(LIST_STORED_KEYS) == []


def test_storage_is_empty_when_consent_is_withdrawn_in_another_tab(visitor, api):
    visitor.open_page().evaluate("void (sessionStorage['banditd.probe'] = 1)")
    other_page = visitor.page.context.new_page()
    other_page.goto(visitor.origin)
    other_page.evaluate("banditd.consent(false)")
    other_page.close()
    visitor.wait_for("sessionStorage.length == 0")
    assert visitor.choose(api.create_experiment())["reason"] == "assigned"
    assert visitor.evaluate(LIST_STORED_KEYS) == []


def test_page_keeps_its_variants_when_unit_id_is_assigned(visitor, api):
    experiment = api.create_experiment(MANY_VARIANTS, reward=BROWSER_REWARD)
    decision = visitor.open_page(build_form(experiment)).choose(experiment)
    visitor.evaluate("banditd.unitId = 'user-7'")
    assert (visitor.choose(experiment), visitor.evaluate(READ_INPUT)) == (decision, "user-7")
    visitor.wait_for_warning("unitId needs a link token")
    visitor.page.click("button")
    wait_for_conversion(api, experiment)
    assert api.get_total(experiment, "count") == 1


@pytest.mark.parametrize("faults", [[], [503]])
def test_identify_keeps_variants_and_purchase(visitor, relay, api, create_account, faults):
    experiment, (user_id, token) = api.create_experiment(MANY_VARIANTS), create_account()
    variant = visitor.open_page(build_form(experiment)).wait_for_variant()
    relay.faults = faults.copy()
    visitor.evaluate("account => banditd.identify(...account)", [user_id, token])
    assert (visitor.choose(experiment)["variant"], visitor.evaluate(READ_INPUT)) == (variant, user_id)
    visitor.wait_for("localStorage['banditd.linked']")
    assert (
        visitor.open_page(build_form(experiment), unit_id=user_id, token=token).wait_for_variant() == variant
    )
    assert sum("alias" in body for body in relay.bodies) == 1 + len(faults)
    assert report_purchase(api, user_id) == {experiment: "counted"}
    assert api.get_total(experiment, "count") == 1


def test_variant_is_kept_when_the_link_is_slow(visitor, relay, api, create_account):
    experiment, (user_id, token) = api.create_experiment(MANY_VARIANTS), create_account()
    decision = visitor.open_page().choose(experiment)
    relay.faults = ["hold"]
    visitor.open_page(unit_id=user_id, token=token, timeout=4000)
    assert visitor.choose(experiment)["decision_id"] == decision["decision_id"]


def test_accounts_stay_separate_when_they_share_a_browser(visitor, api, create_account):
    experiment = api.create_experiment(MANY_VARIANTS)
    decision_ids = [visitor.open_page().choose(experiment)["decision_id"]]
    for user_id, token in (create_account(), create_account()):
        visitor.open_page(unit_id=user_id, token=token, has_snippet=True)
        decision_ids.append(visitor.choose(experiment)["decision_id"])
    visitor.evaluate("banditd.identify(null)")
    decision_ids.append(visitor.choose(experiment)["decision_id"])
    assert [decision_ids.index(decision_id) for decision_id in decision_ids] == [0, 0, 2, 3]


def test_text_payload_keeps_icons_and_nodes(visitor, api):
    experiment = api.create_experiment(TEXT_VARIANT, visibility="browser")
    icons = '<svg><title>Cart</title></svg><i class="material-icons">search</i><span>★</span>'
    visitor.open_page(
        f"<button data-banditd='{experiment}'>{icons} Old <b class=with-icon>Offer</b></button>"
    )
    visitor.wait_for_variant()
    assert (
        visitor.evaluate("document.querySelector('button').innerHTML")
        == f'{icons} New <b class="with-icon"></b>'
    )
    visitor.evaluate("document.querySelector('button').textContent = 'Saving'")
    assert visitor.evaluate("document.querySelector('button').textContent") == "Saving"


def test_nested_elements_show_their_own_texts(visitor, api):
    outer, inner = (api.create_experiment(TEXT_VARIANT, visibility="browser") for _ in range(2))
    visitor.open_page(f"<h1 data-banditd='{outer}'>Old <a data-banditd='{inner}'>Link</a></h1>")
    visitor.wait_for("document.querySelectorAll('[data-variant]').length == 2")
    assert visitor.evaluate("document.querySelector('h1').textContent") == "New New"


@pytest.mark.parametrize("fault", ["fault", "script_fault"])
def test_snippet_shows_the_control_when_the_service_hangs(visitor, relay, api, fault):
    experiment = api.create_experiment(TEXT_VARIANT, visibility="browser")
    setattr(relay, fault, "hold")
    script = f"<script>pending = banditd.choose('{experiment}', {{ fallback: 'old' }})</script>"
    # This returns at the `load` event, which a hung request must not delay.
    visitor.open_page(build_form(experiment) + script, has_snippet=True, timeout=200)
    assert visitor.evaluate("pending")["variant"] == "old"
    visitor.wait_for(IS_BUTTON_VISIBLE)
    assert visitor.evaluate("performance.now()") < 15_000, "the relay has stopped holding the request"
    relay.release.set()
    visitor.wait_for("!!banditd.subscribe")
    wait_until(lambda: visitor.choose(api.create_experiment())["decision_id"])
    assert visitor.evaluate("document.querySelector('button').textContent") == "Old"
    assert experiment not in report_purchase(api, visitor.evaluate(READ_INPUT))


def test_snippet_hides_elements_and_replays_calls_when_the_script_is_slow(visitor, relay, api):
    experiment, other = api.create_experiment(["only"]), api.create_experiment(context={"plan": ["pro"]})
    relay.script_fault = "hold"
    script = f"""<script>
      [stub, earlyId, banditd.context] = [banditd, banditd.unitId, {{ plan: "pro" }}];
      pending = banditd.choose("{other}");
    </script>"""
    visitor.open_page(f"<button data-banditd='{experiment}'>Old</button>{script}", has_snippet=True)
    assert not visitor.evaluate(IS_BUTTON_VISIBLE)
    relay.release.set()
    assert visitor.evaluate("pending")["reason"] == "assigned"
    assert visitor.evaluate(f"[{IS_BUTTON_VISIBLE}, stub === banditd]") == [True, True]
    [body] = relay.bodies
    assert (body["unit_id"], body["context"]) == (visitor.evaluate("earlyId"), {"plan": "pro"})


def test_snippet_runs_under_a_content_security_policy(visitor, relay, api):
    experiment = api.create_experiment(["only"])
    loader = re.search(r"(?s)>(.*)</script>", render_script_tag(relay.url, "key"))[1]
    digest = base64.b64encode(hashlib.sha256(loader.encode()).digest()).decode()
    policy = f"default-src 'none'; connect-src {relay.url}; script-src {relay.url} 'sha256-{digest}'"
    head = f'<meta http-equiv=content-security-policy content="{policy}">'
    assert visitor.open_page(build_form(experiment), head=head, has_snippet=True).wait_for_variant() == "only"


def test_purchase_is_credited_when_the_script_fails_to_load(visitor, relay, api):
    experiment = api.create_experiment()
    visitor.open_page(build_form(experiment), has_snippet=True).wait_for_variant()
    relay.script_fault = "drop"
    # Another URL bypasses the browser's cache.
    visitor.files["/"] = visitor.files["/"].replace("/banditd.js", "/banditd.js?uncached")
    visitor.page.goto(f"{visitor.origin}/")
    assert visitor.choose(experiment)["reason"] == "fallback"
    assert visitor.evaluate(IS_BUTTON_VISIBLE)
    assert visitor.evaluate(READ_INPUT) == visitor.unit
    visitor.evaluate("html => void (document.body.innerHTML = html)", UNIT_INPUT)
    assert visitor.evaluate(READ_INPUT) == visitor.unit
    assert report_purchase(api, visitor.unit) == {experiment: "counted"}


@pytest.mark.parametrize(("button", "faults"), [("middle", []), ("left", [429, 503])])
def test_click_is_counted_when_pings_are_blocked(visitor, relay, api, button, faults):
    experiment = api.create_experiment(reward=BROWSER_REWARD)
    link = f"<a href=#next data-banditd='{experiment}' data-banditd-reward>Go</a>"
    # A content blocker lets `sendBeacon` report success.
    visitor.open_page(link, head="<script>navigator.sendBeacon = () => true</script>").wait_for_variant()
    relay.faults = faults.copy()
    visitor.page.click("a", button=button)
    wait_for_conversion(api, experiment)


def test_click_is_resent_by_the_next_page_when_it_fails(visitor, relay, api):
    experiment = api.create_experiment(reward=BROWSER_REWARD)
    visitor.files["/next"] = "<p>Next"
    link = f"<a href=/next data-banditd='{experiment}' data-banditd-reward>Go</a>"
    visitor.open_page(link).wait_for_variant()
    relay.fault = 503
    visitor.page.click("a")
    wait_until(lambda: len(relay.bodies) > 1)
    visitor.page.goto(f"{visitor.origin}/next")
    relay.fault = None
    visitor.open_page()
    wait_for_conversion(api, experiment)
    visitor.wait_for("!Object.keys(localStorage).some(key => key.includes('click'))")


def test_visitor_is_credited_only_after_seeing_a_late_variant(visitor, relay, api):
    experiment = api.create_experiment(TEXT_VARIANT, reward=BROWSER_REWARD)
    relay.fault = "late"
    visitor.open_page(build_form(experiment), timeout=800).wait_for(IS_BUTTON_VISIBLE)
    wait_until(lambda: api.get_total(experiment, "count") == 1)
    visitor.page.click("button")
    assert report_purchase(api, visitor.evaluate(READ_INPUT)) == {}
    relay.release.set()
    visitor.wait_for(f"localStorage['banditd.last.{experiment}']")
    assert visitor.evaluate("document.querySelector('button').textContent") == "Old"
    assert api.get_total(experiment, "conversions") == 0

    visitor.evaluate("html => void (document.body.innerHTML = html)", build_form(experiment))
    assert visitor.wait_for_variant() == "new"
    assert report_purchase(api, visitor.evaluate(READ_INPUT)) == {experiment: "counted"}


def test_ineligible_decision_is_requested_again_when_the_context_changes(visitor, relay, api):
    experiment = api.create_experiment(audience={"cart_total": {"gte": 50}, "plan": {"not_in": ["null"]}})
    visitor.open_page(build_form(experiment), context='{"cart_total": 10, "plan": null}')
    assert [visitor.choose(experiment)["reason"] for _ in range(2)] == ["ineligible"] * 2
    visitor.evaluate("banditd.context = { cart_total: 59.9, plan: null }")
    wait_until(lambda: is_enrolled(api, experiment, visitor.unit))
    assert visitor.choose(experiment, context={"cart_total": 0})["reason"] == "assigned"
    assert len(relay.bodies) == 2


@pytest.mark.parametrize("consent", ["true", "false"])
def test_tester_is_not_counted_when_the_preview_moves_to_other_pages(visitor, api, consent):
    experiment = api.create_experiment(reward=BROWSER_REWARD)
    body = f"{build_form(experiment)}<a id=next href='/next?page=2' target=_blank rel=noreferrer>Next</a>"
    body += """<p id=toggle onclick="location.assign(location.pathname == '/' ? '/next' : '/')">Toggle"""
    visitor.write_page("/next", body, consent=consent)
    visitor.open_page(body, consent=consent, query=f"?banditd.{experiment}=orange").page.click("#next")
    new_page = wait_until(lambda: visitor.evaluate("1") and visitor.page.context.pages[1:])[0]
    assert (
        wait_until(lambda: new_page.evaluate("document.querySelector('button')?.dataset.variant")) == "orange"
    )
    new_page.close()

    for path in ("/next", "/"):
        visitor.page.click("#toggle")
        wait_until(lambda path=path: visitor.try_evaluate("location.pathname") == path)
        assert visitor.wait_for_variant() == "orange"
    assert visitor.evaluate("document.querySelector('#banditd-preview').innerText").endswith(": orange)")
    visitor.page.click("button")
    assert api.get_total(experiment, "count") == 0

    visitor.page.click("#banditd-preview")
    wait_until(lambda: api.get_total(experiment, "count") == 1)
    visitor.evaluate("() => { history.pushState(null, '', '/cart'); banditd.consent(true) }")
    assert visitor.evaluate("document.querySelector('#banditd-preview')") is None


@pytest.mark.parametrize("has_snippet", [False, True])
def test_variant_appears_without_a_transition(visitor, relay, api, has_snippet):
    experiment = api.create_experiment(["orange"])
    head = """<style>
      button, b { transition: all 60s; color: rgb(0, 0, 255); }
      [data-variant=orange], [data-variant=orange] b { color: rgb(255, 165, 0); }
    </style>"""
    relay.fault = relay.script_fault = "slow"
    visitor.open_page(
        f"<button data-banditd='{experiment}'><b>Go</button>", head=head, has_snippet=has_snippet
    )
    read_first_visible_frame = """new Promise(function check(resolve) {
      const styles = [...document.querySelectorAll("button, b")].map(element => getComputedStyle(element));
      if (styles.some(style => style.visibility == "visible")) resolve(styles.map(style => style.color));
      else requestAnimationFrame(() => check(resolve));
    })"""
    assert visitor.evaluate(read_first_visible_frame) == ["rgb(255, 165, 0)"] * 2


def test_cookie_gives_one_id_across_subdomains_and_after_storage_is_evicted(visitor):
    origin, unit_ids = visitor.origin, set()
    for host in ("www.shop.localhost", "shop.localhost", "shop.localhost"):
        visitor.origin = origin.replace("127.0.0.1", host)
        unit_ids.add(visitor.open_page(cookie_domain="shop.localhost").unit)
        visitor.evaluate("localStorage.clear()")
    [unit_id] = unit_ids

    # Safari shortens the life of a cookie that a script writes, so an existing one must not be written again.
    forbid_writes = f"""<script>Object.defineProperty(document, "cookie", {{
      get: () => "banditd_unit={unit_id}", set: () => messages.errors.push("cookie written") }})</script>"""
    assert visitor.open_page(head=forbid_writes, cookie_domain="shop.localhost").unit == unit_id
    visitor.origin = origin.replace("127.0.0.1", "www.shop.localhost")
    visitor.open_page().evaluate("banditd.consent(false)")
    assert visitor.evaluate(LIST_STORED_KEYS) == []
