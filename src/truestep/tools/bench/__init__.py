"""Measures OpenAI-compatible servers, over HTTP only."""
