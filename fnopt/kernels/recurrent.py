"""The recurrent layers RNN, GRU and LSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fnopt.kernels.table import kernel, widened
from fnopt.model.weights import Array

_Activation: TypeAlias = Callable[[Array], Array]

ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (lambda x: np.maximum(x, 0), {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), {}),
    "softsign": (lambda x: x / (1 + np.abs(x)), {}),
    "softplus": (lambda x: np.logaddexp(x, 0), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1, "beta": 1}),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), {"alpha": 1}),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), {"alpha": 1}),
}
"""Each function by its name in lower case, with the defaults of its parameters."""


@dataclass
class _Cell:
    """One direction of a layer. A step maps the input's share of the gates, and the state, to the next state."""

    recurrence: Array
    bias: Array
    peepholes: Array | None
    activations: list[_Activation]
    clip: float | None
    linear_before_reset: int = 0
    input_forget: int = 0

    def activate(self, index: int, x: Array) -> Array:
        return self.activations[index](x if self.clip is None else x.clip(-self.clip, self.clip))

    def rnn(self, x: Array, hidden: Array) -> tuple[Array, ...]:
        return (self.activate(0, x + hidden @ self.recurrence + self.bias),)

    def gru(self, x: Array, hidden: Array) -> tuple[Array, ...]:
        size = len(self.recurrence)
        gates, new = slice(2 * size), slice(2 * size, None)
        both = self.activate(0, x[:, gates] + hidden @ self.recurrence[:, gates] + self.bias[gates])
        update, reset = both[:, :size], both[:, size:]
        if self.linear_before_reset:
            past = reset * (hidden @ self.recurrence[:, new] + self.bias[new])
        else:
            past = (reset * hidden) @ self.recurrence[:, new] + self.bias[new]
        return ((1 - update) * self.activate(1, x[:, new] + past) + update * hidden,)

    def lstm(self, x: Array, hidden: Array, cell: Array) -> tuple[Array, ...]:
        gates = (x + hidden @ self.recurrence + self.bias).reshape(len(x), 4, len(self.recurrence)).swapaxes(0, 1)

        def gate(index: int, cell: Array) -> Array:
            peeks = self.peepholes
            return self.activate(0, gates[index] if peeks is None else gates[index] + peeks[index] * cell)

        admitted = gate(0, cell)
        cell = (1 - admitted if self.input_forget else gate(2, cell)) * cell + admitted * self.activate(1, gates[3])
        return gate(1, cell) * self.activations[2](cell), cell


def _layer(
    step: Callable[..., tuple[Array, ...]],
    usual_activations: tuple[str, ...],
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    output_sequence: int = 0,  # it only says whether the first output may be left out
    **variant: int,
) -> tuple[Array, ...]:
    count, size = 2 if direction == "bidirectional" else 1, recurrence.shape[-1]
    if len(weights) != count or hidden_size not in (None, size):
        raise ValueError(f"the weights are for {len(weights)} direction(s) and a hidden size of {size}")
    data = widened(x.swapaxes(0, 1) if layout else x)
    if lengths is not None and (lengths.shape != data.shape[1:2] or ((lengths < 0) | (lengths > len(data))).any()):
        raise ValueError(f"sequence_lens must hold {data.shape[1]} lengths from 0 to {len(data)}")
    functions = list(_activations(activations or usual_activations * count, activation_alpha, activation_beta))
    each = len(usual_activations)
    if len(functions) < each * count:
        raise ValueError(f"it needs {each * count} activations, and has {len(functions)}")
    states = np.zeros((2 if step is _Cell.lstm else 1, count, data.shape[1], size), data.dtype)
    for state, initial in zip(states, (initial_h, initial_c), strict=False):
        if initial is not None:
            state[...] = initial.swapaxes(0, 1) if layout else initial
    biases = np.zeros((count, 2 * weights.shape[1]), data.dtype) if bias is None else widened(bias)
    history = np.zeros((len(data), count, data.shape[1], size), data.dtype)
    for side in range(count):
        input_bias, hidden_bias = np.split(biases[side], 2)
        peeks = None if peepholes is None else widened(peepholes[side]).reshape(3, size)
        own = functions[side * each : (side + 1) * each]
        cell = _Cell(widened(recurrence[side]).T, hidden_bias, peeks, own, clip, **variant)
        shares = np.tensordot(data, widened(weights[side]), (2, 1)) + input_bias
        times = range(len(data))[:: -1 if side or direction == "reverse" else 1]
        _unroll(functools.partial(step, cell), shares, times, lengths, states[:, side], history[:, side])
    results = (history.transpose(2, 0, 1, 3), *states.swapaxes(1, 2)) if layout else (history, *states)
    return tuple(result.astype(x.dtype, copy=False) for result in results)


def _unroll(step: Any, shares: Array, times: range, lengths: Array | None, state: Array, history: Array) -> None:
    """Run the cell over time, filling `history` and `state`. Times past a sequence's length are skipped."""
    for time in times:
        rows = slice(None) if lengths is None else lengths > time
        state[:, rows] = step(shares[time, rows], *state[:, rows])
        history[time, rows] = state[0, rows]
    if lengths is not None:
        state[:, lengths == 0] = 0  # the specification is silent, and ONNX Runtime does this


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[_Activation]:
    """Return the activation functions. Each that has an alpha or a beta takes the next one from its list."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        function, defaults = ACTIVATIONS[name.lower()]
        yield functools.partial(function, **{key: next(given[key], default) for key, default in defaults.items()})


kernel("RNN")(functools.partial(_layer, _Cell.rnn, ("Tanh",)))
kernel("GRU")(functools.partial(_layer, _Cell.gru, ("Sigmoid", "Tanh")))
kernel("LSTM")(functools.partial(_layer, _Cell.lstm, ("Sigmoid", "Tanh", "Tanh")))
