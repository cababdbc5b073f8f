# @package _global_
# Two more epochs for a multi30k.yaml model, with the oversmoothing loss.
defaults:
  - _self_
  - parts/base
  - parts/multi30k
  - parts/finetuning
criterion:
  oversmoothing_weight: 0.1
  oversmoothing_margin: 0.0001
optimization:
  lr: [0.0007]
  max_update: 520
lr_scheduler:
  warmup_updates: 10
