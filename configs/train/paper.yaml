# VoxAudio's NFT stage (sections V-A and C-A), on 8 GPUs.
policy: ???   # the result of `voxrl pretrain paper-blend`
prompts: ???  # the paper uses 4,261 prompts of 10 to 30 s
steps: 300
sampler: {steps: 25, chunk_frames: 16, lag: 5, guidance: 5.0}
nft: {beta: 0.5, kl: 1.0e-4, shared_noise: false}
optimizer: {learning_rate: 1.0e-5}
advantage: {clip: 5}  # DiffusionNFT's value; VoxAudio does not specify one
rollout: {prompts_per_step: 48, group_size: 6, workers: 8}
learner: {workers: 8, zero_stage: 2}
rewards:
  semantic: {weight: 1.0}
  aesthetic: {weight: 0.005}
  linguistic:
    weight: 0.06
    optional: true
    options: {model: openai/whisper-large-v3}
  temporal: {use: pe_a_frame, weight: 0.05, optional: true}
