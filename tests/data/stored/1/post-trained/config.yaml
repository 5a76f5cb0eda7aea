rewards:
  quiet:
    workers:
    - 1
    - 1
    cpus: null
    gpus: null
    use: ../../../my_rewards.py:quiet
    options: {}
    timeout: 600.0
    weight: 1.0
    exact: false
    retries: 3
    enhancer: null
steps: 2
seed: 0
optimizer:
  muon: false
  learning_rate: 0.01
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
policy: ../pretrained
prompts: ../prompts.txt
held_out:
  prompts: null
  count: null
guard:
  prompts: null
  count: 32
  every: 10
  tolerance: 0.5
rollout:
  workers:
  - 1
  - 1
  cpus: null
  gpus: null
  prompts_per_batch: 1
  timeout: 3600.0
  prompts_per_step: 1
  group_size: 2
  staleness: 1
sampler:
  steps: 2
  chunk_frames: 1
  lag: 1
  guidance: 2.0
  guide_every: 1
  int8: false
nft:
  beta: 0.5
  kl: 0.01
  anchor_ramp: 0.001
  anchor_ceiling: 0.5
  shared_noise: true
  error: velocity
advantage:
  clip: 2.0
  scale: group
  normalise_each: false
snapshots: 1
updates_per_step: 1
audio_every: 10
