# A model of your own documents. Only `sources` is required: `pfm plan` shows what is chosen for the rest.
name: my-documents

sources:
  documents:
    path: documents/    # a file, folder, glob or URL: JSON, CSV, Parquet, text, PDF, HTML, WARC, zip, ...
    # text_field: text  # where a record has its text
    # weight: 2         # counts double in the mixture

# filter: {preset: standard, languages: [en], pii: redact}   # or preset: fineweb, for English web pages
# dedup: {exact: true, near: true}
# tokenizer: {vocab_size: 8192}

pretrain:
  model: {size: 1m}     # up to 7b; or give layers, width, heads and context
  # model: {family: modernbert}   # or bert, t5, word2vec, ...; the objective and the tokenizer follow
  # tokens: 20M
  # workers: 2          # training processes, one per GPU; or {min: 2, max: 8}

# With little text, continuing a trained model beats a new one. Replace `pretrain` with:
# pretrain: {from: HuggingFaceTB/SmolLM2-135M}

# finetune:
#   topic: {task: classify, train: train.csv, columns: {text: body, label: topic}}
# evaluate:
#   topic: {task: classify, data: dev.csv, columns: {text: body, label: topic}}

# For `pfm schedule`, as new documents arrive:
# on_new_data: continue
# promote: [topic.accuracy >= production - 1%]
