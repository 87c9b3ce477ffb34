"""Time each call of the JavaScript clients, at a small and a large size, against a service on SQLite."""

import json
import os
import statistics
import subprocess
from contextlib import closing
from pathlib import Path

from banditd.client import Client
from banditd.console.snippets import render_script_tag
from benchmarks.load import print_markdown_table
from tests.support.browser import launch_chromium, serve_site
from tests.support.relay import run_relay
from tests.support.service import ADMIN_KEY, LongTimeoutService

EXPERIMENT_COUNT = 100
REPEAT_COUNT = 5
LIST_EXPERIMENTS = "Array.from({ length: size }, (_, index) => `page-${index}`)"
RENDER_ELEMENTS = """
    document.body.innerHTML = "<p data-banditd=page-0>Old</p>".repeat(size);
    while (!document.body.lastChild.dataset.variant) await new Promise(setTimeout);
    await new Promise(requestAnimationFrame)"""
BROWSER_CALLS = [
    *(
        ("choose", size, f"await Promise.all({LIST_EXPERIMENTS}.map((id) => banditd.choose(id)))")
        for size in (1, 100)
    ),
    *(("choose and render elements", size, RENDER_ELEMENTS) for size in (10, 1000)),
    ("reward", 1, "await banditd.reward('page-0')"),
    ("identify", 1, "await banditd.identify(...account)"),
    ("consent", 1, "banditd.consent(true)"),
]
RECORD_VISIBLE_TIME = """<script>
  visibleAt = new Promise(function check(resolve) {
    if (getComputedStyle(document.querySelector("p")).visibility == "visible") resolve(performance.now());
    else requestAnimationFrame(() => check(resolve));
  });
</script>"""


def measure_server_calls(service):
    """Yield (call, size, median latency in ms, the client's CPU time in ms)."""
    environment = os.environ | {"BANDITD_URL": service.url, "BANDITD_KEY": ADMIN_KEY}
    script = Path(__file__).with_name("javascript_calls.js")
    for line in subprocess.check_output(["node", script], env=environment, text=True).splitlines():
        name, *figures = json.loads(line)
        yield f"Node.js: {name}", *figures


def measure_browser_calls(service):
    """Yield (call, size, median latency in ms, None). Each sample is a new visitor."""
    key = service.api.create_key("browser")
    with (
        launch_chromium() as browser,
        run_relay(service.port) as relay,
        closing(Client(service.url, ADMIN_KEY)) as client,
    ):
        files = {
            "/": f'<script src="{service.url}/banditd.js" data-key="{key}" data-timeout="9000"></script><p>'
        }
        with serve_site(files) as origin:
            page = browser.new_page()

            def measure_call(statements, size):
                page.goto(origin)
                unit_id = f"account-{page.evaluate('banditd.identify(null), banditd.unitId')}"
                script = f"""async ([size, account]) => {{
                    const startedAt = performance.now();
                    {statements};
                    const durationMs = performance.now() - startedAt;
                    localStorage.clear();
                    return durationMs;
                }}"""
                return page.evaluate(script, [size, [unit_id, client.create_link_token(unit_id)]])

            for name, size, statements in BROWSER_CALLS:
                samples = [measure_call(statements, size) for _ in range(REPEAT_COUNT)]
                yield f"Chromium: {name}", size, statistics.median(samples), None

            def measure_first_visit(index):
                # Another URL bypasses the browser's cache.
                snippet = render_script_tag(relay.url, key).replace(
                    ".js", f".js?{relay.script_fault}-{index}", 1
                )
                files["/visit"] = f"{snippet}<p data-banditd=page-0>Old</p>{RECORD_VISIBLE_TIME}"
                page.goto(f"{origin}/visit")
                return page.evaluate("visibleAt")

            for state, fault in (("up", None), ("down", "drop"), ("hung", "hold")):
                relay.fault = relay.script_fault = fault
                samples = [measure_first_visit(index) for index in range(REPEAT_COUNT)]
                yield (
                    f"Chromium: first visit until visible, service {state}",
                    1,
                    statistics.median(samples),
                    None,
                )


def main():
    with LongTimeoutService(public_rate=1_000_000) as service:
        service.api.create_experiment(id="orders", reward={"type": "amount"})
        service.api.create_experiment(id="ranked", reward={"type": "preference"})
        variants = [{"id": name, "payload": {"text": name}} for name in ("blue", "orange")]
        for index in range(EXPERIMENT_COUNT):
            service.api.create_experiment(
                variants, id=f"page-{index}", reward={"source": "browser", "goal": "click"}
            )
        rows = [
            [name, f"{size:,}", f"{latency_ms:,.2f}", "" if cpu_ms is None else f"{cpu_ms:,.2f}"]
            for name, size, latency_ms, cpu_ms in (
                *measure_server_calls(service),
                *measure_browser_calls(service),
            )
        ]
    print_markdown_table(["call", "size", "median, ms", "client's CPU, ms"], rows)


if __name__ == "__main__":
    main()
