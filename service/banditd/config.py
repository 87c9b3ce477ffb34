"""The service's settings, read from `BANDITD_*` environment variables."""

import re
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path

from platformdirs import user_data_path
from pydantic import Field, HttpUrl, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from banditd import limits
from banditd.domain.sso import RoleMapping, parse_role_mapping
from banditd.errors import ConfigurationError
from banditd.validation import format_validation_errors

_ISSUER_PATTERN = r"(https://[\w.:\[\]-]+|http://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?)(/[^\s?#]*)?"
_WEBHOOK_SECRET_PATTERN = r"(whsec_)?([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2,3}={0,2})?\s*"


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="BANDITD_", env_ignore_empty=True, frozen=True)

    database_url: SecretStr | None = None
    redis_url: SecretStr | None = None
    data_dir: Path = Field(default_factory=lambda: user_data_path("banditd"))
    admin_key: SecretStr | None = None
    reader_key: SecretStr | None = None
    print_keys: bool | None = None
    trusted_proxies: str | None = None
    public_rate: int = Field(300, ge=1)
    choose_timeout: float = Field(0.16, ge=0.02, le=1.5)
    cache_ttl: int = Field(86_400, ge=1)
    journal_cap: int = Field(1_000_000, ge=1)
    retention_days: float | None = Field(None, gt=0, le=36_500)
    stripe_secret: SecretStr | None = None
    shopify_secret: SecretStr | None = None
    shopify_shops: str | None = None
    webhook_goal: str | None = Field(None, max_length=limits.MAX_NAME_LENGTH)
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_roles: str | None = None
    oidc_groups_claim: str = "groups"
    oidc_scopes: str | None = None
    notify_url: SecretStr | None = None
    notify_secret: SecretStr | None = None

    @field_validator("trusted_proxies")
    @classmethod
    def _check_networks(cls, text: str | None) -> str | None:
        """uvicorn treats an invalid entry as a name that no peer has, and so would trust nothing."""
        if text and text != "*":
            for entry in filter(None, map(str.strip, text.split(","))):
                ip_network(entry)
        return text

    @field_validator("notify_url")
    @classmethod
    def _normalize_notify_url(cls, url: SecretStr | None) -> SecretStr | None:
        try:
            return url and SecretStr(str(HttpUrl(url.get_secret_value())))
        except ValidationError:
            raise ValueError("give an address that starts with https:// or http://") from None

    @field_validator("notify_secret")
    @classmethod
    def _check_notify_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        """The signing library skips characters that are not base64, and so would sign with another key."""
        if secret and not re.fullmatch(_WEBHOOK_SECRET_PATTERN, secret.get_secret_value()):
            raise ValueError("give whsec_ and a base64 key, such as the output of `openssl rand -base64 32`")
        return secret

    @field_validator("oidc_issuer")
    @classmethod
    def _check_oidc_issuer(cls, text: str | None) -> str | None:
        """Over plain HTTP, anyone on the network could replace the keys that sign the ID tokens."""
        if text and not re.fullmatch(_ISSUER_PATTERN, text.strip()):
            raise ValueError(
                "give the provider's address, which starts with https:// unless it is on loopback"
            )
        return text and text.strip().removesuffix("/.well-known/openid-configuration")

    @field_validator("oidc_roles")
    @classmethod
    def _check_oidc_roles(cls, text: str | None) -> str | None:
        if text:
            parse_role_mapping(text)
        return text

    @cached_property
    def oidc_role_mapping(self) -> RoleMapping:
        return parse_role_mapping(self.oidc_roles) if self.oidc_roles else []

    @property
    def sqlite_file(self) -> Path:
        return self.data_dir.expanduser().absolute() / "banditd.sqlite3"


def read_config() -> Config:
    """Read the environment, and raise `ConfigurationError` naming each variable that is invalid."""
    try:
        config = Config()
    except ValidationError as error:
        errors = [{**item, "loc": [f"BANDITD_{item['loc'][0]}".upper()]} for item in error.errors()]
        raise ConfigurationError(format_validation_errors(errors)) from None
    if config.reader_key and config.reader_key == config.admin_key:
        raise ConfigurationError(
            "BANDITD_READER_KEY is the same as BANDITD_ADMIN_KEY, so its holder would be an admin"
        )
    _check_oidc_settings(config)
    return config


def _check_oidc_settings(config: Config) -> None:
    """Raise `ConfigurationError` if single sign-on is partly configured. Without roles, it admits nobody."""
    names = ("oidc_issuer", "oidc_client_id", "oidc_client_secret")
    missing = [f"BANDITD_{name.upper()}" for name in names if not getattr(config, name)]
    if missing and (len(missing) < len(names) or config.oidc_roles):
        raise ConfigurationError(f"single sign-on also needs {' and '.join(missing)}")
