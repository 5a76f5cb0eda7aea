# A real run that takes seconds: the starter policy, very short clips and a reward of our own.
prompts: quick-prompts.txt
steps: 12
sampler: {steps: 3, chunk_frames: 3, lag: 1, guidance: 1}
rollout: {prompts_per_step: 3, group_size: 4, prompts_per_batch: 2, staleness: 1, cpus: 0.2}
learner: {cpus: 0.2}
optimizer: {learning_rate: 3.0e-4, ema: 0.5}
checkpoints: {every: 2}
rewards:
  quiet: {use: 'my_rewards.py:quiet', cpus: 0.2}
