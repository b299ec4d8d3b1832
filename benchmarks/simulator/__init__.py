"""A cluster without tensors, on modelled time.

The router's dispatcher is the product's own. So is each worker, down to its engine's step and its
rank ops: the loop, the roles, the scheduler, the caches, and all of `kv_connector`. What is
modelled has a module each:

    clock      time
    timing     how long steps and transfers take
    network    messages
    memory     what each page holds, which every read checks
    engine     steps
    rank_ops   writes, copies, checksums and fences
    workers    processes
    cluster    the controller
    faults     what goes wrong

`replay` sends recorded conversations, and `fuzz` random ones under faults. A seed fixes the run.
"""
