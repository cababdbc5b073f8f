"""The encoder-decoder models of transformers."""
