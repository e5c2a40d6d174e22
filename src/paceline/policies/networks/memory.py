"""Recurrent layers, with their cells written out so that they run on the tape."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.errors import SettingError, suggest
from paceline.experience.situation import History, Situation
from paceline.policies.arguments import number_in, positive_count

State = tuple[Tensor, ...]
"""Of one layer, each part [batch, units]. The first is the layer's output."""


class Memory(nn.RNNBase):
    """PyTorch's weights and equations. Its part of a carry is `h`, and `c` for an LSTM, each [layers, units] an env."""

    parts: ClassVar[tuple[str, ...]]
    keys: list[str]

    def cell(self, projected: Tensor, state: State, *weights: Any) -> State:
        raise NotImplementedError

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.keys, (self.num_layers, self.hidden_size))

    def recall(self, encode: Any, situation: Situation) -> Tensor:
        """The output for each of `situation`'s observations. `encode` makes [rows, features] of a batch of them."""
        history, carry = situation.history, situation.carry
        if carry is not None:
            states = self._step(encode(situation.observation), self._states_in(carry))
            carry.update(zip(self.keys, (torch.stack(part, dim=1) for part in zip(*states, strict=True)), strict=True))
            return states[-1][0]
        if history is None:
            raise SettingError(
                "A policy with memory needs more than an observation. Use predict(observation, state, episode_start)."
            )
        count = history.starts.shape[1]
        if situation.follows is None:
            return self._replay(encode, history, history.burn_in + history.length)[-1][0]
        rows = situation.follows - history.burn_in * count
        states = [
            tuple(part.index_select(0, rows) for part in layer)
            for layer in self._replay(encode, history, len(history.starts))
        ]
        return self._step(encode(situation.observation), states)[-1][0]

    def _states_in(self, carry: dict[str, Tensor]) -> list[State]:
        return [tuple(carry[key][:, layer] for key in self.keys) for layer in range(self.num_layers)]

    def _step(self, x: Tensor, states: list[State]) -> list[State]:
        return self._step_through_pytorch(x, states) if self._has_hooks() else self._step_by_cells(x, states)

    def _step_by_cells(self, x: Tensor, states: list[State]) -> list[State]:
        after = []
        for layer, state in enumerate(states):
            after.append(self.cell(self._project(x, layer), state, *self._recurrent_weights(layer)))
            x = after[-1][0]
        return after

    def _has_hooks(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks)

    def _step_through_pytorch(self, x: Tensor, states: list[State]) -> list[State]:
        """Calls this module as PyTorch's own, so that its hooks get the arguments and results that they expect."""
        parts = tuple(torch.stack(part) for part in zip(*states, strict=True))
        output, after = self(x.unsqueeze(0), parts if len(parts) > 1 else parts[0])
        layers = list(zip(*(part.unbind() for part in (after if len(parts) > 1 else [after])), strict=True))
        return [*layers[:-1], (output[0], *layers[-1][1:])]

    def _unroll_through_pytorch(
        self, x: Tensor, starts: Any, fresh: list[State], states: list[State] | None
    ) -> list[State]:
        count, trail = len(x) // len(starts), []
        for step, is_start in enumerate(starts):
            rows = slice(step * count, (step + 1) * count)
            restarts = [tuple(part[rows] for part in layer) for layer in fresh]
            pairs = (zip(*layers, strict=True) for layers in zip(restarts, states or restarts, strict=True))
            states = [tuple(torch.where(is_start, new, old) for new, old in layer) for layer in pairs]
            trail.append(states := self._step_through_pytorch(x[rows], states))
        return [tuple(torch.cat(part) for part in zip(*layer, strict=True)) for layer in zip(*trail, strict=True)]

    def _replay(self, encode: Any, history: History, stop: int) -> list[State]:
        """Each layer's state after each step from the burn-in up to `stop`, as [steps * sequences, units]."""
        count, states = history.starts.shape[1], None
        if history.burn_in:
            with torch.no_grad():
                warm = self._unroll(encode, history, 0, history.burn_in, None)
                states = [tuple(part[-count:] for part in layer) for layer in warm]
        return self._unroll(encode, history, history.burn_in, stop, states)

    def _unroll(self, encode: Any, history: History, start: int, stop: int, states: list[State] | None) -> list[State]:
        steps, count = stop - start, history.starts.shape[1]
        x, starts = encode(history.rows(start, stop)), history.starts[start:stop, :, None].unbind()
        if self.keys[0] in history.stored:
            fresh = self._states_in({key: history.stored[key][start * count : stop * count] for key in self.keys})
        else:
            fresh = [(x.new_zeros(()).expand(len(x), self.hidden_size),) * len(self.keys)] * self.num_layers
        if self._has_hooks():
            return self._unroll_through_pytorch(x, starts, fresh, states)
        layers = []
        for layer in range(self.num_layers):
            restarts = list(zip(*(part.unflatten(0, (steps, count)).unbind() for part in fresh[layer]), strict=True))
            inputs, weights = self._project(x, layer).view(steps, count, -1).unbind(), self._recurrent_weights(layer)
            state, trail = restarts[0] if states is None else states[layer], []
            for projected, is_start, restart in zip(inputs, starts, restarts, strict=True):
                state = tuple(torch.where(is_start, new, old) for new, old in zip(restart, state, strict=True))
                trail.append(state := self.cell(projected, state, *weights))
            layers.append(tuple(torch.cat(part) for part in zip(*trail, strict=True)))
            x = layers[-1][0]
        return layers

    def _project(self, x: Tensor, layer: int) -> Tensor:
        """The part of the gates that doesn't depend on the state, for any number of steps at once."""
        x = F.dropout(x, self.dropout, self.training) if layer and self.dropout else x
        return F.linear(x, getattr(self, f"weight_ih_l{layer}"), self._input_bias(layer))

    def _input_bias(self, layer: int) -> Tensor:
        return getattr(self, f"bias_ih_l{layer}")

    def _recurrent_weights(self, layer: int) -> tuple[Any, ...]:
        return getattr(self, f"weight_hh_l{layer}").t(), getattr(self, f"bias_hh_l{layer}")


