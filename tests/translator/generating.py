"""Random programs on `compare.Inputs`, in which numbers of every type meet lists, dicts, sets, arrays and objects."""

import random
import re

# A capital letter in braces stands for a part of that sort: Number, Index, Condition, List, Array, Grid or Key.
PARTS = {
    "N": """s.i; s.j; s.k; s.x; s.y; s.h; s.b; a; b; c; box.value; 0; 1; 2; -3; 0.5; 1e-3; s.u[{I}]; True
        | ({N} + {N}); ({N} - {N}); ({N} * {N}); ({N} / s.y); ({N} // s.j); ({N} % s.j); ({N} ** 2); abs({N}); ({N} // {N})
        ; min({N}, {N}); max({N}, {N}, {N}); int({N}); float({N}); round({N}); round(float({N}), 1); np.float32({N})
        ; ({N} if {C} else {N}); ({N} or {N}); np.clip({N}, -2, 3); math.sin({N}); np.tanh({N} * 1.0); np.maximum({N}, {N})
        ; {L}[{I}]; len({L}); sum({L}); max({L}, default=0); {L}.count({N}); {A}[{I}]; {A}.sum(); {A}.max(); {A}.mean()
        ; {A}.argmin(); {G}[{I}, {I}]; {G}.sum(); table.get({K}, {N}); len(seen); box.scaled({N}); s.rng.random()
        ; s.rng.integers(5); s.old.randn(); s.py.randint(0, 3); sum(n * {N} for n in {L} if {C}); ({A} @ {A})""",
    "I": "0; 1; -1; 2; s.j - 1 | int({N}) % 3; s.rng.integers(3); len({L}) % 3",
    "C": """s.b; s.maybe is None; s.word == 'up' | {N} < {N}; {N} == {N}; {N} <= {N} < {N}; not ({C}); ({C} and {C})
        ; ({C} or {C}); {N} in {L}; {K} in table; {K} in seen; ({A} > {N}).any(); {L} == {L}; isinstance({N}, float)""",
    "L": """s.xs; s.fs; items; box.history | [{N}, {N}, {N}]; {L}[1:]; {L}[::-1]; ({L} + {L})[:9]; sorted({L}); {A}.tolist()
        ; [n + {N} for n in {L}]; ([{N}] * 3); list(table.values()); [len(seen), *{L}]; list(queue); ({L} if {C} else {L})""",
    "A": """s.v; s.w; row; s.g[1]; s.m[2]; s.g[:, 0]; s.u[:4]; s.flags | ({A} + {A}); ({A} * {N}); ({N} - {A}); {A}[::-1]; {A}.copy()
        ; np.where({A} > {N}, {A}, 0); np.array([{N}, {N}, 1, 2], np.float32); np.roll({A}, {I}); {A}.astype(float); np.abs({A})
        ; np.clip({A}, 0, 2); {G}[{I}]; {G}.sum(0); {G}.max(axis=1); np.cumsum({A}); np.sort({A}); np.full(4, {N}); ({A} / s.y)""",
    "G": "s.g; s.g.T | ({G} + {A}); np.rot90({G}, {I}); np.outer({A}, {A}); ({G} * {N}); {G}[::-1]; {G}[[1, 0, 3, 2]]",
    "K": "s.word; 'a'; s.j; s.pair | int({N}); ({I}, {I})",
}
STATEMENTS = """a = {N}; b = {N}; c += {N}; a, b = b, {N}; s.i = int({N}) % 9; s.x = {N}; box.value = {N}; box = Box({N}); s.out = {L}
    ; s.out = {A}; s.out = box; items = {L}; items.append({N}); items[{I}] = {N}; items.insert({I}, {N}); items.reverse()
    ; items.extend({L}[:2]); s.xs[{I}] += 1; s.fs = {L}[:6] + [1, 2, 3]; queue.append({N}); row = {A}; row[{I}] = {N}; s.v += {A}
    ; s.v[{A} > {N}] = 0; s.w[:] = {A}; s.g[{I}, {I}] = 1; s.m[1:] = {A}; s.g = s.g.T; table[{K}] = {N}; table.pop({K}, None)
    ; seen.add({K}); seen.discard({K}); s.d['a'] = {N}; s.rng.shuffle(items); s.maybe = None if {C} else {N}"""
BLOCKS = ["if {C}:", "for n in {L}[:3]:", "for _ in range(s.j):", "for key in list(seen):", "try:"]
FRAME = """
class Box:
    def __init__(self, value):
        self.value, self.history = value, [1, 2, 3]
    def scaled(self, by):
        self.history[0] = by
        return self.value * by
def run(s):
    if not hasattr(s, "kept"):
        s.kept = [0, 1, 2], {{}}, set(), Box(1), deque([0, 0, 0], maxlen=4)
    items, table, seen, box, queue = s.kept
    a, b, c, row = 1, 0.5, 0, s.v
{}
    s.kept, s.last = (items, table, seen, box, queue), (a, b, c, row)
"""


def _choices(text):
    return [each.strip() for each in text.split(";")]


def _filled(rng, template, depth):
    def part(match):
        plain, composed = map(_choices, PARTS[match[1]].split("|"))
        return _filled(rng, rng.choice(composed if depth and rng.random() < 0.6 else plain), max(depth - 1, 0))

    return re.sub(r"\{([A-Z])\}", part, template)


def _block(rng, indent, count, in_loop):
    lines = []
    for _ in range(count):
        if len(indent) > 8 or rng.random() < 0.75:
            lines.append(indent + _filled(rng, rng.choice(_choices(STATEMENTS)), 2))
            continue
        head = rng.choice(BLOCKS)
        lines += [indent + _filled(rng, head, 1), *_block(rng, indent + "    ", 2, in_loop or head.startswith("for"))]
        if head == "try:" or (head.startswith("if") and rng.random() < 0.5):
            other = "except (IndexError, ZeroDivisionError):" if head == "try:" else "else:"
            lines += [indent + other, *_block(rng, indent + "    ", 1, in_loop)]
        elif head.startswith("if") and in_loop:
            lines.append(f"{indent}    {rng.choice(['break', 'continue'])}")
    return lines


def generate(seed):
    return FRAME.format("\n".join(_block(random.Random(seed), "    ", 7, False)))
