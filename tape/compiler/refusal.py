"""Why a function's Python must run, and on which of the user's lines."""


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
