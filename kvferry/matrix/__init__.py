"""`kvferry matrix`: accuracy and speed in each configuration that operators run."""
