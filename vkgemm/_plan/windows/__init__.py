"""Convolution, pooling and resizing of images `[batch, channels, *sizes]`, with one to three axes."""
