import pytest

from banditd.config import read_config
from banditd.domain.sso import build_person_key, describe_person, list_groups, parse_role_mapping
from banditd.errors import ConfigurationError

VALID_SETTINGS = {
    "ISSUER": "https://id.example",
    "CLIENT_ID": "a",
    "CLIENT_SECRET": "b",
    "ROLES": "ops=admin",
}


@pytest.mark.parametrize(
    "text",
    [
        "Shop team=editor:shop.* sale-?, cart=editor:cart.*,staff=reader,",
        "Shop team = Editor: shop.* sale-?\ncart=editor:cart.*\nstaff=reader\n",
        '{"Shop team": "editor:shop.* sale-?", "cart": "editor:cart.*", "staff": "reader",'
        ' "cn=a,dc=b": "admin"}',
    ],
)
def test_person_gets_highest_role_and_patterns_of_all_groups(text):
    mapping = parse_role_mapping(text)
    key = build_person_key("Ada", "ada@shop.example", ["staff", "cart", "Shop team"], mapping)
    assert (key.role, key.experiments) == ("editor", ["shop.*", "sale-?", "cart.*"])
    assert build_person_key("Ada", "ada@shop.example", ["Staff", "admin"], mapping) is None


def test_unverified_email_neither_grants_a_role_nor_identifies_the_person():
    claims = {"sub": "7", "name": "Ada\n" * 50, "email": "ada@shop.example", "email_verified": False}
    assert (list_groups(claims, "email"), describe_person(claims)) == ([], ("Ada " * 25, "7"))
    assert list_groups(claims | {"email_verified": True}, "email") == ["ada@shop.example"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"CLIENT_SECRET": ""}, "also needs BANDITD_OIDC_CLIENT_SECRET"),
        ({"ISSUER": "http://localhost.example"}, "BANDITD_OIDC_ISSUER: .*https://"),
        ({"ROLES": "ops"}, "BANDITD_OIDC_ROLES: .*GROUP=ROLE"),
        ({"ROLES": "ops=browser"}, "admin, editor or reader"),
        ({"ROLES": "ops=admin:shop.*"}, "only editor takes patterns"),
        ({"ROLES": "ops=editor:"}, "only editor takes patterns"),
    ],
)
def test_config_names_invalid_sso_setting(monkeypatch, settings, expected):
    for name, value in (VALID_SETTINGS | settings).items():
        monkeypatch.setenv(f"BANDITD_OIDC_{name}", value)
    with pytest.raises(ConfigurationError, match=expected):
        read_config()
