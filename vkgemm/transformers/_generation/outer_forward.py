"""The `forward` of the model round a text model, which also takes images.

Its steps of text are recorded whole, with the lookup of their embeddings. Any other call runs its own code, which then
calls the text model, whose steps are recorded too where it is given no more than embeddings and positions.
"""

from typing import cast

from transformers import Cache, PreTrainedModel

from vkgemm.transformers._generation.forward import Forward, by_name
from vkgemm.transformers._generation.parts import text_model_of
from vkgemm.transformers._generation.step_inputs import is_inference, uses_cache
from vkgemm.transformers._state.cache import adopt, new_cache


class OuterForward(Forward):
    _untold: str | None = None

    def explain(self, base: PreTrainedModel, obstacle: str | None) -> None:
        """It is worth a warning only if it keeps the text model from being replayed too."""
        self._untold = obstacle

    def _unrecorded(self, base: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        given, inner = by_name(base, args, kwargs), text_model_of(base).forward
        if not (isinstance(inner, Forward) and is_inference() and uses_cache(base, given)):
            return self._own_way(base, *args, **kwargs)
        cache = new_cache(base) if given.get("cache") is None else cast(Cache, given["cache"])
        # Once transformers' layers hold a prompt, they can no longer become ours.
        layers = {} if inner.runner().obstacle else adopt(cache)
        output = self._own_way(base, **given | {"cache": cache})
        if self._untold and not any(each.is_replayed for each in layers.values()):
            inner.explain(base, self._untold)
        self._untold = None
        return output
