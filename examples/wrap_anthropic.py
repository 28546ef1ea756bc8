"""A wrapped Anthropic client that streams. Its calls are sampled, so each is given a draw.

ANTHROPIC_API_KEY=... python examples/wrap_anthropic.py [MODEL]
"""

import asyncio
import sys

from anthropic import AsyncAnthropic

from continuum import Session

model = sys.argv[1] if len(sys.argv) > 1 else "claude-haiku-4-5"
messages = [{"role": "user", "content": "Suggest a name for a bakery."}]


async def main():
    async with Session.open("agent.db") as session, session.wrap(AsyncAnthropic()) as client:
        for draw in range(3):
            with session.step("name", draw=draw) as step:
                async with client.messages.stream(
                    model=model, max_tokens=64, messages=messages
                ) as stream:
                    text = await stream.get_final_text()
            print(f"[{step.records[0].served_by}] {text}")


asyncio.run(main())
