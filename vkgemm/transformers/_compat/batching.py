"""Lets a loaded model give `generate_batch` a manager of ours, for which transformers has no hook."""

from collections.abc import Callable

from transformers import PreTrainedModel
from transformers.generation.continuous_batching import RequestStatus, continuous_api
from transformers.generation.continuous_batching.requests import GenerationOutput
from transformers.generation.continuous_batching.utils import WorkloadHints

from vkgemm.torch._compat import patch

__all__ = ["GenerationOutput", "RequestStatus", "WorkloadHints", "fork_ids", "keep_manager", "serve_managers"]


def fork_ids(request_id: str, count: int) -> list[str]:
    """The names under which `generate_batch` looks for a request's several answers."""
    return [request_id, *(f"{request_id}__child#{each}" for each in range(count - 1))]


def keep_manager(model: PreTrainedModel, manager: object) -> None:
    """Where `init_continuous_batching` finds it again."""
    vars(model)["_cached_continuous_batching_manager"] = manager


def serve_managers(kind: type, is_wanted: Callable[[PreTrainedModel], object]) -> None:
    theirs = continuous_api.ContinuousBatchingManager

    class Either(type):
        def __call__(cls, model: PreTrainedModel, *args: object, **kwargs: object) -> object:
            return (kind if is_wanted(model) else theirs)(model, *args, **kwargs)

        def __instancecheck__(cls, each: object) -> bool:
            return isinstance(each, (kind, theirs))

    patch(continuous_api, "ContinuousBatchingManager", Either("ContinuousBatchingManager", (), {}))
