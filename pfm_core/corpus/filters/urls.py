"""Lists of domains and URLs."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pydantic_core import from_json

from pfm_core.fields import lookup
from pfm_core.pieces import Store


def _parts(url: str) -> tuple[str, str]:
    """The host, and the rest. The scheme, port, `www.` and a closing slash make no difference."""
    with suppress(ValueError):
        split = urlsplit(url if "://" in url else f"//{url}")
        host = (split.hostname or "").removeprefix("*.").strip(".").removeprefix("www.")
        host = host if host.isascii() else host.encode("idna").decode()
        return host, split.path.rstrip("/") + (f"?{split.query}" if split.query else "")
    return "", ""


def store_list(store: Store, entries: Iterable[str]) -> str:
    lines = (entry.strip() for entry in entries)
    entries = sorted({"".join(_parts(line)) for line in lines if line and not line.startswith("#")} - {""})
    return store.put("lists", pa.table({"entry": pa.array(entries, pa.string())}))


@functools.lru_cache(4)
def _entries(store: Store, name: str) -> frozenset[str]:
    return frozenset(store.column(name, "entry").to_pylist())


def _is_listed(url: str, entries: frozenset[str]) -> bool:
    """A domain covers its subdomains, and a URL what is below it."""
    host, rest = _parts(url)
    labels, folders = host.split("."), rest.partition("?")[0].split("/")
    domains = (".".join(labels[start:]) for start in range(len(labels)))
    pages = (host + "/".join(folders[:stop]) for stop in range(2, min(len(folders), 50) + 1))
    return not entries.isdisjoint([*domains, *pages, host + rest])


def measure(documents: pa.Table, store: Store, field: str, block: str | None, allow: str | None) -> dict[str, Any]:
    found = (lookup(from_json(fields or "{}"), field) for fields in documents["fields"].to_pylist())
    urls = [url if isinstance(url, str) else "" for url in found]
    blocked = [
        bool(block and _is_listed(url, _entries(store, block)))
        or bool(allow and not _is_listed(url, _entries(store, allow)))
        for url in urls
    ]
    return {"url": urls, "blocked": blocked}
