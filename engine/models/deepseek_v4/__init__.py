"""DeepSeek-V4, Flash and Pro."""
