# @package _global_
# Maximum likelihood with no label smoothing, which Eikema and Aziz's analysis assumes. The rest is not taken from them.
criterion:
  label_smoothing: 0.0
  oversmoothing_weight: 0.0
  oversmoothing_margin: 0.0001
optimization:
  clip_norm: 0.0
lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000
