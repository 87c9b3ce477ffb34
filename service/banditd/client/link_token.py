"""Sign the token with which a browser key may link a visitor to one unit id."""

import hmac


def sign_link_token(key_digest: str, unit_id: str | int, expires_at: int) -> str:
    """`key_digest` is the hexadecimal SHA-256 of a server key, and `expires_at` is in Unix seconds."""
    message = f"banditd-link.{expires_at}.{unit_id}"
    return f"{expires_at}.{hmac.digest(key_digest.encode(), message.encode(), 'sha256').hex()}"
