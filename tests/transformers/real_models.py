"""Published models with their real weights, on "vk" beside the CPU. Run it with scripts/torch-models."""

import copy

import agents
import openai
import peft
import pydantic
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from tests.support.checkpoints import assert_same_logits
from tests.support.served import NAME, serving
from vkgemm.transformers import load

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "Translate English to German: The house is wonderful, and the garden too."]
TOLERANCE = 1e-4  # relative, in L2


def assert_close(found, expected, limit=TOLERANCE):
    assert found.device.type == "vk"
    assert (found.cpu().double() - expected).norm() < limit * expected.norm()


def both(kind, name, **options):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options).eval()
    return model, copy.deepcopy(model).to("vk")


def tokens(name, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(texts, return_tensors="pt", padding=True))


def on_vk(inputs):
    return {name: each.to("vk") for name, each in inputs.items()}


def assert_generates_alike(cpu, ours, inputs, **options):
    options |= {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    found, expected = ours.generate(**on_vk(inputs), **options), cpu.generate(**inputs, **options)
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("AutoModelForCausalLM", SMOL, {}),
        ("AutoModelForCausalLM", "openai-community/gpt2", {}),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small", {"num_beams": 2}),
    ],
)
def test_greedy_text(kind, name, options):
    assert_generates_alike(*both(kind, name), tokens(name, TEXTS), **options)


def test_sampled_text_repeats_with_its_seed_and_draws_only_what_the_cpu_allows():
    (cpu, ours), inputs = both("AutoModelForCausalLM", SMOL), tokens(SMOL, TEXTS[:1])
    options = {"max_new_tokens": 6, "do_sample": True, "top_k": 5, "top_p": 0.95, "temperature": 1.5}
    texts = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        texts.append(ours.generate(**on_vk(inputs), **options).cpu())
    assert texts[0].tolist() == texts[1].tolist() != texts[2].tolist()
    allowed = cpu(texts[0]).logits[0, -7:-1].topk(5).indices
    assert (allowed == texts[0][0, -6:, None]).any(1).all()


def test_compiled_generation_with_a_static_cache():
    cpu, ours = both("AutoModelForCausalLM", SMOL)
    config = transformers.CompileConfig(backend="vkgemm", mode=None)
    config._compile_all_devices = True
    ours.generation_config.update(cache_implementation="static", compile_config=config)
    assert_generates_alike(cpu, ours, tokens(SMOL, TEXTS[:1]))


def test_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours, cpu = (SentenceTransformer(name, device=each).encode(TEXTS, convert_to_tensor=True) for each in ("vk", "cpu"))
    assert_close(ours, cpu)


def test_whisper():
    inputs = {"input_features": torch.randn(1, 80, 3000)}
    cpu, ours = both("WhisperForConditionalGeneration", "openai/whisper-tiny")
    assert_generates_alike(cpu, ours, inputs, language="en")


@torch.no_grad()
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small"])
def test_images_eager_and_compiled(name):
    (cpu, ours), image = both("AutoModel", name), torch.randn(1, 3, 224, 224)
    expected, compiled = cpu(image).last_hidden_state, torch.compile(ours, backend="vkgemm")
    for model in (ours, compiled, compiled):
        assert_close(model(image.to("vk")).last_hidden_state, expected)


@torch.no_grad()
def test_float16_bert():
    name = "google-bert/bert-base-uncased"
    (cpu, ours), inputs = both("AutoModel", name), tokens(name, TEXTS)
    expected = cpu(**inputs).last_hidden_state
    cpus_own_error = (cpu.half()(**inputs).last_hidden_state - expected).norm() / expected.norm()
    for model in (ours.half(), torch.compile(ours, backend="vkgemm")):
        assert_close(model(**on_vk(inputs)).last_hidden_state, expected, 2 * cpus_own_error)


