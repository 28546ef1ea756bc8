"""Two ranks prefill, and this process decodes.

    examples/torchrun-loopback --nproc-per-node 2 -m continuum.backends.parallel \\
        HuggingFaceTB/SmolLM2-135M-Instruct --pp 2 &
    python examples/prefill_decode.py [MODEL ADDRESS]

Without the first command it warns, and prefills by itself.
"""

import sys

from continuum import BackendRegistry, Session
from continuum.backends import ParallelBackend

NAME, ADDRESS = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-135M-Instruct", "127.0.0.1:7070")
NOTICE = "The harbour opens at six, closes at dusk, and charges by the length of the hull. " * 8

with ParallelBackend(prefill=ADDRESS) as backend:
    backends = BackendRegistry()
    backends.register("hf", backend)
    with Session("decoder", backends) as session:
        messages = [{"role": "user", "content": NOTICE + "When does it open?"}]
        reply = session.chat(messages, model=f"hf:{NAME}", max_tokens=24)

    stats = backend.stats
    print(ascii(reply.text))
    print(f"{stats.tokens_received} of {reply.step.total_tokens} prompt tokens were received")
    print(f"{stats.bytes_received} bytes moved; {stats.tokens_computed} tokens were computed here")
