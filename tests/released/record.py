"""Writes the fixtures of a release, with that release's own code.

    python -m tests.released.record COMMIT

This exports the commit to a temporary folder, runs the recorder there, and fills
tests/released/COMMIT/. It needs Helm, which tests/deploy/helm/setup.sh installs. The tests find the
new folder by themselves. Never edit a fixture, or record it again with later code.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import msgspec.inspect as types
import yaml
from msgspec.structs import replace

from tests.released import chart, interface, internals
from tests.released.interface import CHART, ROOT
from tests.released.stand_in import replace_ray
from tests.released.takeover import NODE, SECRET, take_over

HERE = Path(__file__).resolve().parent


def sample(kind, full=True):
    """Makes a value of a msgspec type, in which no two numbers or strings are the same.

    A full one has no field at its default. Any other has only the required fields.
    """
    numbers = itertools.count(2)

    def make(kind, name, default, within):
        def part(inner):
            return make(inner, name, default, within)

        match kind:
            case types.Metadata():
                return part(kind.type)
            case types.StructType():
                fields = [field for field in kind.fields if full or field.required]
                inside = (*within, kind.cls)
                values = {f.name: make(f.type, f.name, f.default, inside) for f in fields}
                return kind.cls(**values)
            case types.UnionType():
                options = [option for option in kind.types if option != types.NoneType()]
                return part(options[0]) if full or options == list(kind.types) else None
            case types.ListType() | types.VarTupleType():
                item = kind.item_type
                if within.count(getattr(item, "cls", None)) > 1:
                    return []
                return [part(option) for option in getattr(item, "types", [item])]
            case types.TupleType():
                return tuple(map(part, kind.item_types))
            case types.DictType():
                return {part(kind.key_type): part(kind.value_type)}
            case types.LiteralType():
                return next(value for value in reversed(kind.values) if value != default)
            case types.BoolType():
                return default is not True
            case types.IntType():
                number = 1000 + next(numbers)
                return min(number, kind.le or number, (kind.lt or number + 1) - 1)
            case types.FloatType():
                return (next(numbers) + 0.5) / (1024 if kind.le and kind.le < 1e4 else 1)
            case types.BytesType():
                return next(numbers).to_bytes(kind.min_length or 4, "big")
        return f"{name}-{next(numbers)}"

    return make(types.type_info(kind), "text", None, ())


def without_prose(schema):
    if isinstance(schema, list):
        return list(map(without_prose, schema))
    if not isinstance(schema, dict):
        return schema
    prose = {"description", "title", "$comment", "$schema"}
    kept = (key for key in schema if not (key in prose and isinstance(schema[key], str)))
    return {key: without_prose(schema[key]) for key in kept}


def both_samples(kinds, encode):
    sizes = {"full": True, "least": False}
    return {
        name: {size: encode(sample(kind, full)).hex() for size, full in sizes.items()}
        for name, kind in kinds.items()
    }


def every_setting():
    settings = interface.plain(msgspec.to_builtins(_unchecked_settings()))
    for section in settings, settings["prefill"], settings["decode"]:
        section["min_workers"] -= 1000
        section["max_workers"] += 1000
    settings["decode"] |= {name: settings["prefill"][name] for name in ("tp", "dp")}
    return {"version": 1} | settings | {"control_address": "127.0.0.1:7000"}


def _unchecked_settings():
    """Random settings contradict each other, so they are made without the class's checks."""
    fields = [(f.name, f.type, f.default) for f in msgspec.structs.fields(internals.ClusterConfig)]
    return sample(msgspec.defstruct("Settings", fields, kw_only=True))


def running_cluster():
    """Makes up what Ray holds of four workers, of which one has two ranks and one is draining."""
    records, encode = internals.RECORDS, msgspec.msgpack.encode
    roster, report = sample(records["roster"]), sample(records["report"])
    namespace, actors, slots = "kvferry-default", {}, []
    places = [("prefill", 0, 2), ("decode", 0, 1), ("decode", 1, 1), ("decode", 2, 1)]
    for role, index, ranks in places:
        name, slot = f"{role}-{index}-0123abcd", roster.slots[0]
        status = replace(report.status, id=name, role=role, state="ready", tp=ranks, dp=1, ranks=[])
        # An address within the router's own process keeps it from connecting anywhere.
        status = replace(status, address=f"inproc://{name}", metrics_url=f"http://{name}:1/metrics")
        said = encode(replace(report, status=status, site=replace(report.site, host=NODE)))
        for rank in range(ranks):
            actors[f"{namespace}/{name}/{rank}"] = {
                "tell": encode(records["sighting"](report=said)).hex(),
                "inspect": encode(sample(records["evidence"])).hex(),
                "stop": "",
            }
        own = {"role": role, "index": index, "status": status, "named": (role, name), "group": name}
        own |= {"seats": slot.seats * ranks, "budgets": slot.budgets * ranks}
        own |= {"fate": "leave" if index == 2 else None, "awaits_successor": False}
        slots.append(replace(slot, request=replace(slot.request, ranks=ranks), **own))
    # The decode pool was scaled from its configured size to 2.
    roster = replace(roster, slots=slots, configured={"prefill": 1, "decode": 1}, unified=False)
    addresses = {slot.seats[0][0]: NODE, roster.cordoned[0]: "cordoned-node"}
    recording = {
        "namespace": namespace,
        "nodes": [
            {"NodeID": node, "NodeManagerAddress": host, "Alive": True, "Resources": {"CPU": 8}}
            for node, host in addresses.items()
        ],
        "actor class": f"{internals.WorkerActor.__module__}:{internals.WorkerActor.__name__}",
        "actors": actors,
        "credentials": internals.credentials(SECRET),
        "store": {},
    }
    replace_ray(recording, lambda *_: None)
    ledger = internals.StateStore()
    ledger.write("roster", roster)
    ledger.write("incidents", sample(records["incidents"]))
    return recording


