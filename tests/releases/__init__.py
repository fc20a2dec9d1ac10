"""Tests of two promises: a release's programs run on today's code, and what it stored opens there, whole."""
