"""The layers that models are made of.

A layer takes a `WeightLoader` in its constructor, and is called like a function. Layers are plain
classes, because a torch.nn.Module would add host time to every call. Under tensor parallelism, a
layer whose inputs are divided returns this rank's partial sum, and the model all-reduces it.
"""
