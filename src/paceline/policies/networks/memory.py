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

    def cell(self, projected: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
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
        if self._has_hooks():
            return self._step_through_pytorch(x, states)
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

    def _recurrent_weights(self, layer: int) -> tuple[Tensor, Tensor]:
        return getattr(self, f"weight_hh_l{layer}").t(), getattr(self, f"bias_hh_l{layer}")


class LSTM(Memory, nn.LSTM):
    """Hochreiter and Schmidhuber (1997), with a forget gate."""

    parts = ("h", "c")

    def _input_bias(self, layer: int) -> Tensor:
        return super()._input_bias(layer) + self._recurrent_weights(layer)[1]

    def cell(self, projected: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
        input_gate, forget_gate, candidate, output_gate = torch.addmm(projected, state[0], weight).chunk(4, dim=1)
        c = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * c.tanh(), c


class GRU(Memory, nn.GRU):
    """Cho et al. (2014)."""

    parts = ("h",)

    def cell(self, projected: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
        sizes = [2 * self.hidden_size, self.hidden_size]
        gates_x, candidate_x = projected.split(sizes, 1)
        gates_h, candidate_h = bias.addmm(state[0], weight).split(sizes, 1)
        reset_gate, update_gate = (gates_x + gates_h).sigmoid().chunk(2, dim=1)
        candidate = (candidate_x + reset_gate * candidate_h).tanh()
        return (candidate + update_gate * (state[0] - candidate),)


_KINDS = {"lstm": LSTM, "gru": GRU}


class MemoryPlan:
    """A policy's arguments about memory, checked. The names are sb3-contrib's, and hold for a GRU too."""

    def __init__(self, kind: Any, size: Any, layers: Any, options: dict[str, Any] | None) -> None:
        if str(kind).lower() not in _KINDS:
            raise SettingError(f"There is no memory {kind!r}. {suggest(str(kind), _KINDS)}")
        for name in (options or {}).keys() - {"dropout"}:
            raise SettingError(f"lstm_kwargs may only hold dropout, not {name!r}.")
        self._class = _KINDS[str(kind).lower()]
        self.size = positive_count("lstm_hidden_size", 256 if size is None else size)
        self._layers = positive_count("n_lstm_layers", 1 if layers is None else layers)
        self._dropout = number_in("dropout", (options or {}).get("dropout", 0.0), 0, 1)

    def make(self, features: int, prefix: str = "") -> Memory:
        memory = self._class(features, self.size, self._layers, dropout=self._dropout)
        memory.keys = [prefix + part for part in memory.parts]
        return memory
