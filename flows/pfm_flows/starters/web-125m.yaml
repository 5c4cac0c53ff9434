# A 125M model on FineWeb-Edu (Penedo et al., 2024; ODC-By), read straight from the Hugging Face hub.
# It is meant for GPUs, and wants about 30 GB of disk.
name: web-125m

sources:
  # Four files of the 10B-token sample, which hold about 3B tokens. End with `*.parquet` for all of it.
  fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/00[0-3]_00000.parquet

tokenizer: {vocab_size: 32768}

pretrain:
  model: {family: qwen3, size: 125m}
  tokens: 2.5B
  checkpoint_every: 10m

# cluster: {address: auto}   # join a running Ray cluster, whose nodes all reach the workspace
