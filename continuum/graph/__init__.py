"""Graphs of prompts, LLM calls, tools and control flow."""

from continuum.graph.builder import Graph
from continuum.graph.nodes import Node

__all__ = ["Graph", "Node"]
