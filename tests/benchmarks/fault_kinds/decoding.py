"""Faults in decoding with a key/value cache, whose tensors have the axes batch, head, position and channel."""

from tests.benchmarks.fault_kinds.editor import label

FIRST_CACHE = "past_key_values.0.key"


def cache_appends(editor):
    """For each cache input, the Concat that appends the new entries to it."""
    source = {value.name: value.name for value in editor.model.graph.input if value.name.startswith("past")}
    appends = {}
    for node in editor.nodes("Concat", "Identity", "Cast"):
        operands = [name for name in node.input if name not in editor.constants]
        if operands and operands[0] in source:
            if len(operands) == 1:
                source[node.output[0]] = source[operands[0]]
            else:
                appends[source[operands[0]]] = node
    return appends


def some_appends(editor, rng):
    """A converter may get one cache wrong, or the keys or the values of every layer."""
    appends = cache_appends(editor)
    ending = rng.choice([rng.choice(list(appends)), rng.choice(list(appends)), ".key", ".value"])
    return ending, [node for name, node in appends.items() if name.endswith(ending)]


def past_length(editor):
    return editor.size(FIRST_CACHE, 2)


def prepend_entries(editor, rng):
    which, nodes = some_appends(editor, rng)
    for node in nodes:
        node.input[:] = node.input[::-1]
    return f"{which}: new entries go before the cached ones"


def read_other_cache(editor, rng):
    appends = cache_appends(editor)
    name = rng.choice(list(appends))
    appends[name].input[0] = rng.choice([other for other in appends if other != name])
    return f"{appends[name].input[0]} is read for {name}"


def swap_cache_outputs(editor, rng):
    outputs = {value.name for value in editor.model.graph.output[1:]}
    slots = [(node, at) for node in editor.nodes() for at, name in enumerate(node.output) if name in outputs]
    first = rng.choice(slots)
    names = [node.output[at] for node, at in (first, rng.choice([slot for slot in slots if slot is not first]))]
    for node in editor.nodes():
        for values in (node.input, node.output):
            values[:] = [names[1 - names.index(name)] if name in names else name for name in values]
    return f"the outputs {names[0]} and {names[1]} are swapped"


def misread_cache(editor, rng):
    which, nodes = some_appends(editor, rng)
    keep = rng.choice([16, 64, 128, 512])

    def rotate(past, axis):
        return editor.op("Concat", editor.slice(past, axis, 1), editor.slice(past, axis, 0, 1), axis=axis)

    def erase_before(past, end):
        erased = editor.op("Mul", editor.slice(past, 2, 0, end), editor.like(FIRST_CACHE, 0))
        return editor.op("Concat", erased, editor.slice(past, 2, end), axis=2)

    def quantize(past):
        step = editor.like(FIRST_CACHE, 1 / 16)
        return editor.op("Mul", editor.op("Round", editor.op("Div", past, step)), step)

    changes = {
        "has its positions rotated by one": lambda past: rotate(past, 2),
        "has its heads rotated by one": lambda past: rotate(past, 1),
        "belongs to the next row of the batch": lambda past: rotate(past, 0),
        "loses its first entry": lambda past: erase_before(past, 1),
        f"keeps only its last {keep} entries": lambda past: erase_before(past, -keep),
        "is rounded to sixteenths": quantize,
    }
    how = rng.choice(list(changes))
    for node in nodes:
        editor.change_input(node, 0, changes[how])
    return f"{which}: the cache {how}"


def position_readers(editor):
    """The operands that hold positions: the input, a count of tokens, or the index into a table of positions."""
    positions = {"position_ids"} | {node.output[0] for node in editor.nodes("Range", "CumSum")}
    tables = [node for node, at, table in editor.constant_operands("Gather") if at == 0 and table.ndim == 2]
    readers = [(node, at) for node, at in editor.operands() if node.input[at] in positions and node.op_type != "Shape"]
    return readers + [(node, 1) for node in tables if "input_ids" not in node.input]


def misplace_positions(editor, rng):
    node, index = rng.choice(position_readers(editor))
    changes = {
        "ignores the past length": lambda x: editor.op("Abs", editor.op("Sub", x, past_length(editor))),
        "adds the past length again": lambda x: editor.op("Add", x, past_length(editor)),
        "is one too high once there is a cache": lambda x: editor.op("Add", x, editor.at_most(past_length(editor), 1)),
        "is one too low once there is a cache": lambda x: editor.op("Sub", x, editor.at_most(past_length(editor), 1)),
    }
    how = rng.choice(list(changes))
    editor.change_input(node, index, changes[how])
    return f"input {index} of {label(node)} {how}"


def count_padding_as_positions(editor, rng):
    def counted(_):
        positions = editor.op("Add", editor.indices("input_ids", 1), past_length(editor))
        return editor.op("Expand", positions, editor.op("Shape", "input_ids"))

    node, index = rng.choice([(n, at) for n, at in editor.operands() if n.input[at] == "position_ids"])
    editor.change_input(node, index, counted)
    return f"{label(node)} counts positions from the past length and ignores position_ids"


def misread_mask(editor, rng):
    readers = [(n, at) for n, at in editor.operands() if n.input[at] == "attention_mask" and n.op_type != "Shape"]
    node, index = rng.choice(readers)

    def unmask_cache(mask):
        cached = editor.op("Less", editor.indices(mask, 1), past_length(editor))
        return editor.op("Where", cached, 1, mask)

    def shift(mask):
        shifted = editor.op("Add", editor.indices(mask, 1), editor.at_most(past_length(editor), 1))
        return editor.op("Gather", mask, editor.at_most(shifted, editor.op("Sub", editor.size(mask, 1), 1)), axis=1)

    changes = {"sees no padding in the cache": unmask_cache, "sees the mask shifted once there is a cache": shift}
    how = rng.choice(list(changes))
    editor.change_input(node, index, changes[how])
    return f"{label(node)} {how}"


def assume_single_token(editor, rng):
    """With a cache, every query gets the mask of the last one, which is right only if there is one query."""
    scores = {node.input[0] for node in editor.nodes("Softmax")}
    scores |= {n.input[0] for n in editor.nodes("Cast") if n.output[0] in scores}
    node = rng.choice([node for node in editor.nodes("Add") if node.output[0] in scores])

    def last_row(mask):
        return editor.op("Where", editor.op("Greater", past_length(editor), 0), editor.slice(mask, 2, -1), mask)

    editor.change_input(node, 1, last_row)
    return f"{label(node)} is not causal among new tokens once there is a cache"


def shorten_past_length(editor, rng):
    cached = {node.input[0] for node in cache_appends(editor).values()}
    node, limit = rng.choice([n for n in editor.nodes("Shape") if n.input[0] in cached]), rng.choice([0, 9, 128])
    editor.change_input(node, 0, lambda past: editor.slice(past, 2, 0, limit))
    return f"{label(node)} sees a past length of at most {limit}"


FAULTS = (
    prepend_entries,
    read_other_cache,
    swap_cache_outputs,
    misread_cache,
    misread_cache,
    misplace_positions,
    misplace_positions,
    count_padding_as_positions,
    misread_mask,
    assume_single_token,
    shorten_past_length,
)