class LSTM(Memory, nn.LSTM):
    """Hochreiter and Schmidhuber (1997), with a forget gate."""

    parts = ("h", "c")

    def _input_bias(self, layer: int) -> Tensor:
        return super()._input_bias(layer) + self._recurrent_weights(layer)[1]

    def cell(self, projected: Tensor, state: State, *weights: Any) -> State:
        return _lstm_update(torch.addmm(projected, state[0], weights[0]), state[1])


class GRU(Memory, nn.GRU):
    """Cho et al. (2014)."""

    parts = ("h",)

    def cell(self, projected: Tensor, state: State, *weights: Any) -> State:
        (weight, bias), sizes = weights, [2 * self.hidden_size, self.hidden_size]
        gates_x, candidate_x = projected.split(sizes, 1)
        gates_h, candidate_h = bias.addmm(state[0], weight).split(sizes, 1)
        reset_gate, update_gate = (gates_x + gates_h).sigmoid().chunk(2, dim=1)
        candidate = (candidate_x + reset_gate * candidate_h).tanh()
        return (candidate + update_gate * (state[0] - candidate),)


class TwoSpeed(Memory):
    """A fast LSTM cell, and a slow one that reads it every `period` steps and feeds it at every step.

    This is the core of Jaderberg et al. (2019) without the latent variable. What the slow cell holds fades `period`
    times more slowly, and so does its gradient. `phase` counts an episode's steps since the last tick.
    """

    parts = ("h", "c", "slow_h", "slow_c", "phase")

    def __init__(self, features: int, size: int, layers: int, dropout: float, period: int = 10) -> None:
        super().__init__("LSTM", features, size, layers, dropout=dropout)
        self.period = period
        self.slow = nn.ModuleList(nn.Linear(2 * size, 4 * size) for _ in range(layers))
        self.slow_to_fast: Any = nn.ModuleList(nn.Linear(size, 4 * size, bias=False) for _ in range(layers))

    def _recurrent_weights(self, layer: int) -> tuple[Any, ...]:
        weight, bias = super()._recurrent_weights(layer)
        return torch.cat([weight, self.slow_to_fast[layer].weight.t()]), bias, self.slow[layer]

    def _input_bias(self, layer: int) -> Tensor:
        return super()._input_bias(layer) + super()._recurrent_weights(layer)[1]

    def cell(self, projected: Tensor, state: State, *weights: Any) -> State:
        (h, c, slow_h, slow_c, phase), (weight, _, slow) = state, weights
        h, c = _lstm_update(torch.addmm(projected, torch.cat([h, slow_h], dim=1), weight), c)
        ticked, ticks = _lstm_update(slow(torch.cat([h, slow_h], dim=1)), slow_c), phase == 0
        slow_h, slow_c = torch.where(ticks, ticked[0], slow_h), torch.where(ticks, ticked[1], slow_c)
        return h, c, slow_h, slow_c, torch.where(phase >= self.period - 1, 0.0, phase + 1)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """As an `nn.LSTM` does, from [steps, batch, features] and a [layers, batch, units] tensor for each part."""
        states, outputs = list(zip(*(part.unbind() for part in state), strict=True)), []
        for step in x:
            states = self._step_by_cells(step, states)
            outputs.append(states[-1][0])
        return torch.stack(outputs), tuple(torch.stack(part) for part in zip(*states, strict=True))


def _lstm_update(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * c.tanh(), c


_KINDS: dict[str, Any] = {"lstm": LSTM, "gru": GRU, "two_speed": TwoSpeed}


class MemoryPlan:
    """A policy's arguments about memory, checked. The names are sb3-contrib's, and hold for every kind."""

    def __init__(self, kind: Any, size: Any, layers: Any, options: dict[str, Any] | None) -> None:
        if str(kind).lower() not in _KINDS:
            raise SettingError(f"There is no memory {kind!r}. {suggest(str(kind), _KINDS)}")
        self._class, options = _KINDS[str(kind).lower()], options or {}
        known = ("dropout", "period") if self._class is TwoSpeed else ("dropout",)
        for name in options.keys() - known:
            raise SettingError(f"lstm_kwargs may only hold {' and '.join(known)}, not {name!r}.")
        self.size = positive_count("lstm_hidden_size", 256 if size is None else size)
        self._layers = positive_count("n_lstm_layers", 1 if layers is None else layers)
        self._options = {"dropout": number_in("dropout", options.get("dropout", 0.0), 0, 1)}
        if "period" in options:
            self._options["period"] = positive_count("period", options["period"])

    def make(self, features: int, prefix: str = "") -> Memory:
        memory = self._class(features, self.size, self._layers, **self._options)
        memory.keys = [prefix + part for part in memory.parts]
        return memory
