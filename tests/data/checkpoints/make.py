"""Writes this folder: seeded random weights, packed and then decoded by each format's own package, on a CPU.

    python make.py MAKER    # one of MAKERS, in an environment with that package; docs/safetensors.md has the versions

Each NAME/ is a model's folder. `decoded.npz` in it has the maker's own decoding of each layer.
"""

import json
import sys
import types
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent


def write(name, tensors, decoded, config):
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    save_file(
        {key: value.detach().contiguous().clone() for key, value in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}, default=str) + "\n")
    np.savez_compressed(folder / "decoded.npz", **{key: each.detach().float().numpy() for key, each in decoded.items()})


def linear(n, k):
    layer = torch.nn.Linear(k, n, bias=False)
    layer.weight.data = 0.02 * torch.randn(n, k) * torch.rand(n, 1).add(0.5)
    return layer.requires_grad_(False)


def on_a_grid(n, k, bits, size, scattered=False, least_zero=0, symmetric=False):
    """A layer whose weights lie on their levels, so that packing only has to find the codes."""
    groups = (torch.randperm(k) if scattered else torch.arange(k)) // size
    scales = torch.rand(n, -(-k // size)).add(0.5).mul(0.1 / 2**bits).half().float()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    layer = linear(n, k)
    layer.weight.data = (torch.randint(2**bits, (n, k)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros, groups.int()


def without_its_init(package):
    """Its `__init__` needs a transformers of years ago, and the layers do not."""
    sys.modules[package] = module = types.ModuleType(package)
    module.__path__ = [str(Path(each, package)) for each in sys.path if Path(each, package).is_dir()]


def prefixed(prefix, state):
    return {f"{prefix}.{key}": value for key, value in state.items()}


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    for name, format, bits, size, k, scattered in (
        ("gptq-2bit", FORMAT.GPTQ, 2, 64, 128, False),
        ("gptq-3bit-act-order", FORMAT.GPTQ, 3, 32, 96, True),
        ("gptq-4bit-act-order", FORMAT.GPTQ, 4, 128, 256, True),
        ("gptq-8bit-rows", FORMAT.GPTQ, 8, -1, 64, False),
        ("gptq-v2-4bit", FORMAT.GPTQ_V2, 4, 32, 64, False),
    ):
        config = QuantizeConfig(bits=bits, group_size=size, desc_act=scattered, sym=False, format=format)
        layer = TorchLinear(bits, size, False, scattered, k, 32)
        layer.pack_original(*on_a_grid(32, k, bits, k if size < 0 else size, scattered))
        if format == FORMAT.GPTQ:
            convert_gptq_v2_to_v1_format_module(layer, config)
        state = {key: value.clone() for key, value in layer.state_dict().items()}
        if format == FORMAT.GPTQ:
            convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        decoded = super(TorchLinear, layer).dequantize_weight().T
        written = {key: value for key, value in config.to_dict().items() if key != "meta"}  # it has local paths
        write(name, prefixed("layer", state), {"layer.weight": decoded}, written)


def auto_gptq():
    import transformers.pytorch_utils  # noqa: F401

    without_its_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, bits, size, k, options in (
        ("autogptq-3bit", 3, 64, 128, {}),
        ("autogptq-4bit-short-group", 4, 64, 160, {"scattered": True}),
        ("autogptq-4bit-symmetric", 4, 32, 64, {"symmetric": True}),
    ):
        layer = QuantLinear(bits, size, k, 32, False)
        layer.pack(*on_a_grid(32, k, bits, size, least_zero=1, **options))  # its packer cannot store a zero of 0
        decoded, layer.scales = layer(torch.eye(k)).T, layer.scales.half()
        config = {"bits": bits, "group_size": size, "desc_act": "scattered" in options, "sym": "symmetric" in options}
        write(
            name, prefixed("layer", layer.state_dict()), {"layer.weight": decoded}, {"quant_method": "gptq", **config}
        )


def awq():
    without_its_init("awq")
    from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV
    from awq.utils.packing_utils import dequantize_gemm

    source, scales, zeros, _ = on_a_grid(32, 128, 4, 64)
    gemm = WQLinear_GEMM.from_linear(source, 4, 64, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    gemv = WQLinear_GEMV.from_linear(source, 4, 64, scales=scales, zeros=zeros)
    # Only a GPU decodes the second layout, so it holds the weights of the first.
    decoded = {"layer.weight": dequantize_gemm(gemm.qweight, gemm.qzeros, gemm.scales.float(), 4, 64).T}
    for version, layer in (("gemm", gemm), ("gemv", gemv)):
        config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": version}
        write(f"awq-{version}", prefixed("layer", layer.state_dict()), decoded, config)


def bitsandbytes():
    sys.modules["kernels"] = None  # or it would look for a kernel to download
    import bitsandbytes as bnb

    tensors, decoded = {}, {}
    for name, n, k, options in (
        ("nf4", 8, 128, {"quant_type": "nf4", "compress_statistics": False}),
        ("nf4_double", 66, 256, {"quant_type": "nf4", "compress_statistics": True}),
        ("nf4_across_rows", 5, 96, {"quant_type": "nf4", "compress_statistics": True}),
        ("nf4_as_bfloat16", 8, 64, {"quant_type": "nf4", "quant_storage": torch.bfloat16}),
        ("fp4", 8, 128, {"quant_type": "fp4", "compress_statistics": False}),
    ):
        layer = bnb.nn.Linear4bit(k, n, bias=False, **options)
        layer.load_state_dict(linear(n, k).state_dict())
        layer.to("cpu")
        tensors |= prefixed(name, layer.state_dict())
        decoded[f"{name}.weight"] = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    layer = bnb.nn.Linear8bitLt(64, 8, bias=False, has_fp16_weights=False)
    layer.load_state_dict(linear(8, 64).state_dict())
    layer.to("cpu")
    tensors |= prefixed("int8", layer.state_dict())
    decoded["int8.weight"] = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    write("bitsandbytes", tensors, decoded, {"quant_method": "bitsandbytes"})


def _calibrated(schemes, n, k):
    """A model with a layer for each scheme, whose scales come from its weights' ranges."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({name: linear(n, k) for name in schemes})
    groups = {name: {"targets": [f"re:{name}$"], **scheme} for name, scheme in schemes.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.values():
        args, w = layer.quantization_scheme.weights, layer.weight.data
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = (torch.randperm(k) // args.group_size).int()
            w = w[:, layer.weight_g_idx.argsort()]
        whole = (n if args.strategy == "tensor" else 1, args.group_size or k)
        low, high = (
            sign * torch.max_pool2d(sign * w[None], args.block_structure or whole, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(w.min(), w.max())
        scales, zeros = calculate_qparams(low, high, args, getattr(layer, "weight_global_scale", None))
        layer.weight_scale.data = scales.reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zeros.reshape(layer.weight_zero_point.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1)
    return model


def compressed_tensors():
    from compressed_tensors import ModelCompressor

    def scheme(bits, strategy, type="int", activations=None, **more):
        weights = {"num_bits": bits, "type": type, "strategy": strategy, **more}
        return {"weights": weights, "input_activations": activations and {"num_bits": 8, "type": activations}}

    schemes = {
        "int4": scheme(4, "group", group_size=64),
        "int4_zeros": scheme(4, "group", group_size=32, symmetric=False),
        "int3_zeros": scheme(3, "group", group_size=64, symmetric=False),
        "int2": scheme(2, "group", group_size=64),
        "int6": scheme(6, "channel"),
        "int8_packed": scheme(8, "channel", symmetric=False),
        "int8": scheme(8, "channel", activations="int"),
        "int8_zeros": scheme(8, "tensor", activations="int", symmetric=False),
        "int4_in_bytes": scheme(4, "group", activations="float", group_size=64),
        "fp8_tensor": scheme(8, "tensor", "float", "float"),
        "fp8_rows": scheme(8, "channel", "float", "float"),
        "fp8_blocks": scheme(8, "block", "float", "float", block_structure=[8, 128]),
        "mxfp8": scheme(8, "group", "float", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8),
        "mxfp4": scheme(4, "group", "float", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8),
        "nvfp4": scheme(4, "tensor_group", "float", group_size=16, scale_dtype=torch.float8_e4m3fn),
    }
    model = _calibrated(schemes, 10, 192)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {key: value.clone() for key, value in model.state_dict().items()}
    compressor.decompress_model(model)
    _write_compressed("compressed-tensors", compressor, model, tensors)


def compressed_tensors_act_order():
    """Version 0.21 no longer has `g_idx`, so this needs an earlier one."""
    from compressed_tensors import ModelCompressor

    model = _calibrated({"layer": {"weights": {"num_bits": 4, "group_size": 32, "actorder": "group"}}}, 10, 128)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    tensors = {key: value.clone() for key, value in model.state_dict().items()}
    compressor.decompress_model(model)
    _write_compressed("compressed-tensors-act-order", compressor, model, tensors)


def _write_compressed(name, compressor, model, tensors):
    decoded = {f"{key}.weight": layer.weight for key, layer in model.items()}
    write(name, tensors, decoded, compressor.quantization_config.model_dump(mode="json", exclude_none=True))


def transformers_fp8():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, shape, options in (
        ("fp8-blocks", (16, 256), {}),
        ("fp8-experts-ue8m0", (2, 8, 256), {"scale_fmt": "ue8m0"}),
    ):
        config = FineGrainedFP8Config(weight_block_size=(8, 128), **options)
        quantizer = types.SimpleNamespace(quantization_config=config)
        key = "layer.weight" if len(shape) == 2 else "experts.down_proj"
        tensors = Fp8Quantize(quantizer).convert({key: 0.02 * torch.randn(shape)})
        decoded = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
        write(name, tensors, {key: decoded}, json.loads(config.to_json_string(use_diff=False)))


def gpt_oss():
    """Its encoder needs a GPU, so the bytes are random, and only the decoding is the maker's."""
    from gpt_oss.torch.weights import Checkpoint

    tensors = {
        "experts.down_proj_blocks": torch.randint(256, (3, 8, 3, 16), dtype=torch.uint8),
        "experts.down_proj_scales": torch.randint(116, 124, (3, 8, 3), dtype=torch.uint8),
    }
    write("gpt-oss", tensors, {}, {"quant_method": "mxfp4"})
    decoded = Checkpoint(str(HERE / "gpt-oss"), torch.device("cpu"))._get_mxfp4_tensor(*tensors, dtype=torch.float32)
    write("gpt-oss", tensors, {"experts.down_proj": decoded}, {"quant_method": "mxfp4"})


MAKERS = (
    gptqmodel,
    auto_gptq,
    awq,
    bitsandbytes,
    compressed_tensors,
    compressed_tensors_act_order,
    transformers_fp8,
    gpt_oss,
)

if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        torch.manual_seed(0)
        {maker.__name__: maker for maker in MAKERS}[wanted]()
