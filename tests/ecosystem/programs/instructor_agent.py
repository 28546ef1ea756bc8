import asyncio

import instructor
from pydantic import BaseModel


class Forecast(BaseModel):
    answer: str


messages = [{"role": "user", "content": "It is 7 degrees in Oslo. Write a forecast."}]
client = instructor.from_provider("openai/gpt-4.1")
print(client.create(response_model=Forecast, messages=messages))
*_, last = client.create_partial(response_model=Forecast, messages=messages)
print(last)


async def main():
    client = instructor.from_provider("openai/gpt-4.1", async_client=True)
    print(await client.create(response_model=Forecast, messages=messages))


asyncio.run(main())
