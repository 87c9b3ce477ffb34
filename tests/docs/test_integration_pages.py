"""Run the OpenFeature and Shopify examples of docs/integrations.md."""

import json

import pytest
from openfeature import api as openfeature

from banditd.integrations.shopify.models import UNIT_ATTRIBUTE
from tests.integrations.flags import create_flag
from tests.integrations.outage import set_database_available
from tests.support.browser import fetch_npm_file, launch_chromium, serve_site
from tests.support.service import LongTimeoutService
from tests.support.snippets import DocExampleRunner, extract_code_blocks

PHONE_USER_AGENT = (
    "Mozilla/5.0 (Linux; Android 14; Pixel 8) AppleWebKit/537.36 Chrome/130.0.0.0 Mobile Safari/537.36"
)
MODULES = {
    "@openfeature/core": ("1.12.0", "dist/esm/index.js"),
    "@openfeature/web-sdk": ("1.10.0", "dist/esm/index.js"),
    "@openfeature/ofrep-core": ("2.3.0", "index.esm.js"),
    "@openfeature/ofrep-web-provider": ("0.4.3", "index.esm.js"),
}


@pytest.fixture
def api(embedded):
    return embedded.api


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def tab(browser):
    """Open a page that can import the OpenFeature modules, on another origin than the service's."""
    files = {
        f"/{name}.js": fetch_npm_file(name, *version_and_path).read_text()
        for name, version_and_path in MODULES.items()
    }
    imports = json.dumps({"imports": {name: f"/{name}.js" for name in MODULES}})
    files["/"] = f'<!doctype html><script type="importmap">{imports}</script>'
    with serve_site(files) as origin, browser.new_context(user_agent=PHONE_USER_AGENT) as context:
        page = context.new_page()
        page.goto(origin)
        yield page


def find_example(page, language):
    [block] = (block for block in extract_code_blocks(page) if block.language == language)
    return block


def run_module(tab, code):
    """Run `code` as a JavaScript module, and return its default export."""
    url = "URL.createObjectURL(new Blob([code], {type: 'text/javascript'}))"
    return tab.evaluate(f"async code => (await import({url})).default", code)


def test_python_provider_returns_the_assigned_variant(api, embedded):
    experiment = create_flag(api, [None, None], "b")
    block = find_example("docs/integrations.md#openfeature", "python")
    with DocExampleRunner(embedded) as runner:
        runner.run_block(block._replace(code=block.code.replace("button", experiment)))
        openfeature.clear_providers()
        runner.namespace["provider"].session.close()
    assert runner.namespace["colour"] == "b"


def test_web_provider_returns_the_assigned_variant_when_earlier_flags_are_cached(api, embedded, tab):
    code = find_example("docs/integrations.md#openfeature", "js").code.replace(
        "http://127.0.0.1:8000", embedded.url
    )
    code = code.replace("BROWSER_KEY", api.create_key("browser")) + "export default colour;"
    for experiment in (create_flag(api, [None, None], "b") for _ in range(2)):
        tab.reload()
        assert run_module(tab, code.replace("button", experiment)) == "b"


def test_web_provider_follows_context_changes_and_polls_with_etag(api, embedded, tab):
    listed_ids = [
        create_flag(api, payloads, "b", visibility="browser")
        for payloads in ([None, None], [False, True], [1, 2.5], [{}, {"a": 1}])
    ]
    unlisted_id = api.create_experiment()
    provider_script = """async ([baseUrl, key, experiments]) => {
        const { OpenFeature } = await import("@openfeature/web-sdk");
        const { OFREPWebProvider } = await import("@openfeature/ofrep-web-provider");
        const provider = new OFREPWebProvider({ baseUrl, headers: [["X-API-Key", key]], pollInterval: 100 });
        await OpenFeature.setProviderAndWait(provider, { experiments });
        window.flags = OpenFeature.getClient();
        const initialError = flags.getStringDetails(experiments[0], "default").errorCode;
        await OpenFeature.setContext({ targetingKey: "visitor-42", experiments });
        const [text, boolean, number, object] = experiments;
        return [initialError, flags.getStringDetails(text, "default"), flags.getBooleanValue(boolean, false),
                flags.getNumberValue(number, 0), flags.getObjectValue(object, {})];
    }"""
    key = api.create_key("browser", origins=[tab.url.rstrip("/")])
    with tab.expect_response(lambda response: response.status == 304):
        initial_error, text, *others = tab.evaluate(provider_script, [embedded.url, key, listed_ids])
    assert (initial_error, text["value"], others) == ("TARGETING_KEY_MISSING", "b", [True, 2.5, {"a": 1}])
    assert text["flagMetadata"] == {"decision_id": api.choose(listed_ids[0], "visitor-42")["decision_id"]}
    api.request_json("POST", f"/experiments/{listed_ids[0]}/pause")
    tab.wait_for_function("name => flags.getStringValue(name, 'default') === 'a'", arg=listed_ids[0])
    assert api.choose(unlisted_id, "visitor-42", record=False)["decision_id"] is None


def test_cart_example_sets_the_attribute_that_the_webhook_reads(api, embedded, tab):
    tag = f'<script src="{embedded.url}/banditd.js" data-key="{api.create_key("browser")}"></script>'
    tab.set_content(tag)
    with tab.expect_request("**/cart/update.js") as request_info:
        run_module(tab, find_example("docs/integrations.md#stripe-and-shopify", "js").code)
    unit_id = tab.evaluate("banditd.unitId")
    assert unit_id
    assert request_info.value.post_data_json == {"attributes": {UNIT_ATTRIBUTE: unit_id}}


def test_web_provider_keeps_its_variant_during_a_database_outage(postgres, tab):
    url = postgres.create_database()
    with LongTimeoutService(database_url=url) as service:
        experiment = create_flag(service.api, [None, None], "b")
        code = find_example("docs/integrations.md#openfeature", "js").code + "export default colour;"
        code = code.replace("http://127.0.0.1:8000", service.url).replace("button", experiment)
        code = code.replace("BROWSER_KEY", service.api.create_key("browser"))
        assert run_module(tab, code) == "b"
        set_database_available(postgres, url, False)
        tab.reload()
        assert run_module(tab, code) == "b"
        assert run_module(tab, code.replace("visitor-42", "new-visitor")) == "blue"


def test_segment_example_counts_the_purchase(api, embedded):
    experiment = api.create_experiment(reward={"type": "amount"})
    api.choose(experiment, experiment)
    block = find_example("docs/integrations.md#segment", "python")
    # The order id and the unit must be new to the shared service.
    code = block.code.replace("visitor-42", experiment).replace("1001", repr(experiment))
    with DocExampleRunner(embedded) as runner:
        runner.run_block(block._replace(code=code))
        runner.namespace["analytics"].shutdown()
    assert api.get_total(experiment, "reward_sum") == 59.9
