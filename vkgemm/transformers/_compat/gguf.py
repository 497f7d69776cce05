"""How transformers' models lay out what a GGUF file holds in another way."""

import torch


def interleaves_gate_and_up(experts: torch.nn.Module) -> bool:
    """Whether the rows of a layer's `gate_up_proj` alternate. Otherwise all of the gate's come first."""
    return not experts.is_concatenated
