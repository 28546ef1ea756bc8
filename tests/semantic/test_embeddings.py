import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from continuum import EmbeddingProvider, InvalidRequest, Reason
from continuum.backends.embeddings import (
    CallableEmbeddings,
    OpenAIEmbeddings,
    SentenceTransformerEmbeddings,
)
from tests.semantic.support import QUESTION, REWORDED, ask, bag_of_words, lookup
from tests.support.sessions import python

KEY = "sk-test-key"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((key := self.headers["Authorization"], request))
            vectors = enumerate(bag_of_words(request["input"]))
            data = [{"index": index, "embedding": list(vector)} for index, vector in vectors]
            body = {"data": data[::-1]} if key == f"Bearer {KEY}" else {"error": f"bad {key}"}
            self.send_response(200 if "data" in body else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_endpoint_embeds_each_question_once(session, server):
    session.set_embedding_provider(OpenAIEmbeddings("small", server.url, KEY, dimensions=96))
    first = ask(session, QUESTION)
    assert ask(session, REWORDED).text == first.text
    sent = [(body["model"], body["dimensions"], body["input"]) for _, body in server.seen]
    assert sent == [("small", 96, [QUESTION]), ("small", 96, [REWORDED])]


def test_an_endpoint_gets_long_text_in_pieces_and_vectors_keep_their_order(server):
    vectors = OpenAIEmbeddings("m", server.url, KEY, max_chars=4).embed(["abc def ", "xyz"])
    assert server.seen[0][1]["input"] == ["abc ", "def ", "xyz"]
    expected = CallableEmbeddings(bag_of_words).embed(["abc def", "xyz"])
    assert (vectors * expected).sum(axis=1) == pytest.approx([1, 1], abs=0.01)


def test_a_refusal_is_a_miss_that_does_not_quote_the_key(session, server):
    session.set_embedding_provider(OpenAIEmbeddings("m", server.url, "sk-wrong"))
    miss = lookup(ask(session, QUESTION))
    assert miss.reason is Reason.UNAVAILABLE and len(server.seen) == 1
    assert "401" in miss.detail and "sk-wrong" not in miss.detail


def test_a_named_server_is_not_sent_the_key_of_the_environment(session, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    session.set_embedding_provider(OpenAIEmbeddings("m", server.url))
    ask(session, QUESTION)
    assert KEY not in server.seen[0][0]


def test_the_identity_of_an_endpoint_covers_all_but_the_key(server):
    make = partial(OpenAIEmbeddings, model="m", base_url=server.url)
    changes = [
        {},
        {"model": "n"},
        {"base_url": f"{server.url}/x"},
        {"dimensions": 8},
        {"version": "2"},
    ]
    assert len({make(**change).identity for change in changes}) == len(changes)
    assert make(api_key=KEY).identity == make().identity


def test_the_identity_of_a_function_covers_its_code_and_settings():
    def scaled(factor):
        return lambda texts: [[factor, 1]]

    functions = [scaled(1), scaled(2), lambda texts: [[1]], lambda texts: [[2]], bag_of_words]
    assert len({CallableEmbeddings(fn).identity for fn in functions}) == len(functions)
    assert CallableEmbeddings(scaled(1)).identity == CallableEmbeddings(scaled(1)).identity


def test_what_is_no_embedder_is_refused(session):
    class Nameless(EmbeddingProvider):
        def embed(self, texts):
            return np.ones((len(texts), 2))

    for embedder, cause in (("all-MiniLM-L6-v2", "a function"), (Nameless(), "no identity")):
        with pytest.raises(InvalidRequest, match=cause):
            session.set_embedding_provider(embedder)


def test_importing_loads_no_heavy_library():
    code = """
        import sys, continuum.backends.embeddings, continuum.cli.calibrate
        print({"numpy", "faiss", "torch", "sqlalchemy", "openai"} & set(sys.modules))
    """
    assert python(code) == "set()\n"


@pytest.mark.real
def test_text_beyond_the_window_counts():
    shared = "The committee met again to go through the yearly accounts. " * 30
    texts = [shared + "Bake the bread until golden. " * 40, shared + "The comet has a tail. " * 40]
    one, other, short = SentenceTransformerEmbeddings().embed([*texts, "Bake bread."])
    assert one @ other < 0.9 and one @ short > other @ short + 0.1
