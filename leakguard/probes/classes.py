"""The classes that this process has defined."""


def family(root: type) -> list[type]:
    """A class and all its subclasses. They go by id, so that no metaclass's code runs."""
    classes = [root]
    seen = {id(root)}
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                classes.append(subclass)
    return classes
