"""Load YAML safely, and say where it is wrong. Only commands that read YAML import this."""

from typing import Any

import yaml

from data_tools.errors import UserError


class _UniqueKeyLoader(yaml.SafeLoader):
    """YAML's safe loader, except that a key that is set twice is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, after checking that its keys differ."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load(text: str, origin: object) -> Any:
    """Parse YAML. `origin` names the text in errors."""
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{origin}{line}: invalid YAML: {error.problem}{_whitespace_hint(text, error)}"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: invalid YAML: {error}") from None


def _whitespace_hint(text: str, error: yaml.MarkedYAMLError) -> str:
    """Return a hint about a tab or a no-break space near a YAML error, or "" if there is neither."""
    stop = error.problem_mark.line + 1 if error.problem_mark else 0
    near = "".join(text.split("\n")[max(0, stop - 2) : stop])
    if "\xa0" in near:
        return "; there is a no-break space on this line or the one before, where YAML needs a plain one"
    return "; YAML takes spaces, not tabs" if "\t" in near else ""
