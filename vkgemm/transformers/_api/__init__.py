"""OpenAI's API over HTTP. The model runs in a second process, so that neither waits for the other's Python."""
