# A small model of Python documentation, in a few minutes on a laptop.
# `pfm init` made demo-data/ from the docstrings and READMEs of the installed packages.
name: demo

sources:
  docstrings: demo-data/docstrings/
  readmes: demo-data/readmes.jsonl

tokenizer: {vocab_size: 2048}

pretrain:
  model: {family: qwen3, layers: 3, width: 128, heads: 4, context: 128}
  tokens: 800k          # try `--set pretrain.tokens=10M`: only pretrain and what follows run again
  batch_tokens: 2048

finetune:
  package:              # which package is a paragraph from?
    task: classify
    train: demo-data/train.jsonl
    epochs: 1
    columns: {label: package}

evaluate:
  package:
    task: classify
    data: demo-data/dev.jsonl
    columns: {label: package}
  prose:
    task: perplexity
    data: demo-data/dev.jsonl
