# The recipe of `voxrl demo`: the starter recipe, shortened to 32 steps.
extends: starter
held_out: {count: 80}
steps: 32
optimizer: {learning_rate: 2.0e-3, ema: 0}
# A curve on fixed prompts. They are too few to select a policy.
guard: {count: 12, every: 8, log_only: true}
