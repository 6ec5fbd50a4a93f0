version: 1
description: Training a small Llama on the plain and the tuned engine, in a few minutes.
defaults:
  iterations: 6
runs:
  - workload: train
    model: shape:4x4x256
    batch_size: 2
    block_size: 256
    engine: [eager, auto]
