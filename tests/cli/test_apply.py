import re
from pathlib import Path

import pytest

from tests.support.process import wait_until

BUTTON_MANIFEST = "- id: NAME\n  variants: [blue, orange]\n"


@pytest.fixture
def apply_manifest(run_command, tmp_path, experiment_id):
    """Return a function that applies a manifest. NAME stands for the id and FILE for the path."""

    def write_and_apply(text, *options, exit_code=0, encoding="utf-8"):
        path = tmp_path / "experiments.yaml"
        path.write_bytes(text.replace("NAME", experiment_id).encode(encoding))
        output = run_command("apply", path, *options, exit_code=exit_code)
        return output.replace(experiment_id, "NAME").replace(str(path), "FILE")

    return write_and_apply


@pytest.fixture
def get_experiment(run_command, experiment_id):
    return lambda: run_command("show", experiment_id, "--json")


def test_apply_is_idempotent_for_documented_manifest(apply_manifest, run_command, experiment_id):
    documentation = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    text = re.sub(r"(?m)^  - id: ", "  - id: NAME-", re.search(r"(?s)```yaml\n(.*?)```", documentation)[1])
    assert "NAME-button: would be created" in apply_manifest(text, "--dry-run")
    assert apply_manifest(text).count(": created") == 2
    log = run_command("changes", "--json")
    assert apply_manifest(text) == "NAME-button: unchanged\nNAME-price: unchanged\n"
    assert run_command("changes", "--json") == log


def test_apply_lists_changes_and_resets_omitted_settings(apply_manifest, get_experiment):
    apply_manifest(
        BUTTON_MANIFEST
        + "  policy: {type: epsilon_decreasing, decay: 0.5}\n  traffic: 0.5\n  reward: {currency: eur}"
        + "\n  visibility: browser"
    )
    before = get_experiment()
    text = "id: NAME\nvariants: [blue, green, {id: orange, payload: 1}]\npolicy: epsilon_decreasing"
    assert apply_manifest(text, "--dry-run").splitlines() == [
        "NAME: would be changed",
        "  policy: decay 0.5 → 0.9999",
        '  reward: currency "EUR" → null',
        "  traffic: 0.5 → 1",
        "  add green",
        "  change the payload of orange",
    ]
    assert get_experiment() == before
    apply_manifest(text)
    assert [(variant["id"], variant["payload"]) for variant in get_experiment()["variants"]][1:] == [
        ("orange", 1),
        ("green", None),
    ]
    assert apply_manifest(text) == "NAME: unchanged\n"


def test_apply_keeps_state_and_retires_variants_only_with_prune(
    apply_manifest, run_command, get_experiment, experiment_id
):
    apply_manifest(BUTTON_MANIFEST)
    run_command("pause", experiment_id)
    assert "--prune retires it" in apply_manifest("{id: NAME, variants: [blue]}")
    assert get_experiment()["variants"][1]["retired_at"] is None
    assert "retire orange" in apply_manifest("{id: NAME, variants: [blue]}", "--prune")
    assert apply_manifest(BUTTON_MANIFEST) == "NAME: unchanged\n  orange remains retired\n"
    assert get_experiment()["state"] == "paused"


def test_apply_loads_identifiers_as_strings(apply_manifest, get_experiment):
    apply_manifest("""
x-shared: &shared
  context: {country: [no, NO, on, 007, true], 2024: [1.10]}
experiments:
  - <<: *shared
    id: NAME
    description: 2027
    variants:
      - off
      - true
      - 1.10
      - null
      - 2027-01-01
      - id: 1e3
        payload: {on: no, zip: 01234, day: 2027-01-01, at: 12:30, n: 1.5, is: true, none: null, "#": "#f60"}
""")
    created = get_experiment()
    assert [variant["id"] for variant in created["variants"]] == [
        "off",
        "true",
        "1.10",
        "null",
        "2027-01-01",
        "1e3",
    ]
    assert created["context"] == {"country": ["no", "NO", "on", "007", "true"], "2024": ["1.10"]}
    texts = {"on": "no", "zip": "01234", "day": "2027-01-01", "at": "12:30", "#": "#f60"}
    assert created["variants"][-1]["payload"] == texts | {"n": 1.5, "is": True, "none": None}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_apply_accepts_windows_encodings(apply_manifest, get_experiment, encoding):
    apply_manifest(
        "%YAML 1.2\r\n---\r\nid: NAME\r\n\r\nvariants: [bleu, doré]  \r\n---\r\n", encoding=encoding
    )
    assert get_experiment()["variants"][1]["id"] == "doré"


