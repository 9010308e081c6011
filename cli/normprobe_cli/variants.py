def variants() -> None:
    raise NotImplementedError