def test_a_lora_step():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    cpu = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), config)
    ours, inputs, results = copy.deepcopy(cpu).to("vk"), tokens(SMOL, TEXTS[1:]), []
    for model, given in ((ours, on_vk(inputs)), (cpu, inputs)):
        trained = [each for each in model.parameters() if each.requires_grad]
        loss = model(**given, labels=given["input_ids"]).loss
        loss.backward()
        torch.optim.AdamW(trained, fused=True).step()
        results.append([loss, *(torch.cat([x.flatten() for x in xs]) for xs in (trained, [x.grad for x in trained]))])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 10 * TOLERANCE)  # thirty layers, there and back


@torch.no_grad()
@pytest.mark.parametrize(
    ("format", "activations"), [(None, None), ("Q8_0", None), ("Q4_K", None), ("Q8_0", "int8"), ("Q4_K", "int8")]
)
def test_a_loaded_model_is_float32_on_its_decoded_weights(format, activations):
    ours, tokenizer = load(SMOL, format=format, activations=activations)
    cpu = transformers.AutoModelForCausalLM.from_pretrained(SMOL).float()
    cpu.load_state_dict({name: each.cpu() for name, each in ours.state_dict().items()})
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = cpu.generate(**inputs, max_new_tokens=32, do_sample=False)
    expected, start = cpu(ids).logits[0].double().log_softmax(1), inputs["input_ids"].shape[1]
    cache = ours(ids[:, :start].to("vk")).cache
    steps = torch.cat([ours(each, cache=cache).logits[0] for each in ids[:, start:].to("vk").split(1, 1)])
    for way, logits in (("a prompt", ours(ids.to("vk")).logits[0]), ("token by token", steps)):
        right = expected[-len(logits) :]
        divergence = (right.exp() * (right - logits.cpu().double().log_softmax(1))).sum(1).mean().item()
        print(f"{format}, {activations}, {way}: KL {divergence:.1e}")
        assert divergence < (1e-2 if activations else 1e-4)


def test_smolvlm_answers_about_a_picture():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    ours, processor = load(name, kv_format="f32")
    # A sixteenth of the usual patches, which a CPU driver has time for.
    vars(processor.image_processor).update(do_image_splitting=False, max_image_size={"longest_edge": 128})
    processor.image_seq_len = 4
    content = [{"type": "image", "image": Image.new("RGB", (64, 64), "red")}, {"type": "text", "text": "What colour?"}]
    messages = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    cpu = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    found, expected = ours.generate(**on_vk(inputs), **options), cpu.generate(**inputs, **options)
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_same_logits(torch.stack(found.logits), torch.stack(expected.logits))


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    is_large: bool


def test_smollm_answers_other_peoples_clients(tmp_path):
    """Its own template has no tools, so it gets one in Qwen's style. Only the grammar makes its calls right."""
    tokenizer, called = transformers.AutoTokenizer.from_pretrained(SMOL), []
    tokenizer.chat_template = '{# <tool_call> "arguments" #}{{ tools | tojson if tools }}' + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    cpu = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = tokenizer.decode(cpu.generate(ids, max_new_tokens=99, do_sample=False)[0, ids.shape[1] : -1])

    @agents.function_tool
    def is_open(on_sunday: bool) -> str:
        called.append(on_sunday)
        return "The shop is open."

    with serving(SMOL, f"--tokenizer {tmp_path} --context 512 --requests 1 --step-tokens 32") as server:
        chat, asked = server.client.chat.completions, {"model": NAME, "messages": question, "temperature": 0}
        with chat.stream(**asked) as stream:
            assert stream.get_final_completion().choices[0].message.content == expected
        assert "Paris" in expected
        assert chat.parse(**asked, response_format=Capital).choices[0].message.parsed.city == "Paris"
        agents.set_tracing_disabled(True)  # or it would report to OpenAI
        client = openai.AsyncOpenAI(base_url=server.client.base_url, api_key="key")
        settings = agents.ModelSettings(0, tool_choice="required", parallel_tool_calls=False, max_tokens=100)
        model = agents.OpenAIChatCompletionsModel(NAME, client)
        agent = agents.Agent(
            "shop", tools=[is_open], model=model, model_settings=settings, tool_use_behavior="stop_on_first_tool"
        )
        assert agents.Runner.run_sync(agent, "Is the shop open on Sunday?").final_output == "The shop is open."
    assert [type(each) for each in called] == [bool]
