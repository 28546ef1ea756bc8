"""A DSPy program on a session.

OPENAI_API_KEY=... python examples/dspy_program.py [backend:name]
"""

import sys

import dspy

from continuum import Session
from continuum.integrations.dspy import ContinuumLM

with Session.open("agent.db") as session:
    name = sys.argv[1] if len(sys.argv) > 1 else "openai:gpt-4.1-mini"
    dspy.configure(lm=ContinuumLM(session, name, max_tokens=200))

    with session.step("capital") as step:
        prediction = dspy.Predict("question -> answer")(question="What is the capital of Peru?")
    print(f"[{step.records[-1].served_by}] {prediction.answer}")
