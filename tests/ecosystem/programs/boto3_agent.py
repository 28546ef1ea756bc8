import json

import boto3

client = boto3.client("bedrock-runtime")
model = "global.anthropic.claude-haiku-4-5-20251001-v1:0"
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = {"tools": [{"toolSpec": {"name": "get_weather", "inputSchema": {"json": schema}}}]}

messages = [{"role": "user", "content": [{"text": "How warm is Oslo?"}]}]
message = client.converse(modelId=model, messages=messages, toolConfig=tools)["output"]["message"]
call = message["content"][-1]["toolUse"]
result = {
    "toolUseId": call["toolUseId"],
    "content": [{"text": f"7 degrees in {call['input']['city']}"}],
}
messages += [message, {"role": "user", "content": [{"toolResult": result}]}]

for event in client.converse_stream(modelId=model, messages=messages, toolConfig=tools)["stream"]:
    if "contentBlockDelta" in event:
        print(event["contentBlockDelta"]["delta"]["text"], end="")
print()

request = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 512}
request["messages"] = [{"role": "user", "content": "Tell me a joke."}]
response = client.invoke_model(modelId=model, body=json.dumps(request))
print(json.loads(response["body"].read())["content"][0]["text"])

response = client.invoke_model(
    modelId="amazon.titan-embed-text-v2:0", body=json.dumps({"inputText": "Oslo"})
)
print(json.loads(response["body"].read())["embedding"])
