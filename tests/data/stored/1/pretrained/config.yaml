steps: 3
seed: 0
optimizer:
  muon: false
  learning_rate: 0.1
  warmup_steps: 0
  decay: none
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.0
  max_gradient_norm: 1.0
  ema: 0.9
lora: null
learner:
  workers:
  - 1
  - 1
  cpus: 1.0
  gpus: null
  zero_stage: 1
  activation_checkpointing: false
checkpoints:
  every: 10
  keep: 2
wait_for_resources: 600.0
accept_changes: false
wandb: null
corpora:
  own:
    path: ../corpus
    weight: 1.0
policy: null
model:
  backbone:
    width: 4
    heads: 1
    joint_blocks: 1
    fused_blocks: 0
    hidden: 4
    kernel: 3
    edge_kernel: 7
  text:
    encoder: google/flan-t5-small
    max_tokens: 512
  sampler:
    steps: 2
    chunk_frames: 1
    lag: 1
    guidance: 2.0
    guide_every: 1
    int8: false
  default_duration: 10.0
  realization: null
sft:
  boundary_probability: 0.15
  text_dropout: 0.2
  duration_dropout: 0.1
  noise_bias: 1.0
  cached_captions: 0
  kl: 0.0003
  attribute: 0.05
  distance: 0.05
batch_size: 2
micro_batch_size: 16
validate_every: 500
validation_clips: 256
