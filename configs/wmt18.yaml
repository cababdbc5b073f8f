# @package _global_
# WMT'18 en-de from scratch, on a Transformer-base with a joined dictionary.
defaults:
  - _self_
  - parts/base
  - parts/likelihood
dataset:
  max_tokens: 4096
optimization:
  lr: [0.0007]
  max_update: 100000
  update_freq: [8]
optimizer:
  weight_decay: 0.0
model:
  encoder_layers: 6
  encoder_embed_dim: 512
  encoder_ffn_embed_dim: 2048
  encoder_attention_heads: 8
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: 512
  decoder_ffn_embed_dim: 2048
  decoder_attention_heads: 8
  decoder_normalize_before: false
  share_all_embeddings: true
  dropout: 0.1
