"""What a check found, and how that is shown."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from data_tools.errors import UserError, describe


class Finding(NamedTuple):
    """One line of the doctor's report, with what to do about it if it is not "ok"."""

    level: Literal["ok", "warning", "FAILED"]
    topic: str
    text: str
    remedy: str = ""


def attempt(topic: str, remedy: str, check: Callable[[], str]) -> Finding:
    """Run a check that returns what it found or raises what a job would, and make a finding of either."""
    try:
        return Finding("ok", topic, check())
    except (UserError, OSError) as error:
        return Finding("FAILED", topic, describe(error).removeprefix("error: "), remedy)


def lines(by_host: Sequence[tuple[str, Iterable[Finding]]]) -> Iterator[str]:
    """Format each host's findings. A success is shown once, and a problem with the hosts that have it."""
    hosts: dict[Finding, list[str]] = {}
    for host, findings in by_host:
        for finding in findings:
            hosts.setdefault(finding, []).append(host)
    covered_topics = {finding.topic for finding in hosts if finding.level != "ok"}
    for finding, places in hosts.items():
        if finding.level == "ok" and finding.topic in covered_topics:
            continue
        covered_topics.add(finding.topic)
        names = list(dict.fromkeys(places))
        shown = names if len(names) <= 4 else [*names[:4], "…"]
        where = f" (on {', '.join(shown)})" if len(by_host) > 1 else ""
        text = finding.text + (f"{where}\nRemedy: {finding.remedy}" if finding.remedy else "")
        yield f"{finding.level:8}{finding.topic:15}{textwrap.indent(text, ' ' * 23).lstrip()}"
