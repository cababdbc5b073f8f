# @package _global_
# Kulikov et al.'s setting: fine-tuning without label smoothing. Their weight of 0.95 is about our 0.005.
# For WMT'19, on a Transformer-big with a wide encoder. Match the model keys to your checkpoint.
hydra:
  run:
    dir: ${checkpoint.save_dir}
common:
  user_dir: fairseq_oversmooth
  log_format: json
task:
  _name: translation
  data: ???
checkpoint:
  save_dir: ???
  finetune_from_model: set-checkpoint.finetune_from_model  # hydra would let a ??? pass as null
  no_epoch_checkpoints: true
dataset:
  max_tokens: 3584
criterion:
  _name: label_smoothed_cross_entropy_with_oversmoothing
  label_smoothing: 0.0
  oversmoothing_weight: 0.005
  oversmoothing_margin: 0.0001
optimization:
  lr: [0.0001]
  max_update: 20000
  update_freq: [1]
  clip_norm: 0.0
optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
  weight_decay: 0.0
lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 4000
model:
  _name: transformer
  base_layers: 0  # fairseq 0.12.2 cannot save a checkpoint without this key
  encoder_layers: 6
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 8192
  encoder_attention_heads: 16
  encoder_normalize_before: false
  decoder_layers: 6
  decoder_embed_dim: 1024
  decoder_input_dim: ${model.decoder_embed_dim}
  decoder_output_dim: ${model.decoder_embed_dim}
  decoder_ffn_embed_dim: 4096
  decoder_attention_heads: 16
  decoder_normalize_before: false
  share_decoder_input_output_embed: true
  dropout: 0.2
