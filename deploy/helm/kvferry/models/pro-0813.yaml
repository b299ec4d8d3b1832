# Put this after the preset mi355x-pro-mtp.yaml. It has never run.
config:
  model: deepseek-ai/DeepSeek-V4-Pro-0813
  speculative_method: dspark
  speculative_tokens: 5
