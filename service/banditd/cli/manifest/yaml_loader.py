"""Load a YAML file as JSON values, and record the line number of each value.

YAML's implicit typing is restricted. Identifiers (`no`, `true`, `1.10`), dates and numbers with a leading
zero are loaded as strings.
"""

import re
from collections.abc import Callable, Iterable
from typing import IO, Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

type NodePath = tuple[str | int, ...]
"""The index of a document, followed by the keys and list indexes that lead to a value in it."""

MAX_FILE_BYTES = 2 * 1024 * 1024
MAX_VALUE_COUNT = 200_000
"""Counted after aliases are expanded, because a few nested aliases can expand to billions of values."""
MAX_NESTING_DEPTH = 50

_NO_BREAK_SPACE_PATTERN = re.compile(rb"(?m)^[ -]*(?:\w+:)?\xc2\xa0")
"""Where YAML needs a space. Text that is copied from a web page has these."""
_TAG_PREFIX = "tag:yaml.org,2002:"
_LITERAL_TAGS = {"null", "bool", "int", "float"}
_SUPPORTED_TAGS = {*_LITERAL_TAGS, "str", "timestamp", "value", "merge", "seq", "map"}


class ManifestError(Exception):
    """An error in the manifest. `line_number` starts at 1, and is None if the error has no single line."""

    def __init__(self, line_number: int | None, message: str) -> None:
        super().__init__(message)
        self.line_number = line_number
        self.message = message


class YamlFile:
    """A parsed YAML file. `documents` has one JSON value per YAML document.

    `is_identifier` returns whether the scalar at a path must be loaded as a string. The constructor raises
    `ManifestError` for an invalid file.
    """

    def __init__(self, file: IO[bytes], is_identifier: Callable[[NodePath], bool]) -> None:
        self._is_identifier = is_identifier
        self._line_numbers: dict[NodePath, int] = {}
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.composer.warn_double_anchors = False
        content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ManifestError(None, f"the file exceeds the limit of {MAX_FILE_BYTES:,} bytes")
        try:
            roots = enumerate(self._yaml.compose_all(content))
            self.documents = [self._convert_node(root, (index,)) for index, root in roots]
        except MarkedYAMLError as error:
            if match := _NO_BREAK_SPACE_PATTERN.search(content):
                line_number = content.count(b"\n", 0, match.end()) + 1
                raise ManifestError(line_number, "replace the no-break space with a normal one") from None
            raise ManifestError(error.problem_mark.line + 1, _format_syntax_error(error)) from None
        except ReaderError as error:
            line_number = content.count(b"\n", 0, error.position) + 1
            raise ManifestError(line_number, f"{error.reason}; save the file as UTF-8 text") from None
        except (AssertionError, OverflowError, ValueError) as error:
            # ruamel.yaml raises these for an unknown %YAML version and for an out-of-range Unicode escape.
            raise ManifestError(None, f"cannot parse the file as YAML: {error}") from None
        except RecursionError:
            raise ManifestError(
                None, f"values are nested more than {MAX_NESTING_DEPTH} levels deep"
            ) from None

    def get_line_number(self, path: Iterable[str | int]) -> int:
        """Return the line of the value at `path`, or of its nearest ancestor in the file.

        Segments that the file does not have are skipped, such as the union tags in Pydantic's error paths.
        """
        existing_path: NodePath = ()
        for segment in path:
            if (*existing_path, segment) in self._line_numbers:
                existing_path = (*existing_path, segment)
        return self._line_numbers.get(existing_path, 1)

    def _convert_node(self, node: Node, path: NodePath, key: Node | None = None) -> Any:
        line_number = self._line_numbers[path] = (key or node).start_mark.line + 1
        if len(self._line_numbers) > MAX_VALUE_COUNT or len(path) > MAX_NESTING_DEPTH:
            limits = f"{MAX_VALUE_COUNT:,} values or {MAX_NESTING_DEPTH} nesting levels"
            raise ManifestError(line_number, f"the file exceeds the limit of {limits}")
        if str(node.tag).removeprefix(_TAG_PREFIX) not in _SUPPORTED_TAGS:
            raise ManifestError(line_number, f"{node.tag} is an unsupported YAML tag; quote it if it is text")
        if isinstance(node, SequenceNode):
            return [self._convert_node(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return {
                name: self._convert_node(value, (*path, name), key)
                for name, (key, value) in _collect_entries(node, set()).items()
            }
        return self._convert_scalar(node, path, line_number)

    def _convert_scalar(self, node: Node, path: NodePath, line_number: int) -> Any:
        tag, text = str(node.tag).removeprefix(_TAG_PREFIX), node.value
        if tag == "null" and not text:
            if len(path) > 1:
                raise ManifestError(
                    line_number, "the value is missing; quote a value that starts with #, or write null"
                )
            return None
        if tag not in _LITERAL_TAGS or self._is_identifier(path) or re.match(r"0\d", text):
            return text
        try:
            return self._yaml.constructor.construct_object(node)
        except ValueError, LookupError:
            raise ManifestError(line_number, f"{text[:40]!r} is not a valid {tag}") from None


def _format_syntax_error(error: MarkedYAMLError) -> str:
    if "'\\t'" in error.problem:
        return "indent with spaces, not tabs"
    if error.context_mark:
        return f"{error.problem} ({error.context} from line {error.context_mark.line + 1})"
    return str(error.problem)


def _collect_entries(mapping: Node, visited_ids: set[int]) -> dict[str, tuple[Node, Node]]:
    """Return the key and value nodes of `mapping` by key, including those that it merges with `<<`.

    `visited_ids` has the `id()` of each mapping that was already merged, which stops cycles.
    """
    if id(mapping) in visited_ids:
        return {}
    visited_ids.add(id(mapping))
    own_entries: dict[str, tuple[Node, Node]] = {}
    merged_entries: dict[str, tuple[Node, Node]] = {}
    for key, value in mapping.value:
        line_number = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise ManifestError(line_number, "a key must be a scalar; quote a value that starts with {")
        if key.tag == f"{_TAG_PREFIX}merge":
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode):
                    raise ManifestError(
                        line_number, "the value of << must be a mapping or a list of mappings"
                    )
                merged_entries = _collect_entries(source, visited_ids) | merged_entries
        elif key.value in own_entries:
            first_key, _ = own_entries[key.value]
            raise ManifestError(
                line_number, f"{key.value!r} is already defined on line {first_key.start_mark.line + 1}"
            )
        else:
            own_entries[key.value] = key, value
    return merged_entries | own_entries
