"""Warms a cache in one place and uses it in another: python examples/export_import.py

Either store could be a postgresql:// URL.
"""

import os
import subprocess
import sys

from continuum import Session

MODEL = os.environ.get("MODEL", "hf:HuggingFaceTB/SmolLM2-135M-Instruct")
POLICY = "Returns are free for 30 days. Shipping takes two days. Gift cards never expire. " * 4


def ask(store, question):
    messages = [{"role": "system", "content": POLICY}, {"role": "user", "content": question}]
    with Session.open(store, namespace="shop") as session:
        return session.chat(messages, model=MODEL, max_tokens=16).step


def continuum(*arguments):
    subprocess.run([sys.executable, "-P", "-m", "continuum.cli", *arguments], check=True)


ask("build.db", "How long does shipping take?")
continuum("export", "shop.tar", "--store", "build.db", "--namespace", "shop")

continuum("import", "shop.tar", "--store", "field.db")
step = ask("field.db", "Do gift cards expire?")
print(f"{step.tier} saved {step.tokens_saved} of {step.total_tokens} tokens of a new question")
