"""Requests to a fleet that serves a model named "tiny"."""

import http.client
import json
import random

from tests.support.cluster import cached_tokens, replica_of

_random = random.Random(0)


def new_prompt(length):
    """Tokens that no replica has seen."""
    return [_random.randrange(1000, 40000) for _ in range(length)]


def complete(client, prompt, max_tokens=2):
    """Return the replica that answered, and the tokens that it had cached."""
    raw = client.completions.with_raw_response.create(
        model="tiny", prompt=prompt, max_tokens=max_tokens, extra_body={"ignore_eos": True}
    )
    return replica_of(raw), cached_tokens(raw.parse())


class Stream:
    """A request that is sent at once and read when the test wants to."""

    def __init__(self, server, path="/v1/completions", key="unused", **fields):
        body = {"model": "tiny", "stream": True, "ignore_eos": True, "seed": 1} | fields
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        self._connection = http.client.HTTPConnection(
            server.url.removeprefix("http://"), timeout=240
        )
        self._connection.request("POST", path, json.dumps(body), headers)
        self._response = None
        self._chunks = []

    @property
    def response(self):
        """Waits for the headers, which come with the first token."""
        self._response = self._response or self._connection.getresponse()
        return self._response

    @property
    def replica(self):
        assert self.response.status == 200, self.response.read()
        return replica_of(self.response)

    @property
    def fingerprint(self):
        """The one that all chunks so far have."""
        [only] = {chunk["system_fingerprint"] for chunk in self._chunks}
        return only

    @property
    def text(self):
        """What has been read so far."""
        choices = [choice for chunk in self._chunks for choice in chunk["choices"]]
        return "".join(it.get("text") or it.get("delta", {}).get("content") or "" for it in choices)

    def read(self):
        """Read one chunk. False at the end."""
        assert self.response.status == 200, self.response.read()
        line = self.response.readline().removeprefix(b"data: ").strip()
        self.response.readline()
        if line == b"[DONE]":
            return False
        self._chunks.append(json.loads(line))
        assert "error" not in self._chunks[-1], self._chunks[-1]
        return True

    def finish(self):
        """Read to the end. Returns the text, the finish reason and the usage."""
        while self.read():
            pass
        self.close()
        *_, last, usage = self._chunks
        return self.text, last["choices"][0]["finish_reason"], usage["usage"]

    def close(self):
        if self._response:
            self._response.close()
        self._connection.close()
