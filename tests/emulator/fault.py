class Fault(Exception):
    """The kernel did something that PTX forbids, or whose result it leaves open."""


def require(condition, message):
    if not condition:
        raise Fault(message)
