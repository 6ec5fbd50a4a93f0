version: 1
description: The vendor comparison. Two models, short and long prompts, three batch sizes, and int8.
defaults:
  model: [shape:llama-3.1-8b, HuggingFaceTB/SmolLM2-1.7B-Instruct]
  batch_size: [1, 4, 16]
  engine: [generate, auto]
  iterations: 2
runs:
  - prompt_tokens: 128
    new_tokens: 128
  - prompt_tokens: 2048
    new_tokens: 256
  - prompt_tokens: 128
    new_tokens: 128
    engine: auto
    quantize: int8
  - prompt_tokens: 2048
    new_tokens: 256
    engine: auto
    quantize: int8
