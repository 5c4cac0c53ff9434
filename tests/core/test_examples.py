import csv
import io

import pytest

from pfm_core.errors import Mistake
from pfm_core.models.settings import Shape
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import TaskFile
from pfm_core.tasks.task import task_of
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
    assert read(path, text=["c", "a.b.0", "a.b.1"])["text"] == ["z\nx\ny"] * 2
    assert read(path, text=["c", "a.b.0"])["text_pair"] == ["x"] * 2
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


def examples(path, task, **settings):
    return read_examples(str(path), TaskFile(task=task, **settings))


REAL = {
    "arc_easy/test.jsonl": ("choice", "arc", 2376),
    "blimp/ellipsis_n_bar_1.jsonl": ("minimal-pairs", "blimp", 1000),
    "conll2003/eng.testb": ("tag", "conll", 3453),
    "conll2003/eng.testa": ("tag", {}, 3250),
    "glue/CoLA/dev.tsv": ("classify", {"text": 3, "label": 1}, 1043),
    "glue/CoLA/train.tsv": ("classify", "cola", 8551),
    "glue/MRPC/dev.tsv": ("classify", {"text": ["#1 String", "#2 String"], "label": "Quality"}, 408),
    "glue/MRPC/msr_paraphrase_test.tsv": ("classify", "mrpc", 1725),
    "glue/MRPC/train.tsv": ("classify", "mrpc", 3667),
    "glue/SST-2/train.tsv": ("classify", "sst2", 67_349),
    "glue/STS-B/dev.tsv": ("regress", "stsb", 1500),
    "glue/STS-B/train.tsv": ("regress", "stsb", 5749),
    "gsm8k/test.jsonl": ("generate", "gsm8k", 1319),
    "hellaswag/hellaswag_val.jsonl": ("choice", "hellaswag", 10_042),
    "instructions/dolly_valid.jsonl": ("seq2seq", {"text": ["instruction", "input"], "target": "output"}, 500),
    "instructions/self_instruct_seed_tasks.jsonl": (
        "seq2seq",
        {"text": "instruction", "target": "instances.0.output"},
        175,
    ),
    "lambada/lambada_test.jsonl": ("last-word", {}, 5153),
    "piqa/valid.jsonl": ("choice", "piqa", 1838),
    "preferences/hh_harmless_base_test.jsonl": ("minimal-pairs", {"good": "chosen", "bad": "rejected"}, 2312),
    "ptb/ptb.test.txt": ("perplexity", "lines", 3761),
    "snli_sample/train.tsv": ("classify", "snli", 1666),
    "squad/train_sample.json": ("answer-span", {}, 4330),
    "squad/xquad.en.json": ("answer-span", "squad", 1190),
    "summarization/dialogsum.test.jsonl": ("seq2seq", "dialogsum", 500),
    "summarization/news_writer_summaries.json": ("seq2seq", {"text": "article", "target": "summary"}, 302),
    "ud_ewt/en_ewt-ud-dev.conllu": ("tag", {}, 2001),
    "wikitext2/test.txt": ("perplexity", {}, 1),
}


@pytest.mark.parametrize("name", REAL)
def test_real_sets_read_as_they_are(real_data, name):
    task, how, rows = REAL[name]
    settings = TaskFile(task=task, **{"layout" if isinstance(how, str) else "columns": how})
    assert len(found := read_examples(f"{real_data}/tasks/{name}.gz", settings)) == rows
    if task == "answer-span":  # which finds every answer in its context
        assert task_of(settings).adapt(Shape().sketch(), found).output == "spans"


def test_conll_has_hashes_as_words_and_tabs_in_empty_lines(tmp_path):
    lines = [
        "-DOCSTART-\tO",
        "",
        "# sent_id = 1",
        "#\tO",
        "Ann\tI-PER",
        "Lee\tI-PER",
        "\t",
        "",
        "Rome\tI-LOC\t",
        "#\tO",
    ]
    for name, content in {
        "a.conll": "\ufeff" + "\r\n".join(lines),
        "a.txt": "\n".join(lines).replace("\t", " "),
    }.items():
        (tmp_path / name).write_bytes(content.encode())
        found = examples(tmp_path / name, "tag")
        assert found.columns == {
            "tokens": [["#", "Ann", "Lee"], ["Rome", "#"]],
            "tags": [["O", "B-PER", "I-PER"], ["B-LOC", "O"]],
        }
        assert found.lines == [4, 9]
    (tmp_path / "a.txt").write_text("a O\nb O\n\nc\n")
    with pytest.raises(Mistake, match=r"a\.txt:4: 1 columns"):
        examples(tmp_path / "a.txt", "tag")


