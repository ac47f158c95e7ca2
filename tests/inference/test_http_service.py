"""The HTTP service in docs/deployment.md, on a loopback port."""

import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.inference_fixtures import approximate_floats

PAGE = Path(__file__).parents[2] / "docs/deployment.md"


@pytest.fixture(scope="module")
def example():
    section, scope = PAGE.read_text("utf-8").partition("## An HTTP service")[2], {"__name__": "service"}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], scope)
    return scope


@pytest.fixture(scope="module")
def server(example, screener):
    with example["Server"](screener, port=0) as server:
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        yield server
        server.shutdown()
        thread.join()


def send_request(server, body=None, path="/predict", headers=None):
    with closing(http.client.HTTPConnection(*server.server_address, timeout=120)) as connection:
        connection.request("POST", path, body, headers or {})
        response = connection.getresponse()
        assert response.getheader("Content-Type") == "application/json"
        return response.status, json.load(response)


def test_server_listens_on_loopback(server):
    assert server.server_address[0] == "127.0.0.1"


def test_concurrent_uploads_get_their_own_results(server, screener, photos):
    bodies = [photo.read_bytes() for photo in photos]
    with ThreadPoolExecutor(len(bodies)) as pool:
        responses = list(pool.map(lambda body: send_request(server, body), bodies))
    for (status, actual), result in zip(responses, screener.predict(bodies), strict=True):
        assert status == 200 and result.ok and actual == approximate_floats(result.to_dict())


def test_unusable_upload_is_referred(server, photos):
    for body in b"", photos[0].read_bytes()[:3000], bytes(photos[0]):  # a path in the body is not opened
        status, result = send_request(server, body)
        assert (status, result["status"], result["refer"], result["prediction"]) == (200, "unreadable", True, None)


def test_invalid_request_is_refused_from_its_headers(server, example):
    assert send_request(server, headers={"Content-Length": str(example["MAX_UPLOAD_BYTES"] + 1)})[0] == 413
    assert send_request(server, headers={"Content-Length": "-1"})[0] == 411
    assert send_request(server, path="/")[0] == 404
