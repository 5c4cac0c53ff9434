import gzip
import inspect
import json
import random
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pfm_core.corpus.filters import c4, fineweb, gopher, language, pii, urls, verdicts
from pfm_core.corpus.settings import C4, Filter
from pfm_core.pieces import Store
from samples import stories

words = st.lists(st.sampled_from(["a", "bb", "the", "of", "12", "é"]), max_size=40)
pages = st.lists(st.sampled_from(["one two", "- item", "end.", "so...", "", "x" * 40]), min_size=1, max_size=12)


def column(*texts):
    return pa.array(texts, pa.large_string())


def signals(module, text, **arguments):
    """Measured between two others, so that anything leaking across documents would show."""
    return pa.table(module.measure(pa.table({"text": column(text, text, "end.")}), **arguments)).to_pylist()[1]


def repeats(items):
    return [item for index, item in enumerate(items) if item in items[:index]]


@given(words)
def test_word_signals_equal_their_definitions(words):
    text = " ".join(words)
    found, size = signals(gopher, text), max(len(text), 1)
    assert (found["words"], found["stop_words"]) == (len(words), len({"the", "of"} & set(words)))
    assert found["alphabetic_words"] == sum(map(str.isalpha, words)) / max(len(words), 1)
    for n in range(2, 11):
        grams = [" ".join(words[start : start + n]) for start in range(len(words) - n + 1)]
        if n < 5:
            gram, count = Counter(grams).most_common(1)[0] if grams else ("", 0)
            assert found[f"top_{n}gram"] == len(gram) * count / size
            continue
        seen, characters, place = set(), 0, 0
        while place < len(grams):
            characters += len(grams[place].replace(" ", "")) * (again := grams[place] in seen)
            seen.add(grams[place])
            place += n if again else 1
        assert found[f"repeated_{n}grams"] == characters / size


@given(pages)
def test_line_signals_equal_their_definitions(lines):
    text, filled = "\n".join(lines), list(filter(None, lines))
    paragraphs = [paragraph.strip("\n") for paragraph in text.split("\n\n") if paragraph.strip()]
    expected = {
        "bullet_lines": lines.count("- item") / len(lines),
        "ellipsis_lines": lines.count("so...") / len(lines),
        "repeated_lines": len(repeats(filled)) / max(len(filled), 1),
        "repeated_paragraphs": len(repeats(paragraphs)) / max(len(paragraphs), 1),
        "repeated_paragraph_characters": len("".join(repeats(paragraphs))) / max(len(text), 1),
        "punctuated_lines": sum(line.endswith(".") for line in filled) / max(len(filled), 1),
        "short_lines": sum(len(line) <= 30 for line in filled) / max(len(filled), 1),
        "repeated_text": len("".join(repeats(filled))) / max(len("".join(lines)), 1),
    }
    found = signals(gopher, text) | signals(fineweb, text)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_c4_removes_lines():
    lines = [
        "Home",
        " A real line.[12] It goes on. ",
        "Please enable JavaScript now.",
        "Read our Privacy Policy.",
        "No end here",
    ]
    texts = column("\n".join(lines), "Lorem ipsum dolor sit.", "f() { return 1; }", "")
    cleaned, found = c4.clean(texts, C4(terminal_punctuation=True))
    assert cleaned[0].as_py() == "A real line. It goes on."
    assert (found["sentences"][0], found["lorem_ipsum"][1], found["curly_brackets"][2]) == (2, 1, 0)
    cleaned, found = c4.clean(texts, C4(terminal_punctuation=False))
    assert (cleaned[0].as_py(), found["curly_brackets"][2]) == ("A real line. It goes on.\nNo end here", 1)


def test_pii():
    cases = {
        "Write to a.b+c@mail.example.co.uk.": "Write to email@example.com.",
        "请联系zoë@example.org谢谢": "请联系email@example.com谢谢",
        "From 8.8.8.8:53, and 2606:4700::1111.": "From 192.0.2.1:53, and 2001:db8::1.",
    }
    same = [
        "@user at 10.0.0.1 or 127.0.0.1",
        "Version 1.2.3.4.5, 999.1.1.1, at 2020:10:30",
        "a@" * 100_000,
        "1." * 100_000,
    ]
    assert pii.redact(column(*cases, *same)).to_pylist() == [*cases.values(), *same]


def test_language():
    assert signals(language, "Der Hund schläft den ganzen Tag im Garten.", wanted=["de", "fr"])["wanted_language"] > 0.9
    assert signals(language, stories(1)[0], wanted=["de"])["language"] == "en"
    assert len(language.known_languages()) == 176


def test_url_lists(tmp_path):
    store = Store(str(tmp_path))
    listed = urls.store_list(store, ["# spam", "", "Bad.example ", "https://www.example.com/forum/", "bücher.example"])
    hits = ["http://a.BAD.example:80/x", "example.com/forum/1?p=2", "https://xn--bcher-kva.example"]
    misses = ["http://notbad.example", "http://example.com/forums", "http://example.com/?bad.example", "http://[", None]
    table = pa.table({"fields": [json.dumps({"meta": {"URL": url}}) for url in hits + misses]})
    assert urls.measure(table, store, "meta.url", listed, None)["blocked"] == [True] * 3 + [False] * 5
    assert urls.measure(table, store, "meta.url", None, listed)["blocked"] == [False] * 3 + [True] * 5


def reasons(store, texts, settings):
    documents = store.put_documents(pa.table({"id": texts, "text": column(*texts)}))
    edited = verdicts.edit(store, documents, settings.cleaning, settings.redacts)
    tables = [verdicts.measure(store, documents, name, {}) for name in ("junk", "gopher")]
    tables.append(verdicts.measure(store, documents, "language", {"wanted": settings.wanted_languages}))
    tables += [edited["signals"], verdicts.measure(store, edited["documents"], "fineweb", {})]
    return store.column(verdicts.judge(store, tables, settings.thresholds_in_force)["verdicts"], "reason").to_pylist()


def test_word_rules_spare_other_scripts_and_languages(tmp_path, real_data):
    with gzip.open(real_data / "corpus/multilingual/udhr.jsonl.gz") as file:
        declarations = {record["lang"]: record["text"] for record in map(json.loads, file)}
    texts = [declarations[code][-2500:] for code in ("cmn_hans", "jpn", "tha", "fin", "rus")]
    assert reasons(Store(str(tmp_path)), texts, Filter(rules=["gopher_quality", "c4", "fineweb"])) == [None] * 5


def test_thresholds_are_adjustable(tmp_path):
    store, texts = Store(str(tmp_path)), ["The state of the art, in short, is good.", inspect.getsource(random)]
    assert reasons(store, texts, Filter()) == [None, None]
    assert reasons(store, texts, Filter(rules="gopher_quality")) == ["gopher_few_words", "gopher_alphabetic_words"]
    relaxed = {"gopher_few_words": 5, "gopher_alphabetic_words": None}
    assert reasons(store, texts, Filter(rules="gopher_quality", thresholds=relaxed)) == [None, None]
