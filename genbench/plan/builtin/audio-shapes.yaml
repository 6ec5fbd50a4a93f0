version: 1
description: Four large codebook GPTs, from 30 seconds to two minutes of audio.
defaults:
  iterations: 2
runs:
  - workload: audio
    model: [shape:40x40x5120, shape:48x25x1600, shape:48x32x2048, shape:32x32x4096]
    duration: [30, 60, 80, 100, 120]
    batch_size: [1, 2]
