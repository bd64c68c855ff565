"""Scoring a language model: perplexity on files, and lm-evaluation-harness's tasks."""
