import pytest
from pydantic import TypeAdapter, ValidationError

from banditd.domain.audience import Audience, AudienceFilter

_ADAPTER = TypeAdapter(Audience)


def is_admitted(condition, value):
    audience = AudienceFilter(_ADAPTER.validate_python({"attribute": condition}))
    return audience.find_failed_condition({"attribute": value}) is None


@pytest.mark.parametrize(
    ("condition", "admitted", "refused"),
    [
        (["de", "AT"], ["de", "DE", "at", ["fr", "De"]], ["fr", "", None, [], {"de": 1}, ["fr", None]]),
        ("straße", ["STRASSE"], ["strase"]),
        ([5, True], [5, 5.0, "5", True, "TRUE"], [1, 5.5, False]),
        ({"not_in": ["staff"]}, ["pro", None, [], ["pro"], 3], ["Staff", ["pro", "STAFF"]]),
        ({"gte": 50}, [50, 50.0, "50", " 59.90", 10**400], [49.99, "49", "many", "nan", "inf", None, True]),
        ({"gt": 0, "lt": "1e2"}, [0.1, 99], [0, 100, True, None]),
        ({"lte": -1}, [-1, "-2"], [0, False, None]),
        (
            {"version_gte": "2.9"},
            ["2.9", "2.9.0", "2.10", "V2.10.1", "2.9+7", "2.9 (412)", "2.10.0-beta.1", 3, 2.9],
            ["2.8.99", "2.9.0-rc.1", "2.9rc1", "latest", "", None, True, "9" * 5000],
        ),
        (
            {"version_lt": "2.9.0-beta.10"},
            ["2.9.0-beta.9", "2.9-alpha", "2"],
            ["2.9-beta.10", "2.9", "x", None],
        ),
        ({"starts_with": "/Shop"}, ["/shop/1", "/SHOP"], ["/", "x/shop", None]),
        ({"starts_with": ["10", "2"]}, [10115, "20095"], [30159]),
    ],
)
def test_condition_admits_only_matching_values(condition, admitted, refused):
    assert [value for value in admitted if not is_admitted(condition, value)] == []
    assert [value for value in refused if is_admitted(condition, value)] == []


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"regex": "a"}, "'attribute' has the unknown operator 'regex'"),
        ({}, "needs a list of values"),
        ([], "must list at least one value"),
        ({"not_in": []}, "not_in of 'attribute' must list at least one value"),
        (None, "got null"),
        ([["de"]], r'got \["de"\]'),
        ({"gte": "many"}, 'must be a number, got "many"'),
        ({"gte": True}, "must be a number, got true"),
        ({"gte": float("nan")}, "must be a number"),
        ({"version_gte": 2.1}, "must be a quoted version"),
        ({"version_lt": "latest"}, "must be a quoted version"),
        ([f"value-{index}" for index in range(5000)], "32768 bytes at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_condition_is_refused_by_name(condition, message):
    with pytest.raises(ValidationError, match=message):
        _ADAPTER.validate_python({"attribute": condition})
