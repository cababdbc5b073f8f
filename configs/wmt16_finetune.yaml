# @package _global_
# WMT'16 en-de, on a Transformer-big with a joined dictionary.
defaults:
  - _self_
  - parts/base
  - parts/finetuning
  - parts/kulikov
dataset:
  max_tokens: 4096
optimization:
  max_update: 500000
lr_scheduler:
  warmup_updates: 4000
model:
  encoder_layers: 6
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: 1024
  decoder_ffn_embed_dim: 4096
  decoder_attention_heads: 16
  decoder_normalize_before: false
  share_all_embeddings: true
  dropout: 0.3
