"""What a request asks of sampling beyond temperature, top-k and top-p."""
