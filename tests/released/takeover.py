"""Lets a real controller and router take over a recorded cluster, and notes what they say."""

import contextlib
import json
import socket
import sys
from collections import defaultdict

import grpc
import msgspec
from tokenizers import Tokenizer, decoders, models

from tests.released.interface import ROOT, fetch, metrics
from tests.support.serving import Server, environment, wait_for

SECRET = "sixteen letters!"
NODE = "127.0.0.1"
_PATIENCE_S = 60
_COMMANDS = {"scale": {"decode": 2}, "drain": {"node": NODE, "undo": True}}


class Program(Server):
    def __init__(self, recording, events, *arguments):
        command = sys.executable, "-m", "tests.released.stand_in", recording, events
        env = environment(KVFERRY_SECRET=SECRET)
        env.pop("KVFERRY_API_KEY", None)
        self._start(*arguments, command=command, env=env, cwd=ROOT)


def unpack(text):
    return msgspec.msgpack.decode(bytes.fromhex(text))


class Takeover:
    """Holds the running controller and router, and reads their log of events."""

    def __init__(self, recording, events, control_address, programs):
        self.control_address = control_address
        self._recording, self._events, self._programs = recording, events, programs
        port = programs[1].wait_for_log(r"listening on \S+, port (\d+)", _PATIENCE_S)[1]
        self.url = f"http://127.0.0.1:{port}"
        wait_for(self._settled, "the recorded workers to be adopted", _PATIENCE_S)

    def _settled(self):
        for program in self._programs:
            assert program.process.poll() is None, program.log
        told = self.events("tell")
        polled = all(len(told[actor]) >= 2 for actor in self._recording["actors"])
        return polled and json.loads(fetch(f"{self.url}/v1/cluster"))["workers"]

    def events(self, kind):
        found = defaultdict(list)
        for line in self._events.read_text().split("\n")[:-1]:
            event, subject, value = json.loads(line)
            if event == kind:
                found[subject].append(value)
        return found

    def store(self):
        written = {key: values[-1] for key, values in self.events("stored").items()}
        store = self._recording["store"] | written
        return {key: value for key, value in store.items() if not key.endswith("/owner")}

    def observe(self):
        """Gives what users, routers, actors and an earlier controller see of the two."""
        return {
            "routes": dict.fromkeys(self.events("route"), True),
            "keys in Ray": dict.fromkeys(self.events("stored"), True),
            "router metrics": metrics(f"{self.url}/metrics"),
            "orders": {actor: unpack(calls[-1][0]) for actor, calls in self.events("tell").items()},
            "replies": self._replies(),
            "control plane": self._control_plane(),
        }

    def _replies(self):
        def ask(path, body=None):
            headers = {"X-Kvferry-Admin": self._recording["credentials"]["admin"]}
            return json.loads(fetch(self.url + path, body, headers))

        paths = "/v1/cluster", "/v1/models", "/health", "/metrics/targets"
        replies = {path: ask(path) for path in paths}
        replies["/tokenize"] = ask("/tokenize", {"prompt": "a", "return_token_strs": True})
        replies["/detokenize"] = ask("/detokenize", {"tokens": [0]})
        for action, body in _COMMANDS.items():
            replies[f"/admin/{action}"] = ask(f"/admin/{action}", body)
            replies[f"/admin/{action}"]["notes"].clear()  # Their wording is for people.
        bundle = replies["/admin/bundle"] = ask("/admin/bundle", {"all": True})
        # Only the names of these are the same in every run.
        for section in replies["/v1/models"]["data"][0], bundle["versions"], bundle["settings"]:
            section.update(dict.fromkeys(section, True))
        bundle["time"] = True
        return replies

    def _control_plane(self):
        """Calls the controller as an older router or command does."""
        options = {
            "metadata": [("authorization", self._recording["credentials"]["control"])],
            "timeout": _PATIENCE_S,
        }
        service = "/kvferry.v1.Control"
        with grpc.insecure_channel(self.control_address, [("grpc.enable_http_proxy", 0)]) as link:
            state = next(link.unary_stream(f"{service}/Watch")(b"", **options))
            answers = {"Watch": msgspec.msgpack.decode(state)}
            for action, body in (_COMMANDS | {"bundle": {}}).items():
                call = link.unary_unary(f"{service}/{action.title()}")
                answer = json.loads(call(json.dumps(body).encode(), **options))
                answers[action.title()] = dict.fromkeys(answer, True)
        return answers


@contextlib.contextmanager
def take_over(recording, folder):
    model, events, file = folder / "model", folder / "events.jsonl", folder / "ray.json"
    model.mkdir()
    (model / "config.json").write_text("{}")
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(model / "tokenizer.json"))
    events.touch()
    file.write_text(json.dumps(recording))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    common = model, "--control-address", address, "--drain-grace-s", 3600
    with Program(file, events, "controller", *common, "--ray-address", "auto") as controller:
        controller.wait_for_log("listening on", _PATIENCE_S)
        with Program(file, events, "router", *common, "--port", 0) as router:
            yield Takeover(recording, events, address, [controller, router])
