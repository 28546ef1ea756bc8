"""One model on two ranks. Rank 0 runs the session, and the other follows.

    examples/torchrun-loopback --nproc-per-node 2 examples/sharded.py [MODEL TP PP]

The default model's three KV heads cannot be split in two, so it is cut into two stages.
"""

import sys

from continuum import BackendRegistry, Session
from continuum.backends import ParallelBackend

NAME, TP, PP = sys.argv[1:] or ("HuggingFaceTB/SmolLM2-135M-Instruct", "1", "2")
NOTICE = "The harbour opens at six, closes at dusk, and charges by the length of the hull. "

with ParallelBackend(tp=int(TP), pp=int(PP)) as backend:
    if backend.rank:
        backend.follow()
        sys.exit()

    backends = BackendRegistry()
    backends.register("hf", backend)
    with Session("sharded", backends) as session:
        for question in ("When does it open?", "How are fees set?"):
            messages = [{"role": "user", "content": NOTICE + question}]
            reply = session.chat(messages, model=f"hf:{NAME}", max_tokens=24)
            print(f"{reply.step.tier}, {reply.step.tokens_saved} tokens saved: {reply.text!a}")
