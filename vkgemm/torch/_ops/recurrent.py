"""The cells of LSTM and GRU, which PyTorch leaves to any device but the CPU. Autograd follows their steps.

The last result of each is a workspace for a fused backward pass, and so is empty.
"""

from torch import Tensor

from vkgemm.torch._compat import Kernel


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    admit, keep, fresh, show = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * fresh.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs, hiddens = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = ((inputs[gate] + hiddens[gate]).sigmoid() for gate in (0, 1))
    fresh = (inputs[2] + reset * hiddens[2]).tanh()
    return fresh + keep * (hidden - fresh), hidden.new_empty(0)


CELLS: dict[str, Kernel] = {"_thnn_fused_lstm_cell": _lstm, "_thnn_fused_gru_cell": _gru}
