"""An OpenAI-compatible server on loopback, for the faults that a real one does not show on demand."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dllm_runner
from tests import tiny

ADD, KEY = tiny.task("toy_add"), "sk-0123456789abcdef"


def evaluate(model, tasks=ADD, output=None, **options):
    return dllm_runner.evaluate(model, tasks, output, **{"limit": 4, "show_progress": False} | options)


def samples(folder, field="replies"):
    return [sample[field] for sample in tiny.read_lines(folder / "samples.jsonl")]


def reply(text, reason="stop", **message):
    choice = {"text": text, "message": {"content": text, **message}, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 3}}


def refusal(message, status=400):
    return status, {"error": {"message": message, "type": "invalid_request_error"}}


class StandInServer(ThreadingHTTPServer):
    """`respond` turns a request into a status, a body and perhaps headers, or into None to drop the connection."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.models, self.context = f"http://127.0.0.1:{self.server_port}/v1", ["served"], None
        self.asked, self.answered, self.headers = [], [], []
        self.respond = lambda body: reply(" The answer is 7")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name, "max_model_len": self.server.context} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        if response := self.server.respond(body):
            self.server.answered += [body] if response[0] == 200 else []
            self.send(*response)

    def send(self, status, body, headers=None):
        self.server.headers.append([(name.lower(), value) for name, value in self.headers.items()])
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass
