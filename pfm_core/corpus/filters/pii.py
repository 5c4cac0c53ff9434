"""Replace e-mail addresses and public IP addresses with ones reserved for examples."""

import ipaddress
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LETTER = r"\p{Latin}\p{Cyrillic}\p{Greek}"  # in a script without spaces, a whole sentence would be the address
_EMAIL = rf"[{_LETTER}\d._%+-]+@(?:[{_LETTER}\d-]+\.)+[{_LETTER}]{{2,}}"
_ANY_IP = r"\d\.\d{1,3}\.\d{1,3}\.\d|[23][[:xdigit:]]{3}:[[:xdigit:]]{0,4}:"
_IP = re.compile(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|(?<![\w:])[23][\da-f]{3}(?::[\da-f]{0,4}){2,7}", re.A | re.I
)


def redact(texts: pa.Array) -> pa.Array:
    """RE2 finds the few texts that may hold an address, and only those are searched closely."""
    texts = _where(texts, "@", lambda some: pc.replace_substring_regex(some, _EMAIL, "email@example.com"))
    return _where(texts, _ANY_IP, lambda some: pa.array([_IP.sub(_ip, text) for text in some.to_pylist()], some.type))


def _where(texts: pa.Array, pattern: str, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    matches = pc.match_substring_regex(texts, pattern)
    return pc.replace_with_mask(texts, matches, change(texts.filter(matches))) if np.any(matches) else texts


def _ip(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    return match[0] if not address.is_global else "192.0.2.1" if address.version == 4 else "2001:db8::1"
