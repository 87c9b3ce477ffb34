"""The type of the names of variants, goals and keys."""

from typing import Annotated

from pydantic import StringConstraints

from banditd import limits

Name = Annotated[str, StringConstraints(max_length=limits.MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]+$")]
