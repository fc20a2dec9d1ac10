"""Completes a triple from a run's folder."""

from __future__ import annotations

import difflib

import numpy as np

from pserver.models.kge.model import MODELS
from pserver.models.readers.delimited import clean
from pserver.models.run_folder import RunFolder

_SUGGESTIONS = 5


def best_answers(
    folder: RunFolder, entity: str, relation: str, count: int, *, heads: bool = False
) -> list[tuple[str, float]]:
    """The names and scores of the best tails for the head `entity`, or of the best `heads` for that tail."""
    model, names = MODELS[folder.recipe().settings["model"]], folder.names()
    asked = [
        _id_of(entity, names["entities"], "entity"),
        _id_of(relation, names["relations"], "relation") + heads * len(names["relations"]),
    ]
    with folder.open_checkpoint() as checkpoint:
        entities, relations = (checkpoint.table(name).to_dense() for name in model.table_names)
    scores = model.scores(entities, relations, np.array([asked]))[0]
    # The shortest decimal of a float32 shows no digits that it lacks.
    return [(names["entities"][i], float(str(scores[i]))) for i in np.argsort(-scores, kind="stable")[:count]]


def _id_of(typed: str, names: list[str], kind: str) -> int:
    name = clean(typed)
    if name in names:
        return names.index(name)
    spellings: dict[str, list[str]] = {}
    for known in names:
        spellings.setdefault(known.casefold(), []).append(known)
    close = difflib.get_close_matches(name.casefold(), spellings, _SUGGESTIONS)
    close += [known for known in spellings if name.casefold() in known and known not in close][:_SUGGESTIONS]
    near = [known for folded in close for known in spellings[folded]]
    hint = "the nearest names are" if near else "its names include"
    raise ValueError(
        f"the graph has no {kind} {typed!r}; {hint} {', '.join(map(repr, (near or names)[:_SUGGESTIONS]))}"
    )
