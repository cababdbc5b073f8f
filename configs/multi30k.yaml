# @package _global_
# Multi30k de-en from scratch: 10 epochs of a small Transformer.
defaults:
  - _self_
  - parts/base
  - parts/multi30k
criterion:
  oversmoothing_weight: 0.0
  oversmoothing_margin: 0.0001
optimization:
  lr: [0.002]
  max_update: 2610
lr_scheduler:
  warmup_updates: 300
