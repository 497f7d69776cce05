"""What a checkpoint means, with no torch: a GGUF file's config, rope and tokenizer, and which format a layer gets."""
