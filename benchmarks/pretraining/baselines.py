"""Llama with AdamW and a cosine, from `transformers` and from litgpt, each set up in its fastest way."""

import itertools
import tempfile
import time

import torch
import torch.nn.functional as F
import transformers

from pfm_core.models.families import FAMILIES


class HuggingFace(torch.nn.Module):
    def __init__(self, architecture, attention):
        super().__init__()
        keys = FAMILIES[architecture.family].write_config(architecture)
        config = transformers.AutoConfig.for_model(**keys, use_cache=False, attn_implementation=attention)
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, ids):
        return self.model(ids).logits


def litgpt_model(architecture, attention):
    """With the initial weights of `litgpt pretrain`. It has only SDPA."""
    import lightning
    import litgpt.pretrain

    config = litgpt.Config(
        block_size=architecture.context,
        n_layer=architecture.layers,
        n_embd=architecture.width,
        n_head=architecture.heads,
        padded_vocab_size=architecture.vocab_size,
        intermediate_size=architecture.mlp_width,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
    )
    model = litgpt.GPT(config)
    litgpt.pretrain.initialize_weights(lightning.Fabric(devices=1), model, config.n_layer, config.n_embd)
    return model


MODELS = {"transformers": HuggingFace, "litgpt": litgpt_model}


def setups(device, name="transformers"):
    """What is worth trying. On a CPU, plain attention can beat SDPA, and fp32 can beat bf16."""
    on_cpu = device.type == "cpu"
    attentions = ["sdpa", "eager"] if on_cpu and name == "transformers" else ["sdpa"]
    every = itertools.product([True, False] if on_cpu else [True], attentions, [False, True])
    return [{"bf16": b, "attention": a, "compiled": c} for b, a, c in every if b or a == "sdpa"]


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(name, architecture, batches, rate, device, bf16, attention, compiled):
    """The trained model, the seconds of its steps, and the seconds of compiling before them."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = MODELS[name](architecture, attention).to(device)
    ids, targets = (each.to(device) for each in batches)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    adam = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)
    cosine = transformers.get_cosine_schedule_with_warmup(adam, len(ids) // 10, len(ids))

    def loss_of(ids, targets):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return F.cross_entropy(model(ids).flatten(0, 1).float(), targets.flatten())

    loss_of = torch.compile(loss_of) if compiled else loss_of
    before = now(device)
    loss_of(ids[0], targets[0]).backward()
    started = now(device)
    for step in zip(ids, targets, strict=True):
        adam.zero_grad()
        loss_of(*step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        cosine.step()
    return model.eval(), now(device) - started, started - before


def trainer_rate(architecture, ids, device, bf16, attention, compiled):
    """Tokens per second of `transformers.Trainer`, over the second half of the steps in `ids`."""
    examples = [{"input_ids": row, "labels": row} for row in ids.flatten(0, 1)]
    model = HuggingFace(architecture, attention).model
    return ids[0].numel() * trainer_steps(model, examples, None, ids.shape[1], device, bf16, compiled)


def trainer_steps(model, examples, collator, batch_size, device, bf16, compiled, parts=1):
    """Steps per second, over the second half of a pass."""
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(now(device))

    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=len(examples) // batch_size,
            per_device_train_batch_size=batch_size // parts,
            gradient_accumulation_steps=parts,
            optim="adamw_torch_fused",
            bf16=bf16,
            torch_compile=compiled,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collator, examples, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    half = len(times) // 2
    return (len(times) - 1 - half) / (times[-1] - times[half])
