"""A three-way merge of a submitted form, the values that its page showed, and the current values.

The hidden field `original` holds a digest of each setting as the page showed it. A setting is one field, or a
whole group of rows such as `context`. A setting that is not submitted, such as a disabled one, is unedited.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import parse_qsl, urlencode

from banditd.console.form import Form

_SELECTOR_FIELDS = ("policy", "reward.type")
"""Fields that determine which of the other fields with the same prefix apply."""
_ROW_FIELD_PATTERN = re.compile(r"(?P<row>(?P<group>.+?)\.\d+)\..+")
_MAX_QUOTED_LENGTH = 200


def rebase_edits(form: Form, current_fields: Mapping[str, str]) -> None:
    """Give the form the current values, except where the operator edited it, and record each conflict.

    Afterwards `original` describes `current_fields`, so a second submission overwrites a conflicting change.
    """
    submitted, current = _group_by_setting(form.values), _group_by_setting(current_fields)
    current_digests = {setting: _compute_digest(fields) for setting, fields in current.items()}
    original_digests = dict(parse_qsl(form["original"])) or current_digests
    edited = {
        setting
        for setting, fields in submitted.items()
        if (setting in current or setting not in fields)
        and _compute_digest(fields) != original_digests.get(setting, "")
    }
    changed_by_others = {
        setting
        for setting in original_digests | current_digests
        if original_digests.get(setting, "") != current_digests.get(setting, "")
        and _compute_digest(submitted.get(setting, {})) != current_digests.get(setting, "")
    }
    conflicts = edited & changed_by_others
    for selector in _SELECTOR_FIELDS:
        prefix = selector.partition(".")[0]
        ours, theirs = (
            {name for name in names if name.partition(".")[0] == prefix}
            for names in (edited, changed_by_others)
        )
        if ours and theirs and selector in ours | theirs and selector in submitted:
            conflicts.add(selector)
    form.edited_settings = edited | conflicts
    for setting in conflicts:
        form.add_error(
            setting, _describe_conflict(current.get(setting, {}), setting in changed_by_others), 409
        )
    merged = current | {setting: submitted[setting] for setting in form.edited_settings}
    form.values = {name: text for fields in merged.values() for name, text in fields.items()}
    form.values["original"] = urlencode(current_digests)


def list_edited_settings(fields: Mapping[str, str], initial_fields: Mapping[str, str]) -> list[str]:
    initial = _group_by_setting(initial_fields)
    return [
        setting
        for setting, setting_fields in _group_by_setting(fields).items()
        if _compute_digest(setting_fields) != _compute_digest(initial.get(setting, {}))
    ]


def _group_by_setting(fields: Mapping[str, str]) -> dict[str, dict[str, str]]:
    settings: dict[str, dict[str, str]] = defaultdict(dict)
    for name, text in fields.items():
        match = _ROW_FIELD_PATTERN.fullmatch(name)
        settings[match["group"] if match else name][name] = text
    return dict(settings)


def _compute_digest(fields: Mapping[str, str]) -> str:
    """Return a digest that ignores empty fields and the type of line breaks, or "" if all are empty."""
    filled = sorted((name, text.strip().splitlines()) for name, text in fields.items() if text.strip())
    return hashlib.sha256(ascii(filled).encode()).hexdigest()[:16] if filled else ""


def _describe_conflict(current_fields: Mapping[str, str], has_changed: bool) -> str:
    text = " ".join(current_fields.values()).strip()[:_MAX_QUOTED_LENGTH]
    change = (
        "changed a related setting"
        if not has_changed
        else f"changed this to “{text}”"
        if text
        else "cleared this"
    )
    return f"someone else {change} after you opened the page. Save again to overwrite their change"
