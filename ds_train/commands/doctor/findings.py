"""What a check found, and how that is shown."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from data_tools.errors import UserError, describe


class Finding(NamedTuple):
    level: Literal["ok", "warning", "FAILED"]
    topic: str
    text: str
    remedy: str = ""


def attempt(topic: str, remedy: str, check: Callable[[], str]) -> Finding:
    """`check` says what it found, or raises what a job would."""
    try:
        return Finding("ok", topic, check())
    except (UserError, OSError) as error:
        return Finding("FAILED", topic, describe(error).removeprefix("error: "), remedy)


def lines(by_host: Sequence[tuple[str, Iterable[Finding]]]) -> Iterator[str]:
    """What is well is said once for each topic, and what is not with the hosts that found it."""
    hosts: dict[Finding, list[str]] = {}
    for host, findings in by_host:
        for finding in findings:
            hosts.setdefault(finding, []).append(host)
    troubled = {finding.topic for finding in hosts if finding.level != "ok"}
    for finding, places in hosts.items():
        if finding.level == "ok" and finding.topic in troubled:
            continue
        troubled.add(finding.topic)
        names = list(dict.fromkeys(places))
        where = f" (on {', '.join(names[:4])}{', …' * (len(names) > 4)})" if len(by_host) > 1 else ""
        text = finding.text + (f"{where}\nRemedy: {finding.remedy}" if finding.remedy else "")
        yield f"{finding.level:8}{finding.topic:15}{textwrap.indent(text, ' ' * 23).lstrip()}"
