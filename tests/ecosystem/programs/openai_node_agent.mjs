import OpenAI from "openai";

const client = new OpenAI();
const parameters = { type: "object", properties: { city: { type: "string" } } };
const tools = [{ type: "function", function: { name: "get_weather", parameters } }];

const messages = [{ role: "user", content: "How warm is Oslo?" }];
const completion = await client.chat.completions.create({ model: "gpt-4.1", messages, tools });
messages.push(completion.choices[0].message);
for (const call of completion.choices[0].message.tool_calls) {
  const content = `7 degrees in ${JSON.parse(call.function.arguments).city}`;
  messages.push({ role: "tool", tool_call_id: call.id, content });
}

const stream = await client.chat.completions.create({ model: "gpt-4.1", messages, tools, stream: true });
for await (const chunk of stream) process.stdout.write(chunk.choices[0]?.delta?.content ?? "");
console.log();

const response = await client.responses.create({ model: "gpt-5", input: "Tell me a joke." });
console.log(response.output_text);

const embedded = await client.embeddings.create({ model: "text-embedding-3-small", input: ["Oslo", "Lima"] });
console.log(embedded.data.map((item) => item.embedding));