def record(folder):
    def save(name, value):
        (folder / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")

    for name, describe in interface.SCHEMAS.items():
        save(name, without_prose(describe()))

    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *CHART.glob("templates/*")]
    documented = "\n".join(page.read_text() for page in pages)
    modules = sorted({*re.findall(r"python -m ([\w.]*\w)", documented)} - {__spec__.name})
    save("modules", {module: interface.module_flags(module) for module in modules})
    quoted = re.findall(r'"([A-Z]+(?:_[A-Z]+)+)"', interface.source_text())
    save("variables", sorted({name for name in quoted if name in documented}))

    status = interface.plain(msgspec.to_builtins(sample(internals.WorkerStatus)))
    status["pairs"].append(status["pairs"][0] | {"healthy": False})
    save("worker-metrics", {"status": status, "metrics": interface.worker_metrics(status)})

    configs = {
        "every-setting": yaml.safe_dump(every_setting()),
        "by-hand": next(ROOT.glob("tests/**/cluster-v1.yaml")).read_text(),
    }
    values = {path.stem: path for path in [HERE / "every-value.yaml", *CHART.glob("presets/*")]}
    values = {name: yaml.safe_load(path.read_text()) for name, path in sorted(values.items())}
    installs = {}
    for name, given in ({"defaults": interface.helm_defaults()} | values).items():
        rendered = chart.manifests(given)
        installs[name] = {"values": given, "objects": chart.objects(rendered)}
        configs[f"chart-{name}"] = chart.config_file(rendered)
    save("helm-installs", installs)
    save("pod-commands", chart.pod_commands(chart.manifests({})))

    (folder / "configs").mkdir()
    settings = {}
    for name, text in configs.items():
        (path := folder / f"configs/{name}.yaml").write_text(text)
        settings[name] = internals.read_config(path)
        internals.parse_cluster_config(settings[name])
    save("configs", settings)

    (folder / "results").mkdir()
    for name, kind in internals.RESULTS.items():
        version = sample(kind, full=False).version
        for size in "full", "least":
            result = replace(sample(kind, size == "full"), version=version)
            internals.save_json(folder / f"results/{name}-{size}.json", result)

    encode, sign = msgspec.msgpack.encode, internals.Codec(SECRET, dict).encode
    save("records", both_samples(internals.RECORDS, encode))
    save("records-schema", without_prose(interface.schema_of(internals.RECORDS)))
    wire = {
        "version": internals.PROTOCOL_VERSION,
        "frames": both_samples(internals.MESSAGES, sign),
        "payloads": both_samples(internals.PAYLOADS, encode),
        "schema": without_prose(interface.schema_of(internals.MESSAGES | internals.PAYLOADS)),
    }
    save("wire", wire)

    # The first controller leaves its state in Ray, and the second shows what follows from it.
    recording = running_cluster()
    with tempfile.TemporaryDirectory() as scratch, take_over(recording, Path(scratch)) as first:
        first.observe()
        recording["store"] = first.store()
    with tempfile.TemporaryDirectory() as scratch, take_over(recording, Path(scratch)) as second:
        save("takeover", second.observe())
    save("ray", recording)


def main():
    if sys.argv[1] == "--into":
        assert Path(sys.modules["kvferry"].__file__).is_relative_to(ROOT)
        return record(Path(sys.argv[2]))
    commit = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        # A commit has its own recorder, unless it is older than this folder.
        if not (recorder := Path(scratch, "tests/released")).exists():
            shutil.copytree(HERE, recorder)
        (written := Path(scratch, "fixtures")).mkdir()
        command = [sys.executable, "-m", "tests.released.record", "--into", written]
        subprocess.run(command, cwd=scratch, env=os.environ | {"PYTHONPATH": scratch}, check=True)
        shutil.copytree(written, HERE / commit)
    return None


if __name__ == "__main__":
    main()
