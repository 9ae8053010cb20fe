"""Field markers that say how much of a field the explorer uses to tell two states apart.

An attrs field takes one as its `metadata`, and a struct's field takes one in `Annotated`.
A field without a mark counts in full, so a new field is explored by default.
"""

MARK = "explorer_key"

# Names that are only copied and compared, totals that are only reported, and constants.
NOT_IN_KEY = {MARK: "dropped"}
# Only whether it is set or empty matters, as with the id of an effect.
PRESENCE_IN_KEY = {MARK: "presence"}
# Only compaction reads it, so it counts only where compaction is explored.
SIZE_IN_KEY = {MARK: "size"}
