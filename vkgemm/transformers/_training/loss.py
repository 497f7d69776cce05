"""A language model's loss. It makes no float32 copy of the logits, and in training it never holds all of them."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched
from vkgemm.torch._eager.modules import give_way
from vkgemm.torch._fused.cross_entropy import cross_entropy
from vkgemm.transformers._compat.trainer import has_usual_loss, usual_loss
from vkgemm.transformers._training import logits as lazy
from vkgemm.transformers._training.logits import LazyLogits, Recipe


def install_loss(model: PreTrainedModel) -> None:
    if type(head := model.get_output_embeddings()) is torch.nn.Linear and has_usual_loss(model):
        model.loss_function = causal_loss
        give_way(head, lazy.lazy_head)


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: object,
) -> Tensor:
    """The arguments and the result are those of transformers' own."""
    if torch.compiler.is_compiling():
        return usual_loss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)
    targets = (
        torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    )
    fits = (
        targets.dtype == torch.int64
        and logits.shape[-1] == vocab_size
        and 0 < targets.numel() * vocab_size == logits.numel()
    )
    recipe = logits.recipe if isinstance(logits, LazyLogits) and logits.recipe.values is None else None
    if not (fits and is_ours(logits) and (recipe or is_unwatched([logits]))):
        return usual_loss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others)
    targets = targets.reshape(-1).to(logits.device)
    if recipe and logits.requires_grad:
        total = _sum_by_parts(recipe, targets, ignore_index)
    else:
        total = cross_entropy(logits.reshape(-1, vocab_size), targets, ignore_index)[0].sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def _sum_by_parts(recipe: Recipe, targets: Tensor, ignored: int) -> Tensor:
    """The backward pass computes each part's logits again."""

    def losses_of(hidden: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(recipe.logits_of(hidden), wanted, ignored)[0]

    rows = 1 << max(lazy.MOST_LOGITS // len(recipe.weight), 1).bit_length() - 1  # which fill the products' tiles
    parts = zip(recipe.hidden.reshape(len(targets), -1).split(rows), targets.split(rows), strict=True)
    return torch.cat(
        [checkpoint(losses_of, *each, use_reentrant=False, preserve_rng_state=False) for each in parts]
    ).sum()
