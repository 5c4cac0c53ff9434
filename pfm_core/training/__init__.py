"""One DeepSpeed loop for pretraining and finetuning. It needs only a process group."""
