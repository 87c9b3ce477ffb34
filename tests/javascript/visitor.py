"""A visitor of a test site that uses the browser client, in either browser."""

from contextlib import suppress

import playwright.sync_api

from banditd.console.snippets import render_script_tag
from tests.support.process import wait_until

BROWSER_REWARD = {"source": "browser"}
LIST_STORED_KEYS = (
    "[...Object.keys(localStorage), ...Object.keys(sessionStorage), document.cookie].filter(Boolean)"
)
RECORD_MESSAGES = """<script>
  window.messages = { warnings: [], errors: [] };
  console.warn = (...parts) => messages.warnings.push(parts.join(" "));
  addEventListener("error", (event) => messages.errors.push(event.message));
  addEventListener("unhandledrejection", (event) => messages.errors.push(`${event.reason}`));
</script>"""


class Visitor:
    def __init__(self, page, origin, files, relay, key):
        self.page, self.origin, self.files, self._relay, self._key = page, origin, files, relay, key
        self.evaluate = page.evaluate

    def write_page(self, path, body="", *, head="", has_snippet=False, **attributes):
        """Serve a page that has the script tag, or else the console's snippet, with these data attributes."""
        attributes = {"key": self._key, "timeout": 15_000, **attributes}
        data = " ".join(f"data-{name.replace('_', '-')}='{value}'" for name, value in attributes.items())
        tag = f'<script src="{self._relay.url}/banditd.js" {data}></script>'
        if has_snippet:
            tag = render_script_tag(self._relay.url, "KEY").replace('data-key="KEY"', data)
        self.files[path] = f"<!doctype html><head>{RECORD_MESSAGES}{head}{tag}</head><body>{body}</body>"

    def open_page(self, body="", *, query="", **options):
        self.assert_no_errors()
        self.write_page("/", body, **options)
        self.page.goto(f"{self.origin}/{query}")
        return self

    def choose(self, experiment, **options):
        return self.evaluate("([name, options]) => banditd.choose(name, options)", [experiment, options])

    @property
    def unit(self):
        return self.evaluate("banditd.unitId")

    def try_evaluate(self, expression):
        """Return the value of a JavaScript expression, or None if a navigation interrupts it."""
        with suppress(playwright.sync_api.Error):
            return self.evaluate(expression)
        return None

    def wait_for(self, expression):
        """Return the value of a JavaScript expression once it is truthy."""
        return wait_until(lambda: self.try_evaluate(expression))

    def wait_for_variant(self):
        return self.wait_for("document.querySelector('[data-variant]')?.dataset.variant")

    def wait_for_warning(self, text):
        wait_until(lambda: any(text in warning for warning in self.evaluate("messages.warnings")))

    def assert_no_errors(self):
        assert self.evaluate("window.messages?.errors ?? []") == []


def wait_for_conversion(api, experiment):
    return wait_until(lambda: api.get_total(experiment, "conversions") == 1)


def report_purchase(api, unit_id):
    """Report a purchase as a checkout does, and return its status in each of the unit's experiments."""
    results = api.request_json("POST", "/rewards", {"unit_id": unit_id})["results"]
    return {result["experiment"]: result["status"] for result in results}
