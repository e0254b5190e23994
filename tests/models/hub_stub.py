"""A stub of the Hugging Face Hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

REPOSITORY = "someone/tiny"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.commits`, a mapping of commit hash to files. The last commit is `main`."""

    def do_GET(self):
        self.server.request_paths.append(self.path)
        route = urlsplit(self.path).path.partition(f"{REPOSITORY}/")[2]
        if not route:
            return self.send_content(404, b"", {"X-Error-Code": "RepoNotFound"})
        endpoint, revision, *file_name = route.split("/")
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        if not (files := self.server.commits.get(commit)):
            return self.send_content(404, b"", {"X-Error-Code": "RevisionNotFound"})
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if endpoint == "resolve":
            if self.server.is_gated:
                return self.send_content(401, b"", {"X-Error-Code": "GatedRepo"})
            headers = {"X-Repo-Commit": commit, "ETag": digests[file_name[0]]}
            return self.send_content(200, files[file_name[0]], headers)
        tree = [
            {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files
        ]
        body = tree if endpoint == "tree" else {"id": REPOSITORY, "sha": commit}
        return self.send_content(200, json.dumps(body).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def send_content(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(commits, cache_directory):
    """Point the client at `cache_directory`, and at a stub Hub whose repository has `commits`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server, pytest.MonkeyPatch.context() as patch:
        server.commits, server.request_paths, server.is_gated = commits, [], False
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", server.endpoint)
        url_template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def read_files(directory):
    """Map the name of each file in `directory` to its content."""
    return {file.name: file.read_bytes() for file in directory.iterdir()}
