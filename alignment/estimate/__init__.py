"""The estimate of a command's tokens, time and GPU memory, made without loading model weights."""
