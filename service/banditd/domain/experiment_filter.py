"""Select experiments from a long list, in the API and the console."""

from typing import Annotated

from pydantic import BaseModel, Field

from banditd import limits
from banditd.domain.experiment import Experiment, State

_Text = Annotated[str, Field(max_length=2 * limits.MAX_NAME_LENGTH)]


class ExperimentFilter(BaseModel, frozen=True, use_attribute_docstrings=True):
    """Every given condition must hold. Letter case is ignored."""

    q: _Text = ""
    """Words that each occur in the id, the description, the owner or a tag."""
    owner: _Text = ""
    tag: list[_Text] = Field([], max_length=limits.MAX_TAGS)
    """Repeat it to require several tags."""
    state: State | None = None

    def matches(self, experiment: Experiment) -> bool:
        owner, tags = (experiment.owner or "").casefold(), {tag.casefold() for tag in experiment.tags}
        text = " ".join((experiment.id, experiment.description, owner, *tags)).casefold() if self.q else ""
        return (
            self.state in (None, experiment.state)
            and self.owner.casefold() in ("", owner)
            and all(tag.casefold() in tags for tag in self.tag if tag)
            and all(word in text for word in self.q.casefold().split())
        )
