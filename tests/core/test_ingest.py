import datetime
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pfm_core.corpus.export import export_documents
from pfm_core.corpus.ingest import ingest
from pfm_core.corpus.readers import READERS, Span, reader
from pfm_core.corpus.readers.streams import zstd
from pfm_core.corpus.settings import Source
from pfm_core.errors import Failure, Mistake
from pfm_core.files import content_hashes, find_files, one_file
from pfm_core.pieces import Piece, Store
from samples import read_jsonl, stories, write_jsonl

RECORDS = [{"id": "a", "text": "One\nline \u2028 more"}, {"id": 7, "text": "Ünï 猫"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()


def read(path, size=1 << 20):
    store, file = Store(str(path.parent / ".store")), one_file(str(path))
    receipt = ingest(store, READERS[file.extension].cut(file, size), Source(path="."))
    return [row for piece in receipt["pieces"] for row in store.get(piece["documents"]).to_pylist()], receipt


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("A.JSONL.GZ", gzip.compress(LINES[:10]) + gzip.compress(LINES[10:])),
        ("a.jsonl.zst", zstd.compress(LINES)),
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").rstrip()),
        ("a.ndjson", LINES.replace(b'"text"', b'"Text"').replace(b'"id"', b'"ID"')),
    ],
)
def test_variants_give_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    documents, receipt = read(tmp_path / name)
    assert documents == [{"id": str(record["id"]), "text": record["text"], "fields": None} for record in RECORDS]
    assert receipt["unreadable"] == 0


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_cut_file_gives_the_documents_of_the_whole(tmp_path, name):
    texts, path = stories(100), tmp_path / name
    if name == "a.jsonl":
        write_jsonl(path, texts)
    else:
        pq.write_table(pa.table({"text": texts}), path, row_group_size=7)
    assert len(READERS[path.suffix].cut(one_file(str(path)), 3000)) > 4
    found = [(document["id"], document["text"]) for document in read(path, 3000)[0]]
    assert found == [(f"{name}:{number}", text) for number, text in enumerate(texts, 1)]


def test_bad_records_are_counted_and_located(tmp_path):
    lines = [
        b'{"text": "ok", "score": NaN}',
        b"{broken",
        b"[1]",
        b'{"text": null}',
        b'{"body": "x"}',
        b'{"text": "\xff"}',
    ]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    documents, receipt = read(tmp_path / "a.jsonl")
    assert (len(documents), receipt["unreadable"]) == (1, 5)
    assert [problem.split(": ")[0] for problem in receipt["problems"]] == [f"a.jsonl:{line}" for line in range(2, 7)]
    assert "fields found: body" in receipt["problems"][3]


@pytest.mark.parametrize(("name", "compress"), [("a.jsonl.gz", gzip.compress), ("a.jsonl.zst", zstd.compress)])
def test_a_cut_off_file_keeps_its_beginning(tmp_path, name, compress):
    whole = compress(write_jsonl(tmp_path / "plain", stories(3000)).read_bytes())
    (tmp_path / name).write_bytes(whole[: len(whole) * 3 // 4])
    documents, receipt = read(tmp_path / name)
    assert [document["text"] for document in documents] == stories(3000)[: len(documents)]
    assert len(documents) > 1500
    assert receipt["unreadable"] == 1


def test_a_damaged_row_group_costs_only_its_rows(tmp_path):
    pq.write_table(pa.table({"text": stories(30)}), path := tmp_path / "a.parquet", row_group_size=10)
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(1).column(0).data_page_offset)
        file.write(b"\xff" * 20)
    documents, receipt = read(path)
    assert (len(documents), receipt["unreadable"]) == (20, 10)


def test_a_text_file_is_one_document(tmp_path):
    (tmp_path / "a.md").write_bytes("\ufeff# Title\r\n\r\nBody".encode())
    assert read(tmp_path / "a.md")[0] == [{"id": "a.md", "text": "# Title\n\nBody", "fields": None}]
    (tmp_path / "b.txt").write_text("Body", "utf-16")
    assert "UTF-8" in read(tmp_path / "b.txt")[1]["problems"][0]


def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_RECORD_BYTES", 1 << 20)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"x" * (2 << 20)))
    with pytest.raises(Mistake, match="over 1 MB"):
        read(tmp_path / "a.jsonl.gz")


def test_a_file_that_changes_under_a_run_is_not_cached(tmp_path):
    listed = one_file(str(write_jsonl(tmp_path / "a.jsonl", ["old"])))
    before = content_hashes([listed])
    write_jsonl(tmp_path / "a.jsonl", ["newer"])
    assert content_hashes([one_file(listed.url)]) != before
    with pytest.raises(Failure, match="changed during the run"):
        ingest(Store(str(tmp_path)), [Span(listed)], Source(path="."))


def test_finding_files(tmp_path):
    root = tmp_path / "data [v1]"
    for name in ("a.jsonl", "B.JSONL", "[x].txt", "deep/c.jsonl", ".git/d.jsonl", "../elsewhere/e.jsonl"):
        write_jsonl(root / name, ["text"])
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "deep/loop").symlink_to(root)

    def names(location):
        return [file.name for file in find_files(f"{root}{location}")]

    assert names("") == ["B.JSONL", "[x].txt", "a.jsonl", "deep/c.jsonl", "linked/e.jsonl"]
    assert names("/*.jsonl") == ["B.JSONL", "a.jsonl"]
    assert names("/**/*.jsonl") == ["B.JSONL", "a.jsonl", "deep/c.jsonl", "linked/e.jsonl"]
    assert names("/d*") == ["deep/c.jsonl"]
    assert names("/[x].txt") == ["[x].txt"]
    with pytest.raises(Mistake, match="No file matches"):
        names("/*.csv")


def test_other_fields_survive_an_export_though_files_disagree(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "source": "theirs", "n": 1, "mixed": [1], "meta": {}}])
    table = pa.table({"text": ["b"], "n": [2.5], "mixed": ["x"], "day": [datetime.date(2020, 1, 2)]})
    pq.write_table(table, tmp_path / "b.parquet")
    pieces = [Piece("ours", **read(tmp_path / name)[1]["pieces"][0]) for name in ("a.jsonl", "b.parquet")]
    for name in ("out.jsonl", "out.parquet"):
        export_documents(Store(str(tmp_path / ".store")), pieces, str(tmp_path / name))
    first, second = read_jsonl(tmp_path / "out.jsonl")
    assert (first["source"], first["original_source"], first["mixed"]) == ("ours", "theirs", [1])
    assert second == {"id": "b.parquet:1", "text": "b", "source": "ours", "n": 2.5, "mixed": "x", "day": "2020-01-02"}
    columns = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (columns["n"], columns["mixed"], columns["meta"]) == ([1, 2.5], ["[1]", '"x"'], ["{}", None])
