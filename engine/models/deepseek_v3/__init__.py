"""The models with multi-head latent attention: DeepSeek-V3, R1 and V3.2, Kimi-K2 and GLM-5."""
