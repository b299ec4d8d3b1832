"""A scripted OpenAI server, so that the right figures and answers are known in advance."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        if self.path == "/v1/cluster":
            workers = self.server.workers
            return self.reply(*((200, {"workers": workers}) if workers else (404, {})))
        model = {"id": "scripted", "max_model_len": self.server.max_model_len}
        return self.reply(200, {"data": [model]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.reply(*((200, {"tokens": server.ids}) if server.ids else (404, {})))
        with server.lock:
            number = len(server.requests)
            server.requests.append(body)
            server.times.append(time.monotonic())
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        script = server.script(number, body)
        with server.lock:
            server.in_flight -= 1
        if isinstance(script, int):
            return self.reply(script, {"error": {"message": server.refusal}})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in script:
            self.wfile.write(b"data: " + json.dumps(event).encode() + b"\r\n\r\n")
        return None


def answer(body, pieces=None):
    """The events of a whole reply."""
    pieces = pieces or [" x"] * body["max_tokens"]
    if "messages" in body:
        choices = [{"delta": {"role": "assistant", "content": ""}}]
        choices += [{"delta": {"content": piece}} for piece in pieces]
    else:
        choices = [{"text": piece} for piece in pieces]
    usage = {"prompt_tokens": len(body.get("prompt", "")), "completion_tokens": len(pieces)}
    events = [{"choices": [choice]} for choice in [*choices, {"finish_reason": "length"}]]
    return [*events, {"choices": [], "usage": usage}]


@contextlib.contextmanager
def scripted_server():
    """Set `script` to a function of a request's number and body, giving events or a status."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 256
        server.server_bind()
        server.server_activate()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.ids, server.workers = list(range(100, 200)), []
        server.max_model_len, server.refusal = None, "as scripted"
        server.script = lambda number, body: answer(body)
        server.lock, server.requests, server.times = threading.Lock(), [], []
        server.in_flight = server.most_in_flight = 0
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
