"""Training in one process, one matrix at a time, with none of pfm's trainer in it."""

import functools

import torch
import torch.nn.functional as F

from core import ranks


def newton_schulz(matrix):
    if matrix.shape[0] > matrix.shape[1]:
        return newton_schulz(matrix.T).T
    x = matrix / matrix.norm()
    for _ in range(5):
        x = 3.4445 * x - 4.7750 * (x @ x.T) @ x + 2.0315 * (x @ x.T) @ (x @ x.T) @ x
    return x


def relative_rate(name):
    return ranks.RELATIVE.get("vector" if "norm" in name else name.removesuffix(".weight"), 1)


@functools.cache
def reference(optimizer="muon", tied=True, steps=8, left_out=()):
    """The losses by step, the first step's gradients and the final weights."""
    model = ranks.blueprint(tied).build()
    parameters, schedule = dict(model.named_parameters()), ranks.replace(ranks.SCHEDULE, steps=steps)
    hidden = [name for name in parameters if name.startswith("blocks") and "norm" not in name]
    momenta = {name: torch.zeros_like(parameters[name]) for name in hidden if optimizer == "muon"}
    groups = [
        {"params": [each], "weight_decay": 0.1 * (name in hidden), "relative": relative_rate(name)}
        for name, each in parameters.items()
        if name not in momenta
    ]
    adam, losses = torch.optim.AdamW(groups, betas=(0.8, 0.99), eps=1e-10), {}
    for step in sorted(set(range(1, steps + 1)) - set(left_out)):
        states, targets = model.scored(ranks.Ragged(model).prepare(range(5 * step - 5, 5 * step))[0])
        loss = F.cross_entropy(states @ model.head.weight.T, targets)
        model.zero_grad()
        loss.backward()
        losses[step] = loss.item()
        if step == 1:
            gradients = {name: each.grad.clone() for name, each in parameters.items()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), schedule.clip)
        assert step > 8 or norm > schedule.clip

        rate, beta = schedule.rate_at(step), 0.95
        for group in adam.param_groups:
            group["lr"] = rate * group["relative"]
        adam.step()
        for name, momentum in momenta.items():
            weight = parameters[name]
            momenta[name] = momentum = beta * momentum + (1 - beta) * weight.grad
            update = newton_schulz(beta * momentum + (1 - beta) * weight.grad)
            scale = max(1, weight.shape[0] / weight.shape[1]) ** 0.5
            weight.data = weight.data * (1 - 0.1 * rate) - rate * scale * update
    return losses, gradients, model.state_dict()
