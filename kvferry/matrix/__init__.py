"""`kvferry matrix`: accuracy and speed in each configuration that operators run.

The saved JSON (`format` `kvferry-matrix`, `version` 1) is written after each row.
tests/kvferry/bench/matrix-v1.json is an example.
"""
