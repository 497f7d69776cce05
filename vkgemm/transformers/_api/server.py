"""Has the model's process load it, and then serves it until a signal comes."""

import signal
from collections.abc import Callable
from contextlib import suppress

import uvicorn

import vkgemm as vg
from vkgemm.transformers._api.app import app_for
from vkgemm.transformers._api.guards import Access
from vkgemm.transformers._api.jobs import Jobs
from vkgemm.transformers._api.prompts import Model, Prompts
from vkgemm.transformers._api.worker import Child, Loading, Worker
from vkgemm.transformers._loading.load import configs_of, processor_of
from vkgemm.transformers._loading.processors import tokenizer_in
from vkgemm.transformers._loading.tokenizers import tokenizer_of
from vkgemm.transformers._serving.engine import context_of
from vkgemm.transformers._serving.requests import Sizes


def serve(
    child: Child,
    loading: Loading,
    name: str,
    adapters: dict[str, str],
    sizes: Sizes,
    access: Access,
    address: tuple[str, int],
    read_image: Callable[[str, bytes], object],
) -> None:
    """`adapters` are folders, by the names under which they are served."""
    config, generation = configs_of(loading.name_or_path)
    if config.is_encoder_decoder:
        raise ValueError("serve takes no encoder-decoder model")
    if (context := sizes.longest or context_of(config)) > context_of(config):
        raise ValueError(f"--context is {context:,}, and the model has {context_of(config):,} positions")
    worker, processor = Worker(child, loading, list(adapters.values()), sizes), None
    with suppress(vg.UnsupportedError):  # it cannot see
        processor = processor_of(loading.name_or_path, loading.tokenizer)
    tokenizer = tokenizer_in(processor) if processor else tokenizer_of(loading.tokenizer or loading.name_or_path)
    worker.wait_until_ready()
    try:
        words, context = config.get_text_config().vocab_size, min(context, worker.load.cache_tokens or context)
        models = [base := Model(name, tokenizer, processor, generation, words, context)]
        for own_name, folder in adapters.items():
            own = tokenizer if loading.tokenizer else tokenizer_of(loading.name_or_path, folder)
            if own.get_vocab() != tokenizer.get_vocab():
                raise ValueError(f"the adapter {folder!r} has tokens of its own, so serve its folder as the model")
            models.append(base._replace(name=own_name, tokenizer=own, place=len(models)))
        app = app_for([Prompts(each, read_image) for each in models], Jobs(worker, tokenizer), access)
        for each in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once the last request has ended
            signal.signal(each, signal.SIG_IGN)
        uvicorn.run(app, host=address[0], port=address[1], access_log=False, server_header=False)
    finally:
        worker.close()
