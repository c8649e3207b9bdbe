"""Speculative decoding: guesses at a sequence's next tokens, each verified in a row of its own.

A draft token is kept only if it is the token that was sampled there, so no draft changes an answer.
"""
