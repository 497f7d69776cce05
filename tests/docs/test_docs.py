"""What the README and the manual show must run, match the code, and link to something."""

import ast
import inspect
import json
import re
import shlex
import shutil

import numpy as np
import pytest

import vkgemm as vg
from examples import linear as example
from tests.support.lane_orders import HARDWARE
from tests.support.pages import FENCE, HUB_NAME, PAGES, blocks, prose, spans
from tests.support.paths import ROOT
from vkgemm import _cli
from vkgemm._core.caps import Caps
from vkgemm._core.modules import shader_hash
from vkgemm._oracle import tolerances
from vkgemm._plan.attention import choice as attention_choice
from vkgemm._plan.matmul import choice

CALL = re.compile(r"(?:vg\.)?(\w+)\(((?:[^()]|\([^()]*\))*)\)")


def is_signature(code):
    return bool(re.search(r"[( ]\*,", code))


def snippets(page):
    return [code for code in blocks(page, "python") if not is_signature(code)]


@pytest.fixture(scope="module")
def docs_device(tmp_path_factory):
    """A default device and a cache of their own, since a snippet tunes. Matrix kernels are slow to compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKGEMM_CACHE_DIR", str(tmp_path_factory.mktemp("docs-cache")))
        with vg.Device(disable=["coopmat", "subgroup_ops"]) as device:
            patch.setattr("vkgemm._engine.device._default", device)
            yield device


@pytest.fixture
def tiny_model(tmp_path, monkeypatch):
    """It bears the name that would otherwise be downloaded."""
    pytest.importorskip("transformers", reason="the Llama example needs transformers, and so Python 3.11")
    from tokenizers import Tokenizer, models

    from tests.examples import test_llama_example as llama

    folder = tmp_path / HUB_NAME
    folder.mkdir(parents=True)
    llama.write_folder(folder, llama.random_weights("llama"), "llama", max_position_embeddings=256)
    Tokenizer(models.BPE({token: i for i, token in enumerate(llama.TOKENS)}, [])).save(str(folder / "tokenizer.json"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: pytest.fail(f"would download {name}"))


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)))
def test_the_python_runs_and_gives_the_shapes_in_its_comments(docs_device, page, tmp_path, monkeypatch, request):
    shutil.copytree(ROOT / "tests" / "data", tmp_path / "tests" / "data")  # a link needs a privilege on Windows
    monkeypatch.chdir(tmp_path)
    if any(HUB_NAME in code for code in snippets(page)):
        request.getfixturevalue("tiny_model")
    names = {}
    for code in snippets(page):
        exec(compile(code, page, "exec"), names)
        for name, shape in re.findall(r"^ *(\w+) = .*# (?:float32 \w+, )?[(\[]([\d, ]+)[)\]]$", code, re.M):
            assert names[name].shape == ast.literal_eval(shape)
    docs_device.synchronize()
    assert not docs_device._validation_messages


def signatures():
    for page in PAGES:
        for code in filter(is_signature, (*blocks(page, "python"), *spans(page))):
            found = CALL.findall(code)
            assert found, code
            yield from (pytest.param(name, parameters, id=f"{page}:{name}") for name, parameters in found)


@pytest.mark.parametrize(("name", "parameters"), list(signatures()))
def test_signatures_are_the_real_ones(name, parameters):
    def described(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert described(eval(f"lambda {' '.join(parameters.split())}: 0", {"np": np})) == described(getattr(vg, name))


def commands():
    for page in PAGES:
        lines = [line for code in blocks(page, "sh") for line in code.splitlines()]
        for line in (*lines, *(span for span in spans(page) if not re.search(r"\b[A-Z]{4,}\b", span))):
            if match := re.match(r"(?:scripts/run |python -m )?vkgemm ([^>]+)", line):
                yield match[1].partition("#")[0].strip()


@pytest.mark.parametrize("command", sorted(set(commands()) - {"--version"}))
def test_commands_parse(command):
    words = shlex.split(command)
    named = ["MODEL"] if words in (["chat"], ["serve"]) else []  # prose may name a command alone
    assert _cli._parser().parse_args(words + named).command == words[0]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(page))):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = (ROOT / page).parent / file if file else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs") and f"]({page})" not in PAGES["README.md"]] == []


def test_the_api_pages_name_everything_public():
    named = {word for span in spans("docs/api.md") + spans("docs/arrays.md") for word in re.findall(r"\w+", span)}
    assert set(vg.__all__) - named == {"__version__"}


def test_the_readmes_tables_repeat_measured_figures():
    def figures(text):
        return set(re.findall(r"(?<=\| )[\d.,]+(?= \|)", text))

    assert figures(PAGES["README.md"])
    assert figures(PAGES["README.md"]) <= figures(PAGES["docs/performance.md"])


@pytest.mark.parametrize(
    "name",
    [
        "whole-models",
        "offloading",
        "drafts",
        "serving",
        "images",
        "torch-models",
        "checkpoints",
        "fine-tuning",
        "paged",
        "adamw",
    ],
)
def test_a_sections_tables_have_the_figures_of_its_transcribed_file(name):
    path = f"bench/results/h100-{name}.json"
    (section,) = [each for each in PAGES["docs/performance.md"].split("\n## ") if path in each]
    shown = {float(cell.replace(",", "")) for cell in re.findall(r"(?<=\| )[\d.,]+(?=%? \|)", section)}
    assert shown
    assert shown <= {value for row in json.loads((ROOT / path).read_bytes())["rows"] for value in row.values()}


def test_nothing_asks_pip_for_our_name_which_is_someone_elses_on_pypi():
    sources = [path for folder in ("vkgemm", "bench", "examples", "scripts") for path in (ROOT / folder).rglob("*.py")]
    texts = PAGES | {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in sources}
    by_name = re.compile(r"""pip3? install (?:-[\w-]+ )*\\?['"]?vkgemm\b|vkgemm\[[\w{]""")
    assert [name for name, text in texts.items() if by_name.search(text)] == []


def test_the_recorded_conformance_report_is_of_these_shaders_or_the_readme_says_not():
    """CI has no GPU, so this is what keeps a shader that never ran on one from passing unnoticed."""
    report = json.loads((ROOT / "bench/results/h100-check.json").read_bytes())
    assert (report["failed"], report.get("not_run", 0)) == (0, 0)
    is_behind = report["shader_hash"] != shader_hash()
    assert ("The H100's conformance report is behind the shaders." in PAGES["README.md"]) == is_behind


def test_every_kernel_that_a_call_can_choose_is_in_the_glossary():
    kernels = {tiling.kernel for tiling in (*choice.TILINGS, *choice.INTEGER_TILINGS, *attention_choice.TILINGS)}
    assert kernels - set(spans("docs/glossary.md")) == set()


def test_the_example_holds_itself_to_the_contract():
    assert example.TOLERANCE == tolerances.PRODUCT


def test_the_recorded_run_of_amds_machine_code_reached_every_kernel_on_both_gpus_at_both_widths():
    runs = json.loads((ROOT / "bench/results/amd-emulated.json").read_bytes())["runs"]
    assert sorted(runs) == ["rdna3-32", "rdna3-64", "rdna4-32", "rdna4-64"]
    for name, run in runs.items():
        assert (run["failed"], run["kernels_not_run"], run["device"]["failed_kernels"]) == (0, [], [])
        assert Caps.from_json(run["device"]).lane_orders == HARDWARE[name].order()
