"""`load` fetches all the files of a hub model that it needs, and no others."""

from pathlib import Path

import huggingface_hub
import pytest
import torch

from tests.support.checkpoints import random_model, write_folder, write_gguf, write_tokenizer
from tests.support.gguf_files import write
from tests.support.hub import NAME, Hub
from vkgemm.transformers import load
from vkgemm.transformers._loading.sources import open_source


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path, monkeypatch)


def assert_holds(model, cpu):
    torch.testing.assert_close({name: each.cpu() for name, each in model.state_dict().items()}, cpu.state_dict())


@pytest.mark.parametrize("shard", [0, -1])
def test_a_split_gguf_file(hub, shard):
    cpu, folder = random_model(), write_folder(hub.repository, random_model()) / "Q8_0"
    folder.mkdir()
    write_gguf(folder / "m.gguf", cpu, "llama", split_max_tensors=8)
    write_gguf(folder / "other.gguf", cpu, "llama")
    hub.fetch_settings()
    shards = sorted(f"Q8_0/{path.name}" for path in folder.glob("m-*"))
    assert_holds(load(NAME, gguf_file=shards[shard], tokenizer=NAME, **hub.options)[0], cpu)
    assert (len(shards), hub.fetched_weights()) == (3, set(shards))


def test_a_tag_names_a_gguf_file_with_all_its_shards(hub):
    cpu, folder = random_model(), hub.repository / "Q8_0"
    folder.mkdir()
    write_gguf(folder / "m-Q8_0.gguf", cpu, "llama", split_max_tensors=8)
    for name in "m-Q4_K_M.gguf", "A-mmproj-Q8_0.gguf":
        (hub.repository / name).touch()
    assert_holds(load(f"{NAME}:q8_0", tokenizer=write_tokenizer(hub.cache / "words"))[0], cpu)
    assert hub.fetched_weights() == {f"Q8_0/m-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)}


def test_an_unknown_tag_lists_the_others_and_fetches_nothing(hub):
    for name in "m-Q4_K_M.gguf", "m.Q8_0-00001-of-00002.gguf", "m.Q8_0-00002-of-00002.gguf", "mmproj-F16.gguf":
        (hub.repository / name).touch()
    with pytest.raises(FileNotFoundError, match=r"owner/model has no tag 'F16'; its tags are 'Q4_K_M', 'Q8_0'$"):
        load(f"{NAME}:F16")
    with pytest.raises(ValueError, match="both name a file"):
        load(f"{NAME}:Q8_0", gguf_file="m-Q4_K_M.gguf")
    assert hub.fetched_weights() == set()


def test_a_tag_chooses_within_a_subfolder(hub):
    for folder in "a", "b":
        (hub.repository / folder).mkdir()
        write(hub.repository / folder / "m-F32.gguf")
    assert open_source(f"{NAME}:F32", subfolder="b").name == str(hub.snapshot / "b" / "m-F32.gguf")


def test_a_tag_finds_a_cached_file_with_no_hub(hub, monkeypatch):
    monkeypatch.undo()  # so the hub's own client reads its cache
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    path = write(hub.snapshot / "m-F32.gguf")
    for options in hub.options, {"cache_dir": hub.cache}:
        assert Path(open_source(f"{NAME}:F32", options).name).samefile(path)
    with pytest.raises(huggingface_hub.errors.OfflineModeIsEnabled):
        open_source("owner/other:F32", {"cache_dir": hub.cache})


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float32}])
def test_one_file_of_another_name(hub, options):
    cpu = random_model()
    (write_folder(hub.repository, cpu) / "model.safetensors").rename(hub.repository / "weights-4bit.safetensors")
    write_folder(hub.repository / "original", cpu)
    hub.fetch_settings()
    assert_holds(load(NAME, **hub.options, **options)[0], cpu)
    assert hub.fetched_weights() == {"weights-4bit.safetensors"}


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "part.safetensors.index.json"])
def test_shards_of_other_names(hub, index):
    cpu = random_model()
    listed = write_folder(hub.repository, cpu, max_shard_size="150KB") / "model.safetensors.index.json"
    listed.write_text(listed.read_text().replace("model-0", "part[a]-0"))
    listed.rename(hub.repository / index)
    shards = {path.name: path.name.replace("model-0", "part[a]-0") for path in hub.repository.glob("*.safetensors")}
    for old, new in shards.items():
        (hub.repository / old).rename(hub.repository / new)
    (hub.repository / "consolidated.safetensors").touch()
    hub.fetch_settings()
    assert_holds(load(NAME, **hub.options)[0], cpu)
    assert hub.fetched_weights() == set(shards.values())


def test_a_pytorch_file_comes_before_safetensors_of_another_name(hub):
    cpu = random_model()
    (write_folder(hub.repository, cpu) / "model.safetensors").rename(hub.repository / "consolidated.safetensors")
    torch.save(cpu.state_dict(), hub.repository / "pytorch_model.bin")
    hub.fetch_settings()
    assert_holds(load(NAME, **hub.options)[0], cpu)
    assert hub.fetched_weights() == {"pytorch_model.bin"}


def test_a_subfolder(hub):
    cpu = random_model(hidden_size=32)
    write_folder(hub.repository, random_model())
    write_folder(hub.repository / "small", cpu)
    hub.fetch_settings()
    assert_holds(load(NAME, subfolder="small", **hub.options)[0], cpu)
    assert hub.fetched_weights() == {"small/model.safetensors"}


def test_a_model_that_is_too_large_is_not_fetched(hub):
    write_folder(hub.repository, random_model())
    hub.fetch_settings()
    with pytest.raises(torch.OutOfMemoryError, match="max_memory"):
        load(NAME, max_memory={0: "100KB"}, **hub.options)
    assert hub.fetched_weights() == set()
