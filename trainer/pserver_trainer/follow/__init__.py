"""`pserver follow`: keeps a serving cluster at whole steps of a training one. docs/serving.md is its manual."""
