import asyncio

import dspy


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


dspy.configure(lm=dspy.LM("openai/gpt-4.1"))
print(dspy.ReAct("question -> answer", tools=[get_weather])(question="How warm is Oslo?").answer)


async def main():
    predict = dspy.Predict("question -> answer")
    print((await predict.acall(question="Tell me a joke.")).answer)

    listener = dspy.streaming.StreamListener(signature_field_name="answer")
    async for item in dspy.streamify(predict, stream_listeners=[listener])(
        question="Write a poem."
    ):
        if isinstance(item, dspy.Prediction):
            print(item.answer)


asyncio.run(main())
