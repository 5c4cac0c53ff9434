"""Keep passwords, tokens and signed URLs out of whatever is shown or stored."""

import os
import re

_SECRET_NAME = re.compile(r"SECRET|TOKEN$|PASSWORD|(API|ACCESS)_KEY|AUTH_STRING|WEBHOOK", re.I)
_SHORTEST = 8  # a shorter value would also match innocent text
_LOGIN = re.compile(r"(?<=://)[^\s/]*:[^\s/]*@")
_QUERY = re.compile(r"(https?://[^\s?]{1,2000})\?[^\s'\"]*=[^\s'\"]*")


def redacted(text: str) -> str:
    """Without the logins and queries of URLs, and the values of environment variables that hold secrets."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
