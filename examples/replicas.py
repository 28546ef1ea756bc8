"""Two conversations on two Ray replicas: each returns to the replica that holds its history.

Needs the `ray` extra. Call `ray.init(...)` first to use a cluster in place of a private Ray.
"""

import sys

from continuum import BackendRegistry, Session
from continuum.backends import ReplicaBackend

MODEL = f"hf:{sys.argv[1] if len(sys.argv) > 1 else 'HuggingFaceTB/SmolLM2-135M-Instruct'}"
ROLES = {"pilot": "Answer as a harbour pilot.", "baker": "Reply like a village baker."}

with ReplicaBackend(replicas=2, memory="1GB") as replicas:
    replicas.start()
    backends = BackendRegistry()
    backends.register("hf", replicas)
    session = Session("replicas", backends)

    histories = {name: [{"role": "system", "content": role}] for name, role in ROLES.items()}
    for turn, question in enumerate(("When does your day begin?", "And why then?"), start=1):
        for name, history in histories.items():
            history.append({"role": "user", "content": question})
            reply = session.chat(history, model=MODEL, max_tokens=24)
            history.append(reply.message)
            step = reply.step
            print(f"{name}, turn {turn}: {step.tier}, {step.tokens_saved} tokens saved")
    print("calls by replica:", [replica.served for replica in replicas.stats()])
