"""Guesses tokens for the scheduler to check. Nothing here can change an answer, only its speed."""
