import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dllm_runner.cli import score as score_command
from dllm_runner.cli.main import parser_for
from tests.scoring.small_sets import read_run, write_lines, write_sets


class JudgeServer(ThreadingHTTPServer):
    """An OpenAI-compatible endpoint on loopback. It plays `script`, and then answers by `rule`.

    An answer is the judge's text, `(status, body, headers)`, or None to say nothing until the test ends.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests = [], []
        self.rule = lambda question: "Verdict: correct"
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append({"path": self.path, "authorization": self.headers["Authorization"], **body})
        answer = server.script.pop(0) if server.script else server.rule(body["messages"][0]["content"])
        if answer is None:
            server.closing.wait()
            return
        if isinstance(answer, str):
            answer = 200, json.dumps({"choices": [{"message": {"content": answer}}]}), {}
        status, text, headers = answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def judge_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with JudgeServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("data"))


@pytest.fixture
def score(bubblewrap, data_dir, tmp_path):
    """Runs `dllm-eval score` on some replies, into tmp_path/scored, and returns the results and samples."""

    def run(task, replies, *words):
        file, output = write_lines(tmp_path / "replies.jsonl", replies), tmp_path / "scored"
        words = ["--task", task, "--replies", file, "--output", output, "--overwrite", "--data-dir", data_dir, *words]
        arguments = parser_for("score").parse([*map(str, words), "--allow-code-execution"])
        assert score_command.run(arguments) == 0
        return read_run(output)

    return run
