"""What an editor's patterns allow, in the API and in the console."""

import secrets

import pytest

from tests.console.console_client import ConsoleClient, get_results_path


@pytest.fixture
def api(embedded):
    return embedded.api


@pytest.fixture
def prefix():
    return f"team-{secrets.token_hex(4)}"


@pytest.fixture
def editor_key(api, prefix):
    return api.create_key("editor", name="checkout", experiments=[f"{prefix}.*"])


@pytest.fixture
def editor(embedded, editor_key):
    return embedded.create_client(editor_key)


def post_experiment(client, experiment, **settings):
    return client.post("/experiments", json={"id": experiment, "variants": ["a", "b"], **settings})


def test_editor_manages_only_experiments_that_match_its_patterns(api, editor, prefix):
    for other_id in (prefix, f"{prefix}-a", f"x{prefix}.a", f"{prefix}.a".upper()):
        assert post_experiment(editor, other_id).status_code == 403
    path = f"/experiments/{editor.create_experiment(id=f'{prefix}.a', state='draft')}"
    for action in ("start", "pause", "resume", "restart"):
        editor.request_json("POST", f"{path}/{action}")
    assert api.request_json("GET", f"{path}/changes")["changes"][0]["actor"].startswith("checkout (")
    editor.request_json("DELETE", path)


def test_editor_cannot_change_earlier_run_when_its_storage_id_matches(embedded, api):
    experiment = api.create_experiment(id="restarted-elsewhere")
    api.request_json("POST", f"/experiments/{experiment}/restart")
    editor = embedded.create_client(api.create_key("editor", experiments=["*1"]))
    assert editor.delete(f"/experiments/{experiment}@1").status_code == 404


def test_editor_cannot_affect_other_experiments_through_a_holdout(api, editor, prefix):
    other_holdout = api.create_experiment(policy={"type": "fixed"})
    assert post_experiment(editor, f"{prefix}.a", holdout=other_holdout).status_code == 403
    member = api.create_experiment(id=f"{prefix}.a", holdout=other_holdout)
    assert editor.patch(f"/experiments/{member}", json={"holdout": None}).status_code == 403
    assert editor.patch(f"/experiments/{member}", json={"holdout": other_holdout, "traffic": 0.5}).is_success

    own_holdout = editor.create_experiment(id=f"{prefix}.holdout", policy={"type": "fixed"})
    inner_holdout = editor.create_experiment(id=f"{prefix}.b", policy={"type": "fixed"}, holdout=own_holdout)
    dependent = api.create_experiment(holdout=inner_holdout)
    refusal = editor.post(f"/experiments/{own_holdout}/pause")
    assert (refusal.status_code, f"holdout of '{dependent}'" in refusal.text) == (403, True)


def test_editor_cannot_take_more_of_an_exclusion_group_that_has_other_members(api, editor, prefix):
    path = f"/experiments/{editor.create_experiment(id=f'{prefix}.a', exclusion_group=prefix, traffic=0.2)}"
    api.create_experiment(exclusion_group=prefix, traffic=0.2)
    assert post_experiment(editor, f"{prefix}.b", exclusion_group=prefix, traffic=0.1).status_code == 403
    assert [editor.patch(path, json={"traffic": share}).status_code for share in (0.3, 0.1)] == [403, 200]


def test_console_applies_editor_patterns(embedded, api, editor_key, prefix):
    other = api.create_experiment(policy={"type": "fixed"})
    with ConsoleClient(embedded) as console:
        console.sign_in(editor_key)
        assert not console.open_page(get_results_path(other)).select("#pause, #ship")
        inputs = {"id": "outside", "variants.0.id": "a, b"}
        page = console.submit_form("/console/new", "Create and start", inputs)
        assert (page.status, f"only of {prefix}.*" in page.get_field_errors()["id"]) == (403, True)
        page = console.submit_html(page, "Create and start", {"id": f"{prefix}.a"})
        assert page.select("#pause")
        page = console.submit_form(f"{page.url.path}/settings", "Save changes", {"holdout": other})
        assert (page.status, list(page.get_field_errors())) == (403, ["holdout"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"role": "editor", "experiments": []}, "experiments"),
        ({"role": "editor", "experiments": ["a b"]}, "experiments"),
        ({"role": "admin", "experiments": ["shop.*"]}, "only an editor key"),
        ({"role": "reader", "expires_at": "2020-01-01T00:00:00Z"}, "is in the past"),
        ({"role": "reader", "expires_at": "2099-01-01T00:00:00"}, "no time zone"),
    ],
)
def test_key_is_refused_when_patterns_or_expiry_are_invalid(api, fields, expected):
    response = api.post("/keys", json=fields)
    assert (response.status_code, expected in response.json()["detail"]) == (422, True)


def test_console_creates_editor_key_with_patterns_and_expiry(embedded, api):
    inputs = {"role": "editor", "experiments": "a.*, b", "expires_at": "2099-03-01"}
    with ConsoleClient(embedded) as console:
        console.sign_in()
        assert "a.*, b" in console.submit_form("/console/keys", "Create key", inputs).read_text("table")
    key = api.request_json("GET", "/keys")["keys"][-1]
    assert (key["experiments"], key["expires_at"]) == (["a.*", "b"], "2099-03-01T00:00:00Z")
    assert api.request_json("POST", "/keys", {"role": "editor"})["experiments"] == ["*"]
