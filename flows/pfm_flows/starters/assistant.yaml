# Adapt a model from the Hugging Face hub with instructions and preferences. It keeps its own chat template.
# `pfm init` made demo-data/ from the docstrings of the installed packages. Put your own files in its place.
# Afterwards: `pfm export recipe.yaml finetune.dpo model`, then `pfm chat model`.
# For llama.cpp: `pfm export recipe.yaml finetune.dpo model.gguf --quantize q8_0`.
name: assistant

pretrain: {from: HuggingFaceTB/SmolLM2-135M-Instruct}

finetune:
  sft:                  # answer as the examples do: `messages`, or `instruction` and `output`
    task: sft
    train: demo-data/instructions.jsonl
    method: lora
    batch_size: 8
    steps: 30           # leave these two lines out to learn from the whole file
    validation: 0
  dpo:                  # prefer `chosen` replies to `rejected` ones, with no reward model
    task: dpo
    from: sft
    train: demo-data/preferences.jsonl
    method: lora
    batch_size: 8
    steps: 20
    validation: 0

evaluate:
  replies:
    task: sft
    of: dpo
    against: pretrain
    data: demo-data/instructions-dev.jsonl
    limit: 100