NESTED_ALIASES = "".join(f"    - &n{n + 1} [{f'*n{n},' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("second_entry", "expected_error"),
    [
        ("- id: x\n  variants: [a]\n  trafic: 1", "5: trafic: unknown field"),
        ("- id: x\n  variants: [a]\n  policy:\n    type: epsilon_greedy\n    epsilon: 2", "7: policy."),
        ("- id: x\n  variants: [a]\n  policy: {type: fixed, weights: [1, 2]}", "5: policy: weights must"),
        ("- id: x\n  variants:\n    - a\n    - payload: 1", "6: variants.1.id: Field required"),
        (
            "- id: x\n  variants:\n    - id: a\n      payload: #f60",
            "6: the value is missing; quote a value",
        ),
        ("- id: x\n  variants:\n    - id: a\n      payload: .nan", "6: variants.0.payload"),
        ("- id: x\n  variants: [a]\n  variants: [b]", "5: 'variants' is already defined on line 4"),
        ("- id: x\n\tvariants: [a]", "4: indent with spaces"),
        ("- id:\xc2\xa0x\n  variants: [a]", "3: replace the no-break space"),
        ("- id: x\n  variants: [a, b\n- id: y", "5: expected ',' or ']'"),
        ("- id: x\n  variants: [!important]", "4: "),
        ("- id: x\n  variants: [doré]", "4: invalid continuation byte; save the file as UTF-8"),
        ("- id: x\n  variants: &loop [*loop]", "4: the file exceeds the limit"),
        ("- id: x\n  variants: " + "[" * 600, " values are nested"),
        ("- id: x\n  variants: [!!set {a}]", "4: tag:yaml.org,2002:set is an unsupported YAML tag"),
        ('- id: x\n  variants: ["\\UFFFFFFFF"]', " cannot parse the file as YAML"),
        ("...\n%YAML 1.3\n---", " cannot parse the file as YAML"),
        ("- id: x\n  variants: [a]\n  traffic: half", "5: traffic: 'half' is not a share"),
        ("- id: x\n  variants: [a]\n  reward: score\n  policy: probability_matching", "6: policy: "),
        ("- just text", "3: expected an experiment"),
        (BUTTON_MANIFEST, "3: the experiment 'NAME' is already on line 1"),
    ],
    ids=lambda text: text[:40],
)
def test_apply_reports_line_and_changes_nothing_when_manifest_is_invalid(
    apply_manifest, run_command, experiment_id, second_entry, expected_error
):
    assert f"FILE:{expected_error}" in apply_manifest(
        BUTTON_MANIFEST + second_entry, exit_code=1, encoding="cp1252"
    )
    run_command("show", experiment_id, exit_code=1)


def test_apply_rejects_empty_and_oversized_manifests(apply_manifest):
    assert "no experiments" in apply_manifest("# nothing yet\n", exit_code=1)
    assert "limit of 2,097,152 bytes" in apply_manifest("#" * 3_000_000, exit_code=1)
    assert "the file exceeds the limit" in apply_manifest(
        f"- id: x\n  variants:\n    - &n0 a\n{NESTED_ALIASES}", exit_code=1
    )


def test_apply_changes_nothing_when_service_would_reject_an_update(
    apply_manifest, run_command, embedded, experiment_id
):
    apply_manifest(BUTTON_MANIFEST)
    wait_until(
        lambda: (
            embedded.api.choose(experiment_id, "visitor") and embedded.api.get_stats(experiment_id)["count"]
        )
    )
    for changed, expected_error in {
        BUTTON_MANIFEST
        + "  reward:\n    window: 60": "5: NAME has decisions, so reward.window cannot change",
        BUTTON_MANIFEST.replace(
            "NAME", experiment_id.upper()
        ): f"2: '{experiment_id.upper()}' is another spelling of the existing",
        BUTTON_MANIFEST.replace(
            "orange", "Orange"
        ): "3: 'Orange' is another spelling of the existing 'orange'",
        "- id: NAME\n  variants: [orange, blue]": "3: the control of NAME is 'blue'",
        "- id: NAME\n  variants: [blue, green, orange]\n  policy: {type: fixed, weights: [1, 2, 3]}": (
            "4: policy: a list follows the variants' order, which is blue, orange, green"
        ),
    }.items():
        assert f"FILE:{expected_error}" in apply_manifest(
            "- {id: NAME-new, variants: [a, b]}\n" + changed, exit_code=1
        )
    run_command("show", f"{experiment_id}-new", exit_code=1)


def test_apply_allows_only_dry_run_with_reader_key(apply_manifest, embedded):
    key = embedded.api.create_key("reader")
    assert "would be created" in apply_manifest(BUTTON_MANIFEST, "--dry-run", "--key", key)
    output = apply_manifest(BUTTON_MANIFEST, "--key", key, exit_code=1)
    assert re.search("stopped at NAME: .*a key with the role admin", output)


def test_control_share_is_kept_when_omitted(apply_manifest, get_experiment, run_command, experiment_id):
    apply_manifest(BUTTON_MANIFEST + "  policy: {type: thompson, control_share: 0}\n")
    assert apply_manifest(BUTTON_MANIFEST) == "NAME: unchanged\n"
    apply_manifest(BUTTON_MANIFEST + "  policy: {type: thompson, horizon: 1000}\n")
    assert get_experiment()["policy"]["control_share"] == 0
    assert run_command("policy", experiment_id, "thompson", "--json")["control_share"] == 0
    apply_manifest(BUTTON_MANIFEST + "  policy: {type: thompson, control_share: 0.25}\n")
    assert get_experiment()["policy"]["control_share"] == 0.25