@pytest.mark.parametrize("answers", [("0", "2"), ("1", "3"), ("A", "c"), ("Red", "blue")])
def test_a_choice_is_named_in_any_usual_way(tmp_path, answers):
    rows = [
        ["prompt", "a", "b", "c", "answer"],
        ["x", "red", "green", "", answers[0]],
        ["y", "red", "green", "blue", answers[1]],
    ]
    (tmp_path / "a.csv").write_text(saved(rows))
    found = examples(tmp_path / "a.csv", "choice", columns={"choices": ["a", "b", "c"]})
    assert (found["answer"], found["choices"][0]) == ([0, 2], ["red", "green"])


def test_several_labels_in_a_list_a_cell_or_columns(tmp_path):
    expected = [["a", "b"], [], ["b"]]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "x", "label": each[::-1]} for each in expected])
    assert examples(path, "classify")["label"] == expected
    rows = [
        ["text", "label", "listed", "a", "b"],
        ["x", "b; a", "['a', 'b']", 1, "TRUE"],
        ["y", "", "[]", 0, ""],
        ["z", "b", '["b"]', 0, 1],
    ]
    (path := tmp_path / "a.csv").write_text(saved(rows))
    for settings in ({"multi_label": True}, {"columns": {"label": "listed"}}, {"columns": {"label": ["a", "b"]}}):
        assert examples(path, "classify", **settings)["label"] == expected


def test_a_function_makes_any_number_of_examples_of_a_record(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"words": ["a", "b"]}, {"words": []}, {"words": ["c"]}])
    (tmp_path / "m.py").write_text(
        "def split(r):\n return [{'text': w, 'label': 1} for w in r['words']]\ndef lazy(r): pass"
    )
    found = examples(path, "classify", map=f"{tmp_path}/m.py:split")
    assert (found["text"], found.lines) == (["a", "b", "c"], ["1.1", "1.2", 3])
    with pytest.raises(Mistake, match=r"a\.jsonl:1: map: lazy returned None"):
        examples(path, "classify", map=f"{tmp_path}/m.py:lazy")


@pytest.mark.parametrize(
    ("task", "records", "message"),
    [
        ("regress", [{"text": "x", "label": "high"}], ":1: the label 'high' is not a number"),
        ("regress", [{"text": "x", "label": "1,500"}], "decimal or thousands"),
        ("tag", [{"tokens": "a b", "tags": ["O"]}], ":1: 2 tokens, but 1 tags"),
        ("tag", [{"tokens": "a", "tags": "O"}] * 11, "each example is one word"),
        ("choice", [{"prompt": "x", "choices": ["a", "b"], "answer": n} for n in (0, 0, 2)], ":3: the answer '2'"),
        ("choice", [{"prompt": "x", "choices": ["1", "0"], "answer": 0}], "a number from 0 or a choice's text"),
        ("last-word", [{"text": "a b"}, {"text": "c"}], ":2: the text has no word before"),
    ],
)
def test_a_bad_example_is_named(tmp_path, task, records, message):
    with pytest.raises(Mistake, match=message):
        examples(write_jsonl(tmp_path / "a.jsonl", records), task)


def test_labels_in_a_second_file_must_be_as_many(tmp_path):
    path, labels = write_jsonl(tmp_path / "a.jsonl", ["x", "y"]), tmp_path / "labels.lst"
    labels.write_text("p\nq\n\n")
    assert examples(path, "classify", labels=str(labels))["label"] == ["p", "q"]
    labels.write_text("p\n")
    with pytest.raises(Mistake, match="has 1 answers, but"):
        examples(path, "classify", labels=str(labels))
