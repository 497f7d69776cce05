"""Llama, SmolLM2, Qwen2 and Qwen3 on vkgemm's public API. Start reading at model.py; the manual is docs/llama.md."""
