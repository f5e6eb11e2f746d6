"""Dimuon in PyTorch, in double precision, word for word as docs/optimizers.md defines it."""

from dataclasses import dataclass

import torch

POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)


@dataclass
class Rule:
    """Its fields are there so that a test can get the rule wrong on purpose."""

    table: tuple = POLAR_EXPRESS
    safety: float = 1.01
    floor: float = 1e-4
    exponent: float = 0.175
    scales_from_new_momentum: bool = False

    def scales(self, momentum):
        if not momentum.any():
            return torch.ones_like(momentum)
        rows, columns = (momentum.square().sum(dim, keepdim=True) for dim in (1, 0))
        return (rows / rows.max() + self.floor) ** -0.25 * (columns / columns.max() + self.floor) ** -0.25

    def change(self, old, new, learning_rate):
        """Returns what a step adds to one matrix, from its momentum before and after the step."""
        if len(new) > len(new.T):
            return self.change(old.T, new.T, learning_rate).T
        if not new.any():
            return torch.zeros_like(new)
        r, scales = len(new), self.scales(new if self.scales_from_new_momentum else old)
        x = scales * new
        x = x / (self.safety * x.norm())
        for a, b, c in self.table:
            gram = x @ x.T
            x = (
                a / self.safety * torch.eye(r, dtype=x.dtype)
                + b / self.safety**3 * gram
                + c / self.safety**5 * gram @ gram
            ) @ x
        direction = scales * x
        return -learning_rate * r**0.5 * (r / 32) ** self.exponent * direction / direction.norm()


class Dimuon:
    def __init__(self):
        self.old, self.momentum = {}, {}

    def step(self, gradients, learning_rate, beta1=0.9, grad_clip_norm=0.0):
        """Takes each matrix's gradient by its name, and returns its change."""
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm().item()
        clip = min(grad_clip_norm / (norm + 1e-6), 1) if grad_clip_norm > 0 else 1
        self.old = self.momentum or {name: torch.zeros_like(gradient) for name, gradient in gradients.items()}
        self.momentum = {name: beta1 * old + (1 - beta1) * clip * gradients[name] for name, old in self.old.items()}
        return self.changes(Rule(), learning_rate)

    def changes(self, rule, learning_rate):
        """Returns the changes that a rule would have made in the last step."""
        return {name: rule.change(self.old[name], new, learning_rate) for name, new in self.momentum.items()}
