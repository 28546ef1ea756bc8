"""One scripted provider for all the APIs. It asks for the weather tool, and no replies agree."""

import base64
import json
import re
import struct

from tests.support.providers import Handler, Provider, Turn
from tests.support.scripted_bedrock import Bedrock
from tests.support.scripted_gemini import Gemini, Vertex
from tests.support.scripted_ollama import Ollama

TOOL_RESULT = b"7 degrees in Oslo"
_ENDINGS = ("final_answer", "submit", "Forecast")
"""The tools through which smolagents, DSPy and Instructor take an answer."""
_BY_PATH = {r"^/model/": Bedrock, r"^/api/": Ollama, r":\w+Content": Gemini, r"Predict": Vertex}


class AnyApi(Handler):
    def answer(self, number, turn):
        kind = next((k for path, k in _BY_PATH.items() if re.search(path, self.path)), Handler)
        chosen = object.__new__(kind)  # a handler's constructor would serve a whole connection
        vars(chosen).update(vars(self))
        self.seen.is_stream = bool(chosen.streams())
        chosen.answer(number, turn)


class Everything(Provider):
    def __init__(self):
        super().__init__(AnyApi)
        self.rule = lambda seen: _turn(seen, len(self.seen))


def _turn(seen, number):
    if "embed" in seen.path.lower():
        return Turn(body=json.dumps(_embeddings(seen, number)).encode())
    text = f"reply {number}"
    offered = json.dumps([seen.body.get("tools"), seen.body.get("toolConfig")])
    names, calls = re.findall(r'"name": "([\w-]+)"', offered), ()
    weather = next((name for name in names if name.endswith("get_weather")), None)
    if weather and TOOL_RESULT not in seen.content:
        calls = ((weather, {"city": "Oslo"}),)
    elif ending := next((name for name in names if name.endswith(_ENDINGS)), None):
        calls = ((ending, {"answer": text}),)
    dspy_fields = seen.content.decode().partition("Your output fields are:")[2]
    tagged = (f"<{name}>\n{text}\n</{name}>" for name in re.findall(r"\d\. `(\w+)`", dspy_fields))
    return Turn(text="\n".join(tagged) or ("" if calls else text), calls=calls)


def _embeddings(seen, number):
    inputs = seen.body.get("input") or seen.body.get("requests")
    vectors = [[float(number), n + 0.5] for n in range(len(inputs) if type(inputs) is list else 1)]
    if seen.path == "/api/embed":
        return {"model": "e", "embeddings": vectors, "prompt_eval_count": 3}
    if seen.path.endswith(":batchEmbedContents"):
        return {"embeddings": [{"values": vector} for vector in vectors]}
    if seen.path.endswith("/invoke"):
        return {"embedding": vectors[0], "inputTextTokenCount": 3}
    if seen.body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack("2f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    usage = {"prompt_tokens": 3, "total_tokens": 3}
    return {"object": "list", "model": "e", "data": data, "usage": usage}
