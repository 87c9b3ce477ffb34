"""A group of settings that both the creation form and the settings page show."""

from collections.abc import Callable
from dataclasses import dataclass

from banditd.console.form import Form
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Settings


@dataclass(frozen=True)
class Section:
    """The template `sections/<id>.html` renders the fields. A group of rows must be named after `id`."""

    id: str
    title: str
    description: str
    build_fields: Callable[[Settings], dict[str, str]]
    """Returns the text of each field, by field name."""
    parse_fields: Callable[[Form, Settings], dict[str, object]]
    """Returns input for `NewExperiment` and `Change`, and records its errors on the form. The second argument
    is the stored `Experiment`, or the default settings on the creation form."""
    is_on_creation_form: bool = True
    is_on_settings_page: Callable[[Experiment], bool] = lambda experiment: True
