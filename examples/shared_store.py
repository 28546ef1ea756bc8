"""Two hosts on one store. Here they are two sessions, which share nothing but the servers.

export PGPASSWORD=... AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...
export AWS_ENDPOINT_URL=http://127.0.0.1:9000 AWS_EC2_METADATA_DISABLED=true
python examples/shared_store.py 'postgresql://app@127.0.0.1/app?blobs=s3://tensors/example'
"""

import os
import sys

from continuum import Session

MODEL = os.environ.get("MODEL", "hf:HuggingFaceTB/SmolLM2-135M-Instruct")
POLICY = "Returns are free for 30 days. Shipping takes two days. Gift cards never expire. " * 4


def host():
    return Session.open(sys.argv[1], namespace="example", model=MODEL, max_tokens=16)


def ask(name, session, question):
    messages = [{"role": "system", "content": POLICY}, {"role": "user", "content": question}]
    step = session.chat(messages).step
    print(f"{name} host: {step.tier:9} saved {step.tokens_saved} of {step.total_tokens} tokens")


with host() as second:
    with host() as first:
        ask("first", first, "How long does shipping take?")
    ask("second", second, "How long does shipping take?")  # the reply, from PostgreSQL
    ask("second", second, "Do gift cards expire?")  # the policy's state, from the bucket

    with host() as first:
        first.forget(namespace="example")  # in the second host's memory too
    ask("second", second, "Do gift cards expire?")
    second.forget(namespace="example")
