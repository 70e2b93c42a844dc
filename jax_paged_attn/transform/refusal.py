"""The error for a model that `paged` cannot serve."""


class Refusal(ValueError):
    """Says what the model does, where in its code, and what to do instead."""

    def __init__(self, cause: str, cure: str, where: str = "") -> None:
        super().__init__(cause, cure, where)

    def __str__(self) -> str:
        cause, cure, where = self.args
        return f"paged cannot serve this model: it {cause}{where and f', at {where}'}; {cure}"
