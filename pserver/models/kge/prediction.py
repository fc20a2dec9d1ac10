"""Completes a triple from a run's folder."""

from __future__ import annotations

import difflib

import numpy as np

from pserver.models.findings import listed
from pserver.models.kge.model import MODELS
from pserver.models.readers.cells import clean
from pserver.models.run_folder import RunFolder

_SUGGESTIONS = 5


def best_answers(
    folder: RunFolder, entity: str, relation: str, count: int, *, heads: bool, best: bool
) -> tuple[list[tuple[str, float]], list[str]]:
    """The names and scores of the best tails for the head `entity`, or of the best `heads` for that tail.

    They come from the last checkpoint or the `best`, and with notes on names that the model has not learnt.
    """
    model, names = MODELS[folder.recipe().settings["model"]], folder.names()
    asked = [
        _id_of(entity, names["entities"], "entity"),
        _id_of(relation, names["relations"], "relation") + heads * len(names["relations"]),
    ]
    with folder.open_checkpoint(best=best) as checkpoint:
        entities, relations = (checkpoint.table(name).to_dense() for name in model.table_names)
    scores = model.scores(entities, relations, np.array([asked]))[0]
    # The shortest decimal of a float32 shows no digits that it lacks.
    answers = [
        (names["entities"][i], float(str(scores[i]))) for i in np.argsort(-scores, kind="stable")[:count]
    ]
    unseen = set(names.get("unseen_entities", ()))
    strange = [name for name in dict.fromkeys([clean(entity), *dict(answers)]) if name in unseen]
    strange += [clean(relation)] if clean(relation) in names.get("unseen_relations", ()) else []
    note = f"the names {listed(strange)} are not in training, so scores that involve them mean nothing"
    return answers, [note] if strange else []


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
