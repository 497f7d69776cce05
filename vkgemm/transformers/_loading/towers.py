"""The matrices that `format` leaves in 16 bits: those of a model's towers, and of what joins them to its text."""

import torch
from transformers import PreTrainedModel

from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers._generation.parts import is_multimodal, text_model_of

TOWER_FORMAT = "F16"  # unless they are stored in 16 bits already


def tower_matrices(model: torch.nn.Module) -> set[str]:
    """Their names. They are few beside the text's, and run once for an image, so fewer bits would gain little."""
    if not (isinstance(model, PreTrainedModel) and is_multimodal(model.config)):
        return set()
    for_text = {*text_model_of(model).modules(), model.get_output_embeddings()}
    return {name for name, matrix in matrices_of(model) if matrix.module not in for_text}
