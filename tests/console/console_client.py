"""An HTTP client that uses the console like a browser without JavaScript, and test data for it."""

import httpx
from bs4 import BeautifulSoup

from tests.support.service import ADMIN_KEY

ADVERSARIAL_NAMES = [
    "<img src=x onerror=alert(1)>",
    "\"'&amp; </script> $(id) %{x} <b>b</b>",
    "W" * 100,
    "a/b?c#d",
    "שלום \u202e x",
]


class HtmlPage(BeautifulSoup):
    @classmethod
    def from_response(cls, response):
        page = cls(response.text, "html.parser")
        page.status, page.url = response.status_code, response.url
        return page

    def read_text(self, selector="main"):
        """Return the text of the first matching element, with whitespace collapsed."""
        return " ".join(self.select_one(selector).get_text(" ").split())

    def get_field_value(self, name):
        return self.find(attrs={"name": name})["value"]

    def get_field_errors(self):
        return {error["id"].removesuffix("-error"): error.get_text() for error in self.select(".error")}


class ConsoleClient(httpx.Client):
    def __init__(self, service):
        super().__init__(
            base_url=service.url,
            headers={"origin": service.url},
            follow_redirects=True,
            timeout=30,
            trust_env=False,
            verify=False,
        )

    def sign_in(self, key=ADMIN_KEY):
        return self.submit_form("/console/sign-in", "Sign in", {"key": key})

    def open_page(self, path):
        return HtmlPage.from_response(self.get(path))

    def submit_form(self, path, button_label, inputs=None):
        """Open `path` and submit the form that has this button, with `inputs` overriding its values."""
        return self.submit_html(self.get(path).text, button_label, inputs)

    def submit_html(self, html, button_label, inputs=None):
        """Submit a form of a page that was opened earlier."""
        action, fields = _parse_form(str(html), button_label)
        return HtmlPage.from_response(self.post(action, data=fields | (inputs or {})))


def _parse_form(html, button_label):
    button = HtmlPage(html, "html.parser").find("button", string=button_label)
    form = button.find_parent("form")
    return button.get("formaction", form["action"]), dict(_iterate_submitted_fields(form))


def _iterate_submitted_fields(form):
    for field in form.select("[name]:not([disabled], :is([type=radio], [type=checkbox]):not([checked]))"):
        if field.name == "select":
            yield field["name"], (field.select_one("[selected]") or field.option)["value"]
        else:
            yield field["name"], field.get_text() if field.name == "textarea" else field.get("value", "")


def get_results_path(experiment):
    return f"/console/experiments/{experiment}"


def send_visitors(api, experiment, visitor_count, build_reward, build_context=lambda unit: None):
    """Make a decision for each visitor. `build_reward(variant, unit)` returns a reward's fields, or False."""
    events = []
    for unit in range(visitor_count):
        variant = api.choose(experiment, unit, context=build_context(unit))["variant"]
        if fields := build_reward(variant, unit):
            events.append({"experiment": experiment, "unit_id": unit, **fields})
    api.request_json("POST", "/rewards/batch", {"events": events})
