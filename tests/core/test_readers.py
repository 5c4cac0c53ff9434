"""The formats of crawls, spreadsheets, documents and archives."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest

from pfm_core.corpus.readers import READERS, Dropped, Options, Span, Text, Unreadable, read_span, streams
from pfm_core.errors import Mistake
from pfm_core.files import one_file
from samples import stories

RECORDS = [{"id": "a", "text": 'One, "two";\nthree'}, {"id": "b", "text": "Ünï 猫"}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
ARTICLE = " ".join(f"Это {number}-е предложение длинной статьи о погоде." for number in range(12))
PAGE = f"<html><head>%s</head><body><nav><a href=/>Menu</a></nav><article><p>{ARTICLE}</p></article></body></html>"


def read(path, content, size=None, **options):
    path.write_bytes(content)
    file = one_file(str(path))
    spans = READERS[file.extension].cut(file, size) if size else [Span(file)]
    assert not size or len(spans) > 2
    return [record for span in spans for record in read_span(span, Options(("text",), **options))]


def warc(body, content_type="text/html", status=200, kind="response", headers=""):
    http = f"HTTP/1.1 {status} OK\r\nContent-Type: {content_type}\r\n{headers}\r\n".encode()
    block, block_type = (
        (http + body, "application/http; msgtype=response") if kind == "response" else (body, content_type)
    )
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Record-ID: <urn:1>\r\nWARC-Target-URI: http://example.com/\r\n"
    return f"{head}Content-Type: {block_type}\r\nContent-Length: {len(block)}\r\n\r\n".encode() + block + b"\r\n\r\n"


def pdf(drawing):
    """The smallest page that PDFium opens; it rebuilds the missing cross-reference table."""
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 100]/Contents 4 0 R/Resources{font}>>",
        f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>".encode()


def tar(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.bz2", bz2.compress(LINES)),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("a.json.gz", gzip.compress(LINES)),
        ("a.json", b"\xef\xbb\xbf" + json.dumps(RECORDS, indent=2).encode()),
        ("a.csv", 'id,text\na,"One, ""two"";\nthree"\nb,Ünï 猫\n'.encode()),
        ("a.csv", 'id, text\na, "One, ""two"";\nthree"\nb, Ünï 猫\n'.encode()),
        ("a.CSV", '\ufeffExport\r\n\r\nid;text\r\na;"One, ""two"";\r\nthree"\r\n;\r\nb;Ünï 猫'.encode()),
        ("a.tsv.gz", gzip.compress('id\ttext\na\t"One, ""two"";\nthree"\nb\tÜnï 猫\n'.encode())),
        ("a.tgz", gzip.compress(tar({"./in/a.json": json.dumps(RECORDS).encode(), "in/._a.json": b"\0"}))),
        ("a.zip", zipped({"a.jsonl.gz": gzip.compress(LINES), "__MACOSX/a.jsonl": b"\0"})),
    ],
)
def test_formats_give_the_same_records(tmp_path, name, content):
    assert [record for _, record in read(tmp_path / name, content)] == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "kept", "cause"),
    [
        ("a.json", json.dumps(RECORDS).encode()[:-9], 1, "cut off after this"),
        ("a.csv", b"id,text\n1,fine\n2,one,too many\n3,fine\n", 2, "3 columns"),
        ("a.csv", b"id,text\n1,caf\xe9\n2,fine\n", 1, "UTF-8"),
        ("a.csv", "id,text\n1,x\n".encode("utf-16"), 0, "UTF-16"),
        ("a.csv", b"id,body\n1,x\n", 0, "columns found: id, body"),
        ("a.jsonl.bz2", b"not bz2", 0, "damaged"),
        ("a.parquet", b"PAR1", 0, "damaged"),
        ("a.zip", zipped({"a.txt": "x"})[:20], 0, "damaged"),
        ("a.tar", tar({"a.txt": b"fine", "b.txt": b"x" * 5000})[:3000], 1, "cut off"),
        ("a.pdf", pdf("0 0 9 9 re f"), 0, "no text layer"),
        ("a.pdf", b"<html>", 0, "does not open"),
        ("a.warc", warc(b"one", "text/plain") + b"junk\r\nmore\r\n" + warc(b"two", "text/plain"), 2, "not a WARC"),
        ("a.warc", warc(b"one", "text/plain") + warc(b"two" * 50, "text/plain")[:-60], 1, "cut off"),
    ],
)
def test_damage_is_named_and_the_rest_is_kept(tmp_path, name, content, kept, cause):
    records = [record for _, record in read(tmp_path / name, content)]
    problems = [record.cause for record in records if isinstance(record, Unreadable)]
    assert len(records) - len(problems) == kept
    assert cause in problems[0]


def test_pdf(tmp_path):
    assert read(tmp_path / "a.pdf", pdf("BT /F 12 Tf 9 50 Td (Hello, paper) Tj ET")) == [(None, Text("Hello, paper"))]


@pytest.mark.parametrize("extractor", ["resiliparse", "trafilatura"])
def test_pages_give_their_main_text_in_their_declared_charset(tmp_path, extractor):
    [(_, page)] = read(tmp_path / "a.html", (PAGE % "<meta charset=koi8-r>").encode("koi8-r"), extractor=extractor)
    assert page.text == ARTICLE
    body = gzip.compress((PAGE % "").encode("cp1251"))
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    record = warc(
        chunked, "text/html; charset=windows-1251", headers="Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n"
    )
    [(_, page)] = read(tmp_path / "a.warc", record, extractor=extractor)
    assert (page.text, page.id, page.fields["url"]) == (ARTICLE, "<urn:1>", "http://example.com/")


def test_what_is_no_page_is_counted(tmp_path):
    content = warc(b"GIF", "image/gif") + warc(b"Gone", status=404) + warc(b"GET /", kind="request")
    assert read(tmp_path / "a.warc", content) == [(1, Dropped("not_a_page")), (2, Dropped("http_status"))]
    assert read(tmp_path / "a.tar", tar({"a.gif": b"GIF"})) == [("a.gif", Dropped("unknown_kind"))]


def test_crawls_and_zips_are_cut_without_loss(tmp_path):
    texts = stories(60)
    records = [warc(text.encode(), "text/plain", kind="conversion") for text in texts]
    files = {"a.warc.wet": b"".join(records), "a.warc.wet.gz": b"".join(map(gzip.compress, records))}
    for name, content in files.items():
        assert [(at, page.text) for at, page in read(tmp_path / name, content, 3000)] == list(enumerate(texts, 1))
    content = zipped({f"{number}.txt": text for number, text in enumerate(texts)})
    assert [page.text for _, page in read(tmp_path / "a.zip", content, 3000)] == texts
    (tmp_path / "whole.warc.gz").write_bytes(gzip.compress(b"".join(records)))
    assert len(READERS[".warc"].cut(one_file(str(tmp_path / "whole.warc.gz")), 500)) == 1


@pytest.mark.parametrize("name", ["a.jsonl.xz", "a.zip"])
def test_a_bomb_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "FREE_BYTES", 1 << 20)
    blank = (b" " * 999 + b"\n") * 5000
    with pytest.raises(Mistake, match="expands over 500 times"):
        read(tmp_path / name, zipped({"a.txt": b" " * len(blank)}) if name == "a.zip" else lzma.compress(blank))


@pytest.mark.parametrize(
    ("name", "pages"),
    [
        ("cc_whirlwind.warc.gz", 1),
        ("cc_whirlwind.warc.wet.gz", 1),
        ("copycat_wayback-topic-02.warc.gz", 128),
        ("dolma_sample-0000.warc.gz", 22),
        ("warcio_example-iana.org-chunked.warc", 1),
        ("warcio_example.warc.gz", 1),
    ],
)
def test_real_crawls(real_data, name, pages):
    records = [record for _, record in read_span(Span(one_file(str(real_data / "web/warc" / name))), Options())]
    assert not any(isinstance(record, Unreadable) for record in records)
    assert len(texts := [record.text for record in records if isinstance(record, Text)]) == pages
    assert sum(len(text) > 100 for text in texts) >= 0.9 * pages
