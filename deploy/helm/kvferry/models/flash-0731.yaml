# Put this after the preset mi300x-flash.yaml or mi355x-flash.yaml. It has never run.
config:
  model: deepseek-ai/DeepSeek-V4-Flash-0731
  speculative_method: dspark
  speculative_tokens: 5
