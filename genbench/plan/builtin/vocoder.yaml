version: 1
description: The three BigVGAN shapes, plain and fused, on 16,384 mel frames. For an accelerator.
runs:
  - workload: vocoder
    model: [shape:bigvgan-base-24khz, shape:bigvgan-v2-24khz, shape:bigvgan-v2-44khz]
    frames: 16384
