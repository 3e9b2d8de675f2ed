"""Keep the passwords and signatures in URLs out of files and messages.

A URL is shown and saved as `https://***@host/data?***`. To open that form again, the missing parts are taken
from a URL that this process was given in full, or from one in the environment variable DS_SHARD_URLS.
"""

import os
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

HIDDEN = "***"
VARIABLE = "DS_SHARD_URLS"

# Parameters that choose the content. Any other may grant access, and so counts as a secret.
_PUBLIC_PARAMETER = re.compile(
    r"(alt|dl|download|generation|inline|raw|ref|rev|revision|snapshot|version|versionid)=", re.IGNORECASE
)
# Path() leaves a URL with one slash.
_SCHEME = r"(?:[a-z][a-z0-9+]{1,15}://|(?:https?|s3|gs|az|abfs|s?ftp|ssh|smb|webdav):/)"
_URL_IN_TEXT = re.compile(rf"""{_SCHEME}(?:(?!{_SCHEME})\S)*(?<![.,:;'")\]}}>])""", re.IGNORECASE)
_WHOLE_URL = re.compile(rf"({_SCHEME})(.*)", re.IGNORECASE | re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")


@dataclass(frozen=True)
class UrlParts:
    """A URL, split so that its secrets can be hidden and restored.

    `urllib.parse.urlsplit` will not do, because it takes a password that holds `/` or `#` for a path.
    """

    # Such as "https://".
    scheme: str
    # "user:password", or a token in place of both.
    login: str
    # The host and the path.
    place: str
    query: str

    @classmethod
    def of(cls, url: str) -> "UrlParts":
        """Split a URL. Any other text becomes the `place`, with the other parts empty."""
        match = _WHOLE_URL.fullmatch(url)
        if not match:
            return cls("", "", url, "")
        scheme, rest = match.groups()
        is_web = scheme.lower().startswith("http")
        login = _login_of(rest)
        if not is_web and ":" not in login and login != HIDDEN:
            login = ""  # In `abfs://container@account`, this is a container's name and no secret.
        rest = rest.removeprefix(f"{login}@")
        place, _, query = rest.partition("?")
        if not is_web and not re.match(r"[\w-]+=|\*\*\*$", query):
            return cls(scheme, login, rest, "")  # In a store, `?` is a wildcard.
        return cls(scheme, login, place, query)

    def __str__(self) -> str:
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}{login}{self.place}{query}"

    def without_secrets(self) -> "UrlParts":
        """Return a copy with no login, and only the public parameters of the query."""
        public = filter(_PUBLIC_PARAMETER.match, self.query.split("&"))
        return replace(self, login="", query="&".join(public))

    def hidden(self) -> "UrlParts":
        """Return a copy with `***` in place of each secret."""
        query = self.without_secrets().query
        if query != self.query:
            query = f"{query}&{HIDDEN}".lstrip("&")
        return replace(self, login=HIDDEN if self.login else "", query=query)

    @property
    def lacks_login(self) -> bool:
        """Whether the URL had a login that is now hidden."""
        return self.login == HIDDEN

    @property
    def lacks_query(self) -> bool:
        """Whether the URL had secret parameters that are now hidden."""
        return self.query.endswith(HIDDEN)


def _login_of(address: str) -> str:
    """Return what stands before the host's `@`, even if it has characters that needed escaping."""
    authority = re.split(r"[/?#]", address, maxsplit=1)[0]
    login, _, host = authority.rpartition("@")
    is_host = re.search(r"[.:]", host) if ":" in login else _HOST_AND_PORT.fullmatch(host)
    return login if is_host else address.rpartition("@")[0]


def hide(text: str) -> str:
    """Replace the password and signature of every URL in `text` with `***`."""
    if ":/" not in text:
        return text
    for secret, shown in list(_awkward_secrets.items()):
        text = text.replace(secret, shown)
    return _URL_IN_TEXT.sub(lambda url: str(UrlParts.of(url[0]).hidden()), text)


def hide_all(value: Any) -> Any:
    """Copy a tree of dicts and lists, with every secret in its keys and values hidden."""
    if isinstance(value, dict):
        return {hide_all(key): hide_all(item) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_all(item) for item in value]
    return hide(value) if isinstance(value, str) else value


# The secrets that this process was given, by the scheme, host and path that they came with.
_logins: dict[str, str] = {}
_queries: dict[str, str] = {}
# How to show each secret that has a space or a URL inside. No pattern can find its end in running text.
_awkward_secrets: dict[str, str] = {}


def remember(url: str) -> None:
    """Keep this URL's secrets in memory, for saved URLs that lack them."""
    parts = UrlParts.of(url)
    hidden = parts.hidden()
    address = parts.scheme.lower() + parts.place.rstrip("/")
    if parts.login and not parts.lacks_login:
        _logins[address] = parts.login
        _logins.setdefault(parts.scheme.lower() + parts.place.partition("/")[0], parts.login)
        if re.search(r"\s|:/", parts.login):
            _awkward_secrets[f"{parts.login}@"] = f"{HIDDEN}@"
    if parts.query != hidden.query:
        _queries[address] = parts.query
        if re.search(r"\s|:/", parts.query):
            _awkward_secrets[f"?{parts.query}"] = f"?{hidden.query}"


def restored(url: str) -> UrlParts:
    """Split a URL, and fill in each `***` whose secret this process knows.

    A password serves its whole host. A signature serves the URL that it came with, and everything below it.
    """
    parts = UrlParts.of(url)
    if HIDDEN not in url:
        return parts
    _remember_all(os.environ.get(VARIABLE, ""))
    if parts.lacks_login:
        parts = replace(parts, login=_nearest(_logins, parts) or HIDDEN)
    if parts.lacks_query:
        parts = replace(parts, query=_nearest(_queries, parts) or parts.query)
    return parts


@cache
def _remember_all(urls: str) -> None:
    """Remember the secrets of URLs that are separated by white space."""
    for url in urls.split():
        remember(re.sub(r"/[^/?]*\{[^?]*", "", url, count=1))  # A pattern of tars stands for their folder.


def _nearest(known: dict[str, str], parts: UrlParts) -> str | None:
    """Return the secret that is known for this URL, or else for the closest folder above it."""
    place = parts.place
    while place and parts.scheme + place not in known:
        place = place.rpartition("/")[0]
    return known.get(parts.scheme + place)
