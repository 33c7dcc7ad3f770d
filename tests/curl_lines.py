"""Sends the requests that the summary of `serve` suggests."""

import json
import re
import shlex
from urllib.parse import urlsplit

from tests.servers import http_call, wait_until


def answers_to_curl_lines(serve, count):
    def lines():
        return re.findall(r"^  curl .*", serve.output, re.MULTILINE)

    wait_until(lambda: len(lines()) == count)
    for _, url, _, body in map(shlex.split, lines()):
        status, text = http_call(urlsplit(url).netloc, "POST", urlsplit(url).path, json.loads(body))
        assert status == 200, text
        yield json.loads(text)["text_output"]
