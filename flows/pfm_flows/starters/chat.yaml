# From raw text to a chat model by ChatGPT's recipe, in minutes on a laptop. So small a model only learns the manner.
# `pfm init` made demo-data/ from the docstrings of the installed packages. Put your own files in its place.
# Afterwards: `pfm export recipe.yaml finetune.ppo model`, then `pfm chat model`, and type "Tell me about scipy."
name: chat

sources:
  docstrings: demo-data/docstrings/

tokenizer: {vocab_size: 2048}

pretrain:
  model: {family: qwen3, layers: 3, width: 128, heads: 4, context: 128}
  tokens: 1M
  batch_tokens: 2048

finetune:
  sft:                  # answer as the examples do: `messages`, or `instruction` and `output`
    task: sft
    train: demo-data/instructions.jsonl
  reward:               # learn which of two replies is better: `chosen` or `rejected`
    task: reward
    from: sft
    train: demo-data/preferences.jsonl
  ppo:                  # write replies that the reward model likes, while staying near `sft`
    task: ppo
    from: sft
    reward: reward
    train: demo-data/preferences.jsonl
    max_tokens: 48
    steps: 80

evaluate:
  sft:
    task: sft
    data: demo-data/instructions-dev.jsonl
    max_tokens: 48      # also write replies, to see whether they end
  reward:
    task: reward
    data: demo-data/preferences-dev.jsonl
  wins:
    task: win-rate
    of: ppo
    against: sft
    reward: reward
    data: demo-data/preferences-dev.jsonl
    max_tokens: 48
    temperature: 1
