"""Wording for errors about files: safe quoting, and what a file is when it is not GGUF."""

from pathlib import Path

SNIFF_BYTES = 512
_LONGEST_QUOTE = 120


class BadFileError(Exception):
    """Why a file is refused. The code that knows the file's name turns this into a `ValueError`."""


def quote(value: object) -> str:
    """A value from a file, escaped and cut short so that it cannot garble or flood a terminal."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def about(path: Path, cause: object) -> str:
    return f"load_gguf: {str(path)!r}: {cause}"


def describe_folder(folder: Path) -> str:
    names = sorted(entry.name for entry in folder.glob("*.gguf"))
    if not names:
        return "this is a folder, and it holds no .gguf file"
    return f"this is a folder; pass a file in it, such as {', '.join(map(quote, names[:3]))}"


def describe_foreign(start: bytes) -> str:
    """Name the likely cause, from the first bytes of a file that lacks GGUF's magic number."""
    convert = "convert the model with llama.cpp's convert_hf_to_gguf.py"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "the file is empty; download it again"
    if b"GGUF".startswith(start):
        return "the file is cut off inside its header; download it again"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the model with `git lfs pull`"
    if start[4:9] == b"\0\0\0\0{":
        return f"this is a safetensors file, not GGUF; {convert}"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        return (
            "this is an HTML or XML page, not GGUF; download the file itself (on Hugging Face: /resolve/, not /blob/)"
        )
    if start.startswith(b"PK\x03\x04"):
        return f"this is a zip archive or a PyTorch checkpoint, not GGUF; unpack it, or {convert}"
    if start.startswith((b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return "this is a compressed file, not GGUF; decompress it first"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return f"this is a GGML file, the format that came before GGUF; {convert}"
    if not any(start):
        return "the file starts with zeros, as an unfinished download does; download it again"
    return f"this is not a GGUF file: it starts with {quote(start[:48])}"
