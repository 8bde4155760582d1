"""Preference and RL training of language models."""
