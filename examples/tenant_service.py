"""An async service for several tenants: one store and one budget, and no entry shared.

TENANT_TOKENS='{"token-1": "north"}' OPENAI_API_KEY=... uvicorn examples.tenant_service:app
curl localhost:8000/ask -H 'Authorization: Bearer token-1' -d 'What is a lease?'
"""

import json
import os
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from continuum import BackendError, InvalidRequest, Session


@asynccontextmanager
async def lifespan(app):
    model = os.environ.get("MODEL", "openai:gpt-4.1-mini")
    async with Session.open("service.db", model=model, max_tokens=200, ttl=24 * 3600) as session:
        yield {"session": session, "tenants": json.loads(os.environ["TENANT_TOKENS"])}


async def ask(request):
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    if (tenant := request.state.tenants.get(token)) is None:
        return JSONResponse({"error": "unknown token"}, 401)
    question = (await request.body()).decode(errors="replace")
    session = request.state.session.using(namespace=tenant)
    try:
        reply = await session.achat([{"role": "user", "content": question}])
    except (InvalidRequest, BackendError) as error:
        return JSONResponse({"error": str(error)}, 502 if isinstance(error, BackendError) else 400)
    return JSONResponse({"answer": reply.text, "served_by": reply.step.served_by})


app = Starlette(routes=[Route("/ask", ask, methods=["POST"])], lifespan=lifespan)
