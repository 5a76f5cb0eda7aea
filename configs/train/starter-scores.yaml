# The starter recipe without reward gradients. Extend it for rewards that are not differentiable.
extends: starter
# A gain from scores on 2 s clips transfers poorly to longer ones, so these have all durations.
prompts: ../prompts/starter-train.jsonl
steps: 50
rollout: {prompts_per_step: 16, group_size: 6}
snapshots: 6
nft: {horizon: 0.3}
art: {horizon: 0.3, trust_region: 1.0e-3}
rewards:
  semantic: {weight: 0.75, gradients: false}
  likelihood: {gradients: false}
# Without decay, raising `steps` continues a run exactly as a longer one.
optimizer: {learning_rate: 1.0e-3, decay: none, ema: 0.8}
guard: {every: 25}
checkpoints: {every: 5}
