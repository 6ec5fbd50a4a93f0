version: 1
description: Training the codebook GPT at batch 12 and block 4,096, compiled. For an accelerator.
defaults:
  warmup: 50
  iterations: 50
runs:
  - workload: train
    model: shape:semantic-gpt
    batch_size: 12
    block_size: 4096
    dtype: bfloat16
    engine: compiled
