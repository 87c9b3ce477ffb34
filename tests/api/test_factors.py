import pytest

FACTORS = {"headline": ["a", "b"], "size": [12, 14, 16]}


def create_factorial(api, **settings):
    return api.create_experiment([], **{"factors": FACTORS, **settings})


def get_payloads(api, experiment):
    variants = api.request_json("GET", f"/experiments/{experiment}")["variants"]
    return {variant["id"]: variant["payload"] for variant in variants}


def test_stats_name_the_factor_that_matters(api):
    experiment = create_factorial(api, policy={"type": "fixed"}, reward={"type": "score"})
    assert api.get_stats(experiment)["factors"]["size"]["leader"] is None

    payloads = [api.choose(experiment, unit)["payload"] for unit in range(90)]
    events = [
        {
            "experiment": experiment,
            "unit_id": unit,
            "value": (15 if payload["headline"] == "b" else 10) + unit % 2,
        }
        for unit, payload in enumerate(payloads)
    ]
    api.request_json("POST", "/rewards/batch", {"events": events})

    headline, size = api.get_stats(experiment)["factors"].values()
    assert (headline["leader"], headline["matters"], list(size["levels"])) == ("b", True, ["12", "14", "16"])
    control, level = headline["levels"].values()
    assert (control["lift"], level["count"]) == (
        None,
        sum(payload["headline"] == "b" for payload in payloads),
    )
    assert 0.2 < level["lift_interval"][0] < level["lift"] < level["lift_interval"][1] < 0.8


def test_later_level_adds_its_combinations_and_later_variant_stands_alone(embedded):
    api = embedded.api
    experiment = create_factorial(api)
    original = get_payloads(api, experiment)
    assert list(original.items())[:2] == [
        ("a|12", {"headline": "a", "size": 12}),
        ("a|14", {"headline": "a", "size": 14}),
    ]
    decision = api.choose(experiment, "ann")

    api.request_json("POST", f"/experiments/{experiment}/variants", {"id": "redesign"})
    api.request_json("PATCH", f"/experiments/{experiment}", {"factors": {"headline": ["c"]}})

    assert list(get_payloads(api, experiment)) == [*original, "redesign", "c|12", "c|14", "c|16"]
    assert api.choose(experiment, "ann") == decision | {"reason": "sticky"}
    stats = api.get_stats(experiment)
    assert list(stats["factors"]["headline"]["levels"]) == ["a", "b", "c"]
    assert all(variant["weight"] > 0 for variant in stats["variants"])


def test_draft_takes_other_factors_or_plain_variants(embedded):
    api = embedded.api
    experiment = create_factorial(api, state="draft", visibility="server")
    path = f"/experiments/{experiment}"

    api.request_json("PATCH", path, {"factors": {"image": ["y", "x"], "bold": [False, True]}})
    assert list(get_payloads(api, experiment)) == ["y|false", "y|true", "x|false", "x|true"]

    change = {"variants": ["blue", "orange"], "replace_variants": True}
    assert api.request_json("PATCH", path, change)["factors"] == {}
    assert api.get_stats(experiment)["factors"] == {}


def test_long_or_ambiguous_levels_get_distinct_ids(embedded):
    factors = {"x": ["a|b", "a", "L" * 900, "L" * 901], "y": ["c", "b|c", "line\nbreak"]}
    payloads = get_payloads(embedded.api, create_factorial(embedded.api, factors=factors))

    assert len(payloads) == 12
    assert payloads["a|c"] == {"x": "a", "y": "c"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"factors": {name: [1, 2, 3, 4, 5] for name in "abc"}},
            "factors: 5 x 5 x 5 levels make 125 combinations",
        ),
        ({"factors": {f"f{index}": [1, 2] for index in range(200)}}, "may have 100 variants at most"),
        ({"factors": {"a": ["x"]}}, "'a' must have at least 2 levels, got 1"),
        ({"factors": {"a": [1, "1"]}}, "'a' lists the level '1' twice"),
        ({"factors": {"a": ["x", None]}}, "a level of 'a' must be"),
        ({"factors": FACTORS, "variants": ["a", "b"]}, "either variants or factors"),
        ({"factors": {}}, "variants: give at least 1 variant, or factors"),
    ],
)
def test_invalid_factors_are_refused_by_name(embedded, fields, message):
    response = embedded.api.post("/experiments", json={"id": "refused-factors", **fields})
    assert (response.status_code, message in response.json()["detail"]) == (422, True), response.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"factors": {"image": ["x", "y"]}}, "'image' cannot be added"),
        ({"factors": {"size": list(range(60))}}, "120 combinations"),
        ({"variants": [{"id": "a|12", "payload": 1}]}, "follows from its levels"),
    ],
)
def test_change_that_contradicts_the_factors_is_refused(embedded, change, message):
    response = embedded.api.patch(f"/experiments/{create_factorial(embedded.api)}", json=change)
    assert (response.status_code, message in response.json()["detail"]) == (422, True), response.text
