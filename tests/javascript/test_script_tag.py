"""The browser client as a plain script tag in Chromium, on a page of another origin."""

import json
from urllib.parse import quote

import pytest

from tests.javascript.visitor import BROWSER_REWARD, LIST_STORED_KEYS, wait_for_conversion
from tests.support.process import find_free_port, wait_until

BLOCK_STORAGE = """
for (const area of ["localStorage", "sessionStorage"])
  Object.defineProperty(window, area, { get() { throw new DOMException("blocked", "SecurityError"); } });
"""


@pytest.fixture
def page(chromium_page):
    return chromium_page


def test_script_is_small_and_cacheable(embedded):
    anonymous_client = embedded.create_client(None)
    for path in ("/banditd.js", "/banditd.mjs"):
        compressed = anonymous_client.get(path)
        assert compressed.headers["content-encoding"] == "gzip"
        assert compressed.num_bytes_downloaded < 5000
        plain = anonymous_client.get(path, headers={"accept-encoding": "identity"})
        assert (plain.text, plain.headers.get("content-encoding")) == (compressed.text, None)
        assert (
            anonymous_client.get(path, headers={"if-none-match": compressed.headers["etag"]}).status_code
            == 304
        )


def test_concurrent_choose_calls_share_one_request_without_preflight(visitor, relay, api):
    experiments = [api.create_experiment() for _ in range(3)]
    experiments_json = json.dumps(experiments + experiments[:1])
    script = f"<script>pending = Promise.all({experiments_json}.map(id => banditd.choose(id)))</script>"
    decisions = visitor.open_page(script).evaluate("pending")
    assert [decision["experiment"] for decision in decisions] == experiments + experiments[:1]
    assert {(decision["reason"], decision["probability"]) for decision in decisions} == {("assigned", None)}
    assert visitor.choose(experiments[1]) == decisions[1]
    assert relay.methods == ["GET", "POST"]
    assert api.choose(experiments[0], visitor.unit)["decision_id"] == decisions[0]["decision_id"]


def test_returning_visitor_keeps_the_variant(visitor, api):
    experiment = api.create_experiment()
    first = visitor.open_page().choose(experiment)
    assert visitor.open_page().choose(experiment) == first | {"reason": "sticky"}


def test_custom_unit_id_is_sent_verbatim_and_not_stored(visitor, api):
    experiment, unit = api.create_experiment(reward=BROWSER_REWARD), 'a"b&key=<é>/?'
    decision = visitor.open_page(unit_id=unit.replace("&", "&amp;")).choose(experiment)
    assert decision["decision_id"] == api.choose(experiment, unit)["decision_id"]
    visitor.evaluate("name => banditd.reward(name)", experiment)
    wait_for_conversion(api, experiment)
    assert visitor.evaluate(LIST_STORED_KEYS) == []


def test_changed_unit_id_gets_a_new_decision(visitor, api):
    experiment = api.create_experiment()
    visitor.open_page(unit_id="first").choose(experiment)
    visitor.evaluate("banditd.unitId = 0")
    assert visitor.choose(experiment)["decision_id"] == api.choose(experiment, "0")["decision_id"]


@pytest.mark.parametrize("consent_value", ["False", ""])
def test_storage_is_empty_when_consent_is_missing(visitor, api, consent_value):
    assert visitor.open_page(consent=consent_value).choose(api.create_experiment())["reason"] == "assigned"
    assert visitor.evaluate(LIST_STORED_KEYS) == []


def test_consent_can_be_granted_and_withdrawn(visitor, api):
    unit = visitor.open_page(consent="false").unit
    visitor.evaluate("banditd.consent(true)")
    visitor.open_page(consent="false").evaluate("banditd.consent(true)")
    assert visitor.unit == unit
    assert visitor.open_page(consent="false").unit != unit
    visitor.choose(api.create_experiment())
    visitor.evaluate("banditd.consent(true)")
    visitor.wait_for_warning('start with consent "pending"')
    assert visitor.open_page().unit == unit
    visitor.choose(api.create_experiment())
    visitor.evaluate("localStorage.cart = 'kept'; banditd.consent(false)")
    assert visitor.evaluate(LIST_STORED_KEYS) == ["cart"]


def test_client_works_when_storage_is_blocked(visitor, api):
    experiment = api.create_experiment(reward=BROWSER_REWARD)
    assert (
        visitor.open_page(head=f"<script>{BLOCK_STORAGE}</script>").choose(experiment)["reason"] == "assigned"
    )
    visitor.evaluate("name => { banditd.consent(false); banditd.reward(name) }", experiment)
    wait_for_conversion(api, experiment)


