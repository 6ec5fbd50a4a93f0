version: 1
description: A small codebook GPT on the plain and the tuned engine, in a few minutes.
defaults:
  iterations: 2
runs:
  - workload: audio
    model: shape:12x12x768
    duration: 4
    batch_size: [1, 2]
    engine: [eager, auto]
