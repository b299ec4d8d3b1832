"""A cluster without tensors, on modelled time.

The router's dispatcher and policy, and each worker's scheduler and cache, are the product's own.
What is modelled has a module each: time (`clock`), what steps and transfers take (`timing`), and
the two roles around the scheduler (`workers`). A seed and a trace fix the whole run.
"""
