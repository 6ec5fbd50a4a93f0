version: 1
description: How many streams the 3B and the 7B codebook GPT serve in real time.
defaults:
  workload: audio
  prompt_tokens: 3000
  duration: 30
  batch_size: [1..8, 10, 12, 16, 32, 64, 128]
  iterations: 2
runs:
  - model: shape:audio-3b
    codebooks: 8
  - model: shape:audio-7b
    codebooks: 12
