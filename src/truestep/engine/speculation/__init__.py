"""Proposes draft tokens for the next step to check. Nothing here can change an answer, only its speed."""
