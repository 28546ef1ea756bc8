"""A client of the server. It needs only the OpenAI SDK.

continuum serve smol=hf:HuggingFaceTB/SmolLM2-135M-Instruct
python examples/server_client.py [BASE_URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key="any")
system = {"role": "system", "content": "You answer questions on geography, in one sentence."}

for land in ("France", "Peru", "France"):
    raw = client.chat.completions.with_raw_response.create(
        model="smol",
        messages=[system, {"role": "user", "content": f"What is the capital of {land}?"}],
        temperature=0,
        max_tokens=24,
    )
    tier, saved = raw.headers["x-continuum-tier"], raw.headers["x-continuum-tokens-saved"]
    print(f"[{tier}] {saved} tokens saved: {raw.parse().choices[0].message.content}")
