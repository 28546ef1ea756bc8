"""An agent that knows nothing of Continuum: with each SDK, a tool round and a streamed call."""

import uuid

import anthropic
import boto3
import openai

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
QUESTION = "How warm is Oslo?"

gpt = openai.OpenAI()
history = [{"role": "user", "content": QUESTION}]
tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
said = gpt.chat.completions.create(model="m", messages=history, tools=tools, user=str(uuid.uuid4()))
call = said.choices[0].message.tool_calls[0]
history += [said.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "7"}]
chunks = gpt.chat.completions.create(model="m", messages=history, tools=tools, stream=True)
print(call.id, "".join(chunk.choices[0].delta.content or "" for chunk in chunks))

claude = anthropic.Anthropic()
history = [{"role": "user", "content": QUESTION}]
asked = {"model": "m", "max_tokens": 99, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
said = claude.messages.create(messages=history, **asked)
result = {"type": "tool_result", "tool_use_id": said.content[-1].id, "content": "7"}
history += [{"role": "assistant", "content": said.content}, {"role": "user", "content": [result]}]
with claude.messages.stream(messages=history, **asked) as stream:
    print(said.content[-1].id, stream.get_final_text())

bedrock = boto3.client("bedrock-runtime")
history = [{"role": "user", "content": [{"text": QUESTION}]}]
tools = [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]
asked = {"modelId": "m", "toolConfig": {"tools": tools}}
said = bedrock.converse(messages=history, **asked)["output"]["message"]
result = {"toolUseId": said["content"][-1]["toolUse"]["toolUseId"], "content": [{"text": "7"}]}
history += [said, {"role": "user", "content": [{"toolResult": result}]}]
events = bedrock.converse_stream(messages=history, **asked)["stream"]
deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
print(result["toolUseId"], "".join(delta["text"] for delta in deltas))
