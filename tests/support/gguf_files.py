"""Builders of GGUF files for tests."""

import struct

import gguf
import numpy as np

from vkgemm import Quantized
from vkgemm._weights.gguf_types import gguf_types

U8, U32, STRING, ARRAY = 0, 4, 8, 9
F32, Q4_0 = 0, 2
WEIGHTS = {f"w{i}": np.arange(15, dtype=np.float32).reshape(3, 5) + i for i in range(3)}


def write(path, tensors=WEIGHTS, configure=None, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    if configure:
        configure(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, Quantized):
            # As int8, for which the writer takes the shape as given and needs to know nothing of the type.
            blocks, type_id = tensor.blocks.view("i1"), gguf_types()[tensor.format].id
            writer.add_tensor(name, blocks, raw_shape=tensor.shape, raw_dtype=type_id)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_shards(folder, tensors=WEIGHTS, stem="m", **options):
    write(folder / f"{stem}.gguf", tensors, split_max_tensors=1, **options)
    return sorted(folder.glob(f"{stem}-*.gguf"))


# GGUFWriter will not write a damaged file, so these build one byte by byte.
def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, type_id, payload):
    return text(name) + struct.pack("<I", type_id) + payload


def array(type_id, count):
    return struct.pack("<IQ", type_id, count)


def entry(name, shape, type_id=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)


def raw(keys=(), entries=(), *, counts=None, version=3, data=bytes(256)):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys))))
    header += b"".join([*keys, *entries])
    return header + bytes(-len(header) % 32) + data
