"""Why a function's Python must run, and on which of the user's lines."""

# The cures that several refusals share.
MOVE_IT_OUT = "Move that out of the function, and pass in what it gives"
DRAW_WITH_OPS = "Use g.random_normal, g.random_uniform or g.dropout, or pass the draw in"


class CompileError(RuntimeError):
    """With `strict=True`: a compiled function does something that a recording cannot repeat."""


class Refusal(BaseException):
    """Stops a recording. It is no `Exception`, so that the function cannot carry on after it.

    The function `did` something, at a `place`; each of these is a part of one sentence.
    """

    def __init__(self, did: str, cure: str = "", place: str = "") -> None:
        super().__init__(did, cure, place)
        self.did, self.cure, self.place = did, cure, place

    def __str__(self) -> str:
        subject = f"{self.place}, " if self.place else "" if self.did.startswith("the ") else "it "
        return f"{subject}{self.did}. {self.cure}".strip()


class Failure(Refusal):
    """The function has raised its `__cause__`: a plain mistake, or one that only stand-ins meet."""
