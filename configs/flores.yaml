# @package _global_
# The FLORES pairs ne-en and si-en from scratch, in either direction, with a joined dictionary.
defaults:
  - _self_
  - parts/base
  - parts/likelihood
dataset:
  max_tokens: 4000
optimization:
  lr: [0.001]
  max_update: 60000
  update_freq: [4]
optimizer:
  weight_decay: 0.0001
model:
  encoder_layers: 5
  encoder_embed_dim: 512
  encoder_ffn_embed_dim: 2048
  encoder_attention_heads: 2
  encoder_normalize_before: true
  decoder_layers: 5
  decoder_embed_dim: 512
  decoder_ffn_embed_dim: 2048
  decoder_attention_heads: 2
  decoder_normalize_before: true
  share_all_embeddings: true
  dropout: 0.4
  attention_dropout: 0.2
  activation_dropout: 0.2
