"""Name the datasets of data.train and data.val. Names appear in metrics, so they never hold a secret."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_tools.secrets import UrlParts, hide_all


def name_datasets(value: Any) -> Any:
    """Turn a path, a list of paths or a mapping from names into `{name: {"path": ...}}`."""
    if isinstance(value, dict) and not isinstance(value.get("path"), str | Path):
        return {str(name): _as_entry(entry) for name, entry in value.items()}
    if value is None:
        return {}
    entries = [_as_entry(entry) for entry in (value if isinstance(value, list) else [value])]
    defaults = _default_names([entry.get("path") for entry in entries])
    named: dict[str, Any] = {}
    for position, (entry, default) in enumerate(zip(entries, defaults, strict=True), 1):
        name = str(entry.pop("name", default))
        named[f"{name}-{position}" if name in named else name] = entry
    return named


def _as_entry(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict) else {"path": value}


def _default_names(places: Sequence[Any]) -> list[str]:
    """Name each dataset by the last part of its path, or by the last two if that is not unique."""
    paths = [Path(str(UrlParts.of(str(place)).without_secrets())).absolute() for place in places]
    short = [path.name for path in paths]
    return [path.name if short.count(path.name) == 1 else "-".join(path.parts[-2:]) for path in paths]


def safe_names(recipe: Mapping[str, Any]) -> dict[str, str]:
    """Find the names that an earlier release made from a URL's secret.

    Args:
        recipe: The content of a saved recipe.yaml.

    Returns:
        Today's name for each of them.
    """
    renames = {}
    data = recipe.get("data")
    for key in ("train", "val"):
        datasets = data.get(key) if isinstance(data, dict) else None
        if not isinstance(datasets, dict) or not all(isinstance(item, dict) for item in datasets.values()):
            continue
        urls = [str(entry.get("path")) for entry in datasets.values()]
        for name, url, safe in zip(datasets, urls, name_datasets(urls), strict=True):
            if _is_made_from_secret(str(name), url):
                renames[name] = safe
    return renames


def _is_made_from_secret(name: str, url: str) -> bool:
    """Whether a dataset's name is an ending of its URL that includes a password or token."""
    bare = Path(str(UrlParts.of(url).without_secrets()))
    for count in (1, 2):
        ending = "-".join(Path(url).parts[-count:])
        if ending != "-".join(bare.parts[-count:]) and ending in (name, name.rpartition("-")[0]):
            return True
    return False


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """Copy a tree of dicts and lists, with these datasets renamed, alone and in the names of metrics."""
    if isinstance(value, dict):
        return {renamed(key, names): renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [renamed(item, names) for item in value]
    if isinstance(value, str) and names and "://" not in value:
        return "/".join(names.get(part, part) for part in value.split("/"))
    return value


def without_secrets(value: Any, recipe: Mapping[str, Any]) -> Any:
    """Copy a saved recipe or header, without the secrets that an earlier release wrote into it."""
    return hide_all(renamed(value, safe_names(recipe)))
