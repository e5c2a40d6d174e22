"""TensorFlow's RMSprop, which A2C's published Atari settings rest on."""

import torch
from torch import Tensor

from paceline import engine


class RMSpropTFLike(engine.RMSprop):
    """Its mean square starts at 1, and `eps` goes inside the root. It has no momentum and isn't centred."""

    def _state_of(self, weights: Tensor) -> dict[str, Tensor]:
        if "square_avg" not in self.state[weights]:
            self.state[weights]["square_avg"] = torch.ones_like(weights)
        return super()._state_of(weights)

    def _update(self, *tensors: Tensor) -> None:
        weights, mean_square, step, gradient, settings = tensors
        rate, alpha, eps, decay = settings.to(weights.dtype).unbind()
        gradient = gradient + decay * weights
        step.add_(1)
        mean_square.copy_(alpha * mean_square + (1 - alpha) * gradient * gradient)
        weights.sub_(rate * gradient / (mean_square + eps).sqrt())
