"""The peers' side of the curation benchmarks. It runs in an environment of their own: see docs/benchmarks.md.

Usage: peers.py PEER:WORK FILE [--split]
Prints the CPU seconds that WORK took on FILE, or for `verdicts` the reason for each document, as JSON.
"""

import copy
import json
import os
import sys
import tempfile
import time

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["RAYON_NUM_THREADS"] = "1"


def datatrove_filters():
    import fasttext
    from datatrove.pipeline import filters

    language = filters.LanguageFilter(languages=["en"])
    language.model._model = fasttext.load_model(os.environ["LID_MODEL"])
    rules = [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]
    return language, rules


def verdict(document, steps):
    for step in steps:
        if (kept := step.filter(document)) is not True:
            return kept[1] if kept else "language"
    return None


def use_plain_split():
    """The fastest way to run datatrove, at the price of other verdicts."""
    from datatrove.utils import word_tokenizers

    word_tokenizers.SpaCyTokenizer.word_tokenize = lambda self, text: text.split()
    word_tokenizers.SpaCyTokenizer.sent_tokenize = lambda self, text: text.split(". ")


def datatrove_work(work, path):
    from datatrove.data import Document
    from datatrove.pipeline import dedup, extractors, formatters, readers, tokens

    language, rules = datatrove_filters()
    pii = formatters.PIIFormatter()
    if work == "warc":
        extractor, (folder, name) = extractors.Trafilatura(favour_precision=True), os.path.split(path)

        def from_warc():
            for document in readers.WarcReader(folder, glob_pattern=name).run():
                document.text = extractor.extract(document.text) or ""
                if document.text and not verdict(document, [language, *rules]):
                    pii.format(document.text)

        return from_warc

    documents = [Document(text, str(number)) for number, text in enumerate(texts_in(path))]
    verdict(copy.copy(documents[0]), [language, *rules])  # loads spaCy
    if work == "verdicts":
        print(json.dumps([verdict(document, [language, *rules]) for document in documents]))
        sys.exit()

    def minhash(documents):
        with tempfile.TemporaryDirectory() as folder:
            dedup.MinhashDedupSignature(f"{folder}/signatures").run(iter(documents))
            for bucket in range(14):
                dedup.MinhashDedupBuckets(f"{folder}/signatures", f"{folder}/buckets").run(None, bucket, 14)
            dedup.MinhashDedupCluster(f"{folder}/buckets", f"{folder}/remove").run()

    def chain():
        kept = [document for document in documents if not verdict(document, [language, *rules])]
        minhash(kept)
        for document in kept:
            document.text = pii.format(document.text)
        with tempfile.TemporaryDirectory() as folder:
            tokens.DocumentTokenizer(folder, os.environ["TOKENIZER"], eos_token="<|endoftext|>").run(iter(kept))

    return {
        "chain": chain,
        "rules": lambda: [verdict(document, rules) for document in documents],
        "minhash": lambda: minhash(documents),
        "pii": lambda: [pii.format(document.text) for document in documents],
    }[work]


def rensa_work(work, path):
    from rensa import RMinHash, RMinHashLSH

    def near_dedup(texts):
        index = RMinHashLSH(0.8, 128, 16)
        for number, text in enumerate(texts):
            words, signature = text.lower().split(), RMinHash(128, 0)
            signature.update(list(map(" ".join, zip(*(words[start:] for start in range(5)), strict=False))))
            if not index.query(signature):
                index.insert(number, signature)

    texts = texts_in(path)
    return lambda: near_dedup(texts)


def dolma_work(work, path):
    from dolma.core.data_types import Document
    from dolma.taggers import gopher, pii

    tagger = gopher.GopherTagger() if work == "rules" else pii.FastPiiRegex()
    documents = [
        Document(source="web", version="0", id=str(number), text=text) for number, text in enumerate(texts_in(path))
    ]
    return lambda: [tagger.predict(document) for document in documents]


def texts_in(path):
    with open(path, "rb") as file:
        return [json.loads(line)["text"] for line in file]


if "--split" in sys.argv:
    use_plain_split()
peer, _, work = sys.argv[1].partition(":")
job = {"datatrove": datatrove_work, "rensa": rensa_work, "dolma": dolma_work}[peer](work, sys.argv[2])
started = time.process_time()
job()
print(time.process_time() - started)
