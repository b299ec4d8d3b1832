# Put this after the preset mi355x-pro-mtp.yaml. It has never run.
config:
  model: deepseek-ai/DeepSeek-R1
  speculative_method: mtp
  speculative_tokens: 3
