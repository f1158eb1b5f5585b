"""The ways in which a rule gives up."""

NOT_FINITE = "Problem data contains NaN or Inf, in a constant or Parameter that is not per-row data."


class NoRule(Exception):
    """This part takes the general route. Without a reason, that is where it belongs."""

    def __init__(self, reason: str = "", advice: str = ""):
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class Keep(Exception):
    """A variable that looked like a slack must stay an unknown, so the compilation starts again."""

    def __init__(self, variable_id: int):
        self.variable_id = variable_id


class Split(Exception):
    """The rows come from several stacked blocks, which begin at these positions."""

    def __init__(self, starts: list[int]):
        self.starts = starts
