import csv
import io

import pytest

from pfm_core.errors import Mistake
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import TaskFile
from samples import write_jsonl

ROWS = [["sentence", "label"], ['"Quoted", she said; twice', "1"], ["two\nlines", "0"], ["plain", "1"]]
EXPECTED = {"text": [row[0] for row in ROWS[1:]], "label": [row[1] for row in ROWS[1:]]}


def read(path, header=None, **columns):
    return read_examples(str(path), TaskFile(task="classify", columns=columns, header=header)).columns


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", saved(ROWS)),
        ("a.CSV", "\ufeff" + saved(ROWS, delimiter=";")),
        ("a.tsv", saved(ROWS, delimiter="\t", lineterminator="\n")),
        ("a.tsv", saved(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("a.csv", saved([["Reviews, 2024"], [], [" Sentence", "LABEL"], *ROWS[1:3], ["", ""], ROWS[3], []])),
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name, text="sentence") == EXPECTED


def test_stray_quotes_swallow_no_rows(tmp_path):
    texts = ['"It opens', "in between", 'and closes"']
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(tmp_path / "a.tsv")["text"] == texts


def test_positions_paths_lists_and_templates(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": {"b": ["x", "y"]}, "c": "z", "label": 1.0}] * 2)
    assert read(path, text="{a.b.1}: {c}", label=2) == {"text": ["y: z"] * 2, "label": ["1"] * 2}
    assert read(path, text=["c", "a.b.0"])["text"] == ["z\nx"] * 2
    (tmp_path / "a.csv").write_text(saved(ROWS))
    assert read(tmp_path / "a.csv", header=True, text=0, label=1) == EXPECTED
    with pytest.raises(Mistake, match="may be a header"):
        read(tmp_path / "a.csv", text=0, label=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("body,label\nx,1\n", "no column 'text' .columns found: body, label"),
        ("text,label\nx,1\ny,z,1\n", "a.csv:3: 3 columns"),
        ("text,label\nx,1\ny,\n", "a.csv:3: the label is empty"),
        ('text,label\nx,1\n"y,1\nz,0\n', "a.csv:3: a quoted cell"),
        ("text,label,label\nx,1,0\n", "two columns named 'label'"),
        ("text,label\n", "no examples"),
        ("", "no examples"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(Mistake, match=message):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "columns", "rows"),
    [
        ("glue/SST-2/train.tsv.gz", {"text": "sentence"}, 67_349),
        ("glue/MRPC/dev.tsv.gz", {"text": ["#1 String", "#2 String"], "label": "Quality"}, 408),
        ("glue/CoLA/dev.tsv.gz", {"text": 3, "label": 1}, 1043),
        ("snli_sample/train.tsv.gz", {"text": "sentence1", "label": "gold_label"}, 1666),
    ],
)
def test_real_row_counts(real_data, name, columns, rows):
    assert len(read(real_data / "tasks" / name, **columns)["text"]) == rows