def test_stored_decision_is_shown_when_the_request_times_out(visitor, relay, api):
    experiment = api.create_experiment([{"id": "orange", "payload": {"text": "New"}}], visibility="browser")
    button = f"<button data-banditd='{experiment}'>Old</button>"
    visitor.open_page().choose(experiment)
    relay.fault = "hold"
    assert visitor.open_page(button, timeout=50).choose(experiment)["reason"] == "remembered"
    assert visitor.page.is_visible("text=New")
    decision = visitor.open_page(timeout=50, unit_id="another").choose(experiment, fallback="blue")
    assert (decision["variant"], decision["reason"], decision["decision_id"]) == ("blue", "fallback", None)


@pytest.mark.parametrize(
    ("attributes", "warning"),
    [({"url": "http://127.0.0.1:{port}"}, "Failed to fetch"), ({"key": "revoked"}, "this key is unknown")],
)
def test_failed_request_uses_the_fallback_and_logs_a_warning(visitor, attributes, warning):
    attributes = {name: value.format(port=find_free_port()) for name, value in attributes.items()}
    visitor.open_page(
        "<p data-banditd='button' data-variant='blue' data-banditd-reward>Old</p>", **attributes
    )
    assert visitor.choose("button", fallback="blue")["variant"] == "blue"
    visitor.page.click("[data-variant=blue]")
    visitor.wait_for_warning(warning)


def test_unknown_experiments_do_not_affect_the_rest_of_the_batch(visitor, relay, api):
    existing, deleted = api.create_experiment(), api.create_experiment()
    visitor.open_page().choose(deleted)
    api.request_json("DELETE", f"/experiments/{deleted}")
    experiments = [deleted, "", None, "x" * 200, "__proto__", *(f"typo{n}" for n in range(110)), existing]
    decisions = visitor.open_page().evaluate(
        "names => Promise.all(names.map(n => banditd.choose(n)))", experiments
    )
    assert [decision["reason"] for decision in decisions] == ["fallback"] * 115 + ["assigned"]
    assert len(relay.bodies) == 3
    assert f"banditd.last.{deleted}" not in visitor.evaluate(LIST_STORED_KEYS)
    visitor.wait_for_warning(f"there is no experiment '{deleted}'")


def test_forced_variant_is_not_recorded_until_forcing_ends(visitor, relay, api):
    variant = "a&b <i>"
    experiment, other = (
        api.create_experiment(["blue", variant], reward=BROWSER_REWARD),
        api.create_experiment(),
    )
    unit = visitor.open_page().unit
    visitor.choose(experiment)
    for query in (f"?banditd.{experiment}={quote(variant)}", "?the-next-page"):
        decision = visitor.open_page(query=query).choose(experiment)
        assert (decision["variant"], decision["reason"]) == (variant, "forced")
        assert visitor.choose(other)["reason"] == "excluded"
        visitor.evaluate("name => banditd.reward(name)", experiment)
        assert api.request_json("POST", "/rewards", {"unit_id": visitor.unit}) == {"results": []}
    assert visitor.open_page(query=f"?banditd.{experiment}=").unit == unit
    assert visitor.choose(experiment)["reason"] == "sticky"
    assert all("experiments" in body for body in relay.bodies)


def test_forced_variant_persists_when_consent_is_granted_after_load(visitor, api):
    experiment, consent_script = api.create_experiment(), "<script>banditd.consent(true)</script>"
    visitor.open_page(consent_script, consent="false", query=f"?banditd.{experiment}=orange")
    assert visitor.open_page(consent_script, consent="false").choose(experiment)["reason"] == "forced"


def test_warning_lists_the_variants_when_forced_variant_is_unknown(visitor, api):
    experiment = api.create_experiment()
    assert visitor.open_page(query=f"?banditd.{experiment}=pink").choose(experiment)["reason"] == "fallback"
    visitor.wait_for_warning("blue, orange")


def test_context_reaches_the_decision(visitor, api):
    experiment = api.create_experiment(context={"device": ["mobile"], "zoom": ["1.5"], "plan": ["pro"]})
    visitor.open_page(context='{"device": "mobile", "plan": "free"}')
    visitor.choose(experiment, context={"zoom": 1.5, "plan": "pro"})
    [segment] = wait_until(lambda: (api.get_stats(experiment)["context"] or {}).get("segments"))
    assert segment["context"] == {"device": "mobile", "zoom": "1.5", "plan": "pro"}
    assert visitor.open_page(context="{mobile}").choose(experiment)["reason"] == "sticky"
    visitor.wait_for_warning("data-context")


def test_context_keeps_lists_and_numbers(visitor, relay, api):
    experiment = api.create_experiment(audience={"tags": ["vip"], "total": {"gte": 50}, "is_member": [True]})
    visitor.open_page().evaluate(
        "banditd.context = { tags: ['new', 'vip', null], total: 59.9, is_member: true, id: 7n }"
    )
    assert visitor.choose(experiment)["reason"] == "assigned"
    expected = {"tags": ["new", "vip", None], "total": 59.9, "is_member": "true", "id": "7"}
    assert relay.bodies[0]["context"] == expected


