"""The package as its users install it, and the files that are generated from it."""

import json
import re
import subprocess
import tomllib

import pytest

from banditd.console.snippets import render_script_tag
from tests.support.process import find_free_port, wait_until
from tests.support.programs import ROOT
from tests.support.service import LongTimeoutService
from tests.support.snippets import get_code_block


def run_node(directory, code, *arguments):
    """Run an ES module that prints one JSON value, and return that value and the standard error."""
    command = ["node", "--input-type=module", "--eval", code, *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=30)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_generated_files_are_up_to_date():
    result = subprocess.run(["node", ROOT / "javascript/build.js", "--check"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_snippet_has_no_delimiter_of_a_template_language():
    assert re.findall(r"\{[{%#]|[$#]\{|<[%?]|`", render_script_tag("https://banditd.example", "key")) == []


def test_package_has_the_version_of_the_service():
    package = json.loads((ROOT / "javascript/package.json").read_text())
    assert package["version"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize("specifier", ["banditd", "./banditd.mjs"])
def test_connect_works_in_node(project_directory, embedded, api, key, specifier):
    (project_directory / "banditd.mjs").write_text(api.get("/banditd.mjs").text)
    experiment = api.create_experiment(reward={"source": "browser"})
    code = """
        const [specifier, url, key, experiment] = process.argv.slice(1);
        const client = (await import(specifier)).connect({ url, key, timeout: 15000 });
        console.log(JSON.stringify((await client.choose(experiment)).reason));
        client.consent(false);
        client.reward(experiment);
    """
    assert run_node(project_directory, code, specifier, embedded.url, key, experiment) == ("assigned", "")
    assert api.get_total(experiment, "conversions") == 1


def test_node_exits_when_the_service_is_down(project_directory):
    code = """
        const client = (await import("banditd")).connect({ url: process.argv[1], key: "key" });
        client.reward("other");
        console.log(JSON.stringify((await client.choose("button", { fallback: "blue" })).variant));
    """
    assert run_node(project_directory, code, f"http://127.0.0.1:{find_free_port()}")[0] == "blue"


def test_timed_out_choose_enrols_nobody_when_the_service_resumes(project_directory):
    code = """
        const [url, key, experiment] = process.argv.slice(1);
        const client = (await import("banditd")).connect({ url, key, timeout: 200, unitId: "unexposed" });
        console.log(JSON.stringify((await client.choose(experiment)).reason));
    """
    with LongTimeoutService() as service:
        experiment, key = service.api.create_experiment(), service.api.create_key("browser")
        with service.freeze():
            assert run_node(project_directory, code, service.url, key, experiment)[0] == "fallback"
        service.api.choose(experiment, "exposed")
        wait_until(lambda: service.api.get_total(experiment, "count") == 1)


def test_values_without_a_json_form_are_not_sent_as_null(project_directory, embedded, api, server_key):
    experiment = api.create_experiment()
    api.choose(experiment, 10**20)
    code = """
        const [url, key, experiment] = process.argv.slice(1);
        const client = new (await import("banditd/server")).Client({ url, key });
        const fields = [{ value: NaN }, { occurredAt: new Date("never") }, { occurredAt: new Date() }];
        const events = fields.map((field) => ({ experiment, unitId: 10n ** 20n, ...field }));
        const outcomes = await client.rewardBatch(events);
        console.log(JSON.stringify(outcomes.map((outcome) => outcome.status)));
    """
    statuses, _ = run_node(project_directory, code, embedded.url, server_key, experiment)
    assert statuses == ["rejected", "rejected", "counted"]


def test_documented_server_example_runs(project_directory, embedded, api, server_key):
    experiment = api.create_experiment(reward={"type": "amount"})
    code = get_code_block("docs/clients.md", "javascript").replace("http://127.0.0.1:8000", embedded.url)
    code = code.replace('"SERVER_KEY"', f'"{server_key}", timeout: 15000').replace(
        '"offer"', f'"{experiment}"'
    )
    code = code.replace("results.offer", f'results["{experiment}"]')
    command = ["node", "--input-type=module", "--eval", code]
    assert subprocess.check_output(command, cwd=project_directory, text=True) == "assigned counted\n"


def test_types_accept_valid_and_reject_invalid_usage(project_directory, api):
    (project_directory / "banditd.d.mts").write_text(api.get("/banditd.d.mts").text)
    (project_directory / "download.mts").write_text("""
        import { connect } from "./banditd.mjs";
        const client = connect({ key: "k", unitId: 1, context: { device: "mobile", tags: ["vip", 7] } });
        const { variant, payload } = await client.choose<{ color: string }>("button", { fallback: "blue" });
        const color: string = payload?.color ?? variant;
        globalThis.banditd?.reward("button", { goal: "signup" });
        // @ts-expect-error: without a fallback, the variant may be null.
        const nonNull: string = (await client.choose("button")).variant;
    """)
    (project_directory / "package.mts").write_text("""
        import { connect } from "banditd";
        import { useDecision } from "banditd/react";
        import { Client, Undelivered } from "banditd/server";
        await connect({ key: "k", consent: "pending" }).identify(7, "token");
        const text: string | undefined = useDecision<{ text: string }>("a", { fallback: "b" }).payload?.text;
        declare const setting: string | undefined;
        connect({ key: "k", url: setting, unitId: setting, token: setting });
        await new Client({ url: setting, key: setting }).rewardUnit(setting, { eventId: setting });
        const decisions = await new Client().chooseMany({ headline: "plain" }, 7n);
        const variant: string = decisions.headline.variant;
        const getPending = (error: unknown): string => (error instanceof Undelivered ? error.pending : "");
        // @ts-expect-error: this experiment was not requested.
        decisions.offer;
        // @ts-expect-error: a single refund needs its id.
        await new Client().refund("order-1", { amount: 5 });
    """)
    options = ["--ignoreConfig", "--noEmit", "--strict", "--module", "nodenext", "--skipDefaultLibCheck"]
    options.append("--exactOptionalPropertyTypes")  # `tsc --init` enables it.
    for source in ("download.mts", "package.mts"):
        command = [ROOT / "node_modules/.bin/tsc", *options, source]
        result = subprocess.run(command, cwd=project_directory, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (0, "")
