"""Runs a `kvferry` command with a recording in place of Ray, and logs what the command does.

python -m tests.released.stand_in RECORDING LOG ARGUMENTS...
"""

import asyncio
import inspect
import json
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace


def replace_ray(recording, log):
    """The recording holds Ray's nodes, its key-value store, and each actor's answers."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # No call may start a real Ray.
    import ray
    from ray.experimental import internal_kv

    context, store = SimpleNamespace(namespace=recording["namespace"]), recording["store"]

    def put(key, value):
        store[key] = value.hex()
        log("stored", key, value.hex())

    def get_actor(name):
        if context.namespace != recording["namespace"] or name not in recording["actors"]:
            raise ValueError(f"no actor is named {name}")
        # Ray imports the class by its old name, and checks each call against that class.
        actor_class = pkgutil.resolve_name(recording["actor class"])

        def method(called, answer):
            def remote(*arguments):
                inspect.signature(getattr(actor_class, called)).bind(None, *arguments)
                sent = [a.hex() if isinstance(a, bytes) else a for a in arguments]
                log(called, name, sent)
                return asyncio.sleep(0, bytes.fromhex(answer))

            return SimpleNamespace(remote=remote)

        return SimpleNamespace(**{m: method(m, a) for m, a in recording["actors"][name].items()})

    ray.init = lambda namespace, **_: setattr(context, "namespace", namespace)
    ray.shutdown = lambda: None
    ray.get_runtime_context = lambda: context
    ray.nodes = lambda: recording["nodes"]
    ray.get_actor = get_actor
    internal_kv._internal_kv_put = put
    internal_kv._internal_kv_get = lambda key: bytes.fromhex(store[key]) if key in store else None


def log_routes(log):
    from aiohttp import web

    setup = web.AppRunner.setup

    async def logged_setup(runner):
        for route in runner.app.router.routes():
            log("route", f"{route.method} {route.resource.canonical}", True)
        await setup(runner)

    web.AppRunner.setup = logged_setup


def main():
    recording, log_file = map(Path, sys.argv[1:3])
    del sys.argv[1:3]

    def log(*event):
        with log_file.open("a") as file:
            file.write(json.dumps(event) + "\n")

    if sys.argv[1] == "controller":
        replace_ray(json.loads(recording.read_text()), log)
    else:
        log_routes(log)
    runpy.run_module("kvferry", run_name="__main__")


if __name__ == "__main__":
    main()