def test_element_is_hidden_until_decided_and_payload_is_not_parsed_as_html(visitor, relay, api):
    text, variant = "<img src=x onerror='throw 1'>", '"><b>'
    experiment = api.create_experiment([{"id": variant, "payload": {"text": text}}], visibility="browser")
    relay.fault = "hold"
    policy = f"<meta http-equiv=content-security-policy content='default-src {relay.url}'>"
    page = visitor.open_page(f"<h1 data-banditd='{experiment}'>Old</h1><p>Rest</p>", head=policy).page
    assert (page.is_visible("h1"), page.is_visible("p")) == (False, True)
    relay.release.set()
    page.wait_for_selector("h1")
    assert (page.inner_text("h1"), page.get_attribute("h1", "data-variant")) == (text, variant)
    assert page.locator("img, b").count() == 0


def test_inserted_elements_are_rendered_before_paint(visitor, api):
    experiment = api.create_experiment(["blue"])
    visitor.open_page().choose(experiment)
    insert_script = """name => new Promise(resolve => {
      document.body.innerHTML = `<p data-banditd="${name}"></p><input data-banditd-unit>`;
      const [p, input] = document.body.children;
      requestAnimationFrame(() => resolve([p.dataset.variant, getComputedStyle(p).visibility, input.value]));
    })"""
    assert visitor.evaluate(insert_script, experiment) == ["blue", "visible", visitor.unit]


def test_reused_element_shows_its_new_experiment(visitor, api):
    first, second = api.create_experiment(["blue"]), api.create_experiment(["large"])
    page = visitor.open_page(f"<p data-banditd='{first}'>Text</p>").page
    page.wait_for_selector("[data-variant=blue]")
    page.eval_on_selector("p", "(p, name) => p.dataset.banditd = name", second)
    page.wait_for_selector("[data-variant=large]")
    page.eval_on_selector("p", "p => p.dataset.banditd = 'typo'")
    page.wait_for_selector("p:not([data-variant])")


@pytest.mark.parametrize("referrer", ["strict-origin-when-cross-origin", "no-referrer"])
def test_click_is_counted_when_it_leaves_the_page(visitor, relay, api, referrer):
    experiment, key = (
        api.create_experiment(reward=BROWSER_REWARD),
        api.create_key("browser", origins=[visitor.origin]),
    )
    visitor.files["/next"] = "Next"
    link = f"<a href=/next data-banditd='{experiment}' data-banditd-reward><b>Go</b></a>"
    visitor.open_page(link, head=f"<meta name=referrer content={referrer}>", key=key).page.click("b")
    visitor.page.wait_for_url("**/next")
    wait_for_conversion(api, experiment)
    assert "OPTIONS" not in relay.methods


def test_named_goal_is_reported(visitor, api):
    experiment = api.create_experiment(["blue"], reward=BROWSER_REWARD | {"other_goals": ["signup"]})
    body = f"<button data-banditd-reward='{experiment}' data-banditd-goal=signup>Go</button>"
    visitor.open_page(body).choose(experiment)
    visitor.page.click("button")
    wait_until(lambda: api.get_stats(experiment)["goals"]["signup"]["blue"]["conversions"] == 1)


def test_prerendered_page_sends_no_request_until_activated(visitor, relay, api):
    head = """<script>
      Object.defineProperty(document, "prerendering", { value: true });
      const [requests, originalFetch] = [[], fetch];
      fetch = (...request) => requests.push(request) && originalFetch(...request);
    </script>"""
    page = visitor.open_page(f"<p data-banditd='{api.create_experiment()}'>Text</p>", head=head).page
    assert (
        visitor.evaluate("new Promise(resolve => setTimeout(() => resolve(requests)))") == relay.bodies == []
    )
    visitor.evaluate("document.dispatchEvent(new Event('prerenderingchange'))")
    page.wait_for_selector("[data-variant]")
    assert visitor.evaluate("requests.length") == 1


def test_module_derives_the_service_url_and_defines_no_global(visitor, relay, api, key):
    visitor.files["/"] = "<!doctype html>"
    visitor.page.goto(visitor.origin)
    import_script = """async ([url, key, name]) => {
      const { connect } = await import(url);
      return [(await connect({ key, timeout: 15000 }).choose(name)).reason, "banditd" in window];
    }"""
    assert visitor.evaluate(
        import_script, [f"{relay.url}/behind/a/proxy/banditd.mjs", key, api.create_experiment()]
    ) == [
        "assigned",
        False,
    ]
