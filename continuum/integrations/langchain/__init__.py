"""For LangChain and LangGraph: a chat model on a session, and a cache for any other model."""

from continuum.integrations.langchain.cache import ContinuumCache
from continuum.integrations.langchain.chat import ChatContinuum

__all__ = ["ChatContinuum", "ContinuumCache"]
