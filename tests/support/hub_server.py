"""A Hub on loopback, for the real huggingface_hub to talk to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "a" * 40


class HubServer(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.gated, self.requests = {}, set(), []
        # From a request's method and path, to the status that it fails with, if it does.
        self.fault = lambda method, path: None
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(home),
            "HF_HUB_ETAG_TIMEOUT": "10",
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, name, folder):
        self.models[name] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def serve_this_process(self, monkeypatch):
        """The client read its environment when it was imported."""
        from huggingface_hub import HfApi, constants, file_download, utils

        endpoint = self.env["HF_ENDPOINT"]
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        changes = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (changes | {"HF_HUB_CACHE": f"{self.env['HF_HOME']}/hub"}).items():
            monkeypatch.setattr(constants, name, value)
        # Before 1.0, this module has a copy of its own.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert HfApi().endpoint == endpoint and file_download.hf_hub_url("a/b", "c").startswith(endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        # Before 1.0, a session that was made offline stays so.
        reset = getattr(utils, "reset_sessions", lambda: None)
        reset()
        yield self
        reset()

    def weight_downloads(self):
        return [path for method, path in self.requests if method == "GET" and path.endswith(".safetensors")]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        owner, name, *rest = [*path.removeprefix("/api/models").strip("/").split("/"), ""]
        repository, (_, revision, file, *_) = f"{owner}/{name}", [*rest, "", "", ""]
        files = hub.models.get(repository)
        if status := hub.fault(self.command, path):
            self._answer(status)
        elif files is None:
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", COMMIT):
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            listing = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            self._answer(200, body=json.dumps(listing).encode())
        elif repository in hub.gated:
            self._answer(401, {"X-Error-Code": "GatedRepo"})
        elif file not in files:
            self._answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            algorithm = hashlib.sha256 if file.endswith(".safetensors") else hashlib.sha1
            self._answer(200, {"ETag": f'"{algorithm(files[file]).hexdigest()}"', "X-Repo-Commit": COMMIT}, files[file])

    do_HEAD = do_GET

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
