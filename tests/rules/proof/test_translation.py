"""What is proved of generated conditions is true of the real Python, and faults are caught."""

import ast
import importlib.util
import itertools
import random
from decimal import Decimal

import pytest

from rho_fsm import rules
from rho_fsm.verify._verify import subject_of
from tests.rules.proof.rig import agent_with

z3 = pytest.importorskip("z3")

from rho_fsm.rules.proof.values import calls, operators, shapes, translate  # noqa: E402
from rho_fsm.rules.proof.values.prover import ValueProver  # noqa: E402
from rho_fsm.rules.proof.values.symbols import Atom, boolean  # noqa: E402

PRELUDE = """
import itertools
from decimal import Decimal
from pydantic import BaseModel
from rho_fsm import rules

LIMIT, NAMES, TURNS = 3, ("a", "bc"), itertools.cycle([True, False, False])

class Order(BaseModel):
    r: float

def look_up() -> Order: ...
def pay(i: int, j: int, f: float, d: Decimal, s: str, o: int | None): ...
def odd(value): return sum(map(ord, repr(value))) % 2 == 1
def size(value): return len(str(value))
def moody(value): return next(TURNS)
order = rules.latest(look_up)
"""
NAN = float("nan")
VALUES = {
    "i": [-7, -3, -1, 0, 1, 2, 3, 7, 2**53 + 1],
    "j": [-3, -2, 0, 1, 2],
    "f": [-0.5, -0.0, 0.0, 0.1, 0.2, 0.3, 1.0, 2.5, 1e16, 2.0**53, 1e308],
    "d": [Decimal(each) for each in ("-1.5", "0", "0.1", "0.30", "1.0", "1", "1e28", "9" * 29)],
    "s": ["", "a", "bc", "1"],
    "o": [None, 0, 1, -2],
    "order.r": [NAN, float("inf"), float("-inf"), 0.1, 1.0],
}
CONSTANTS = ["0", "1", "2", "-2", "-3", "LIMIT", "0.1", "0.2", "0.3", "1e16", 'Decimal("0.1")']
# Each is false for some call, and a fault in the translation would prove it.
TRAPS = [
    "i // j * j <= i if j else True",
    "i % -2 >= 0",
    "f + 1 > f",
    "f != 0.1 or f + 0.2 == 0.3",
    "d + 1 > d",
    "d <= 0 or abs(d) == d",
    "-(-d) == d",
    "d + 1 - d > 0",
    "f != 0.1 or d != Decimal('0.1') or f == d",
    "order.r > 0 or order.r <= 0",
    "o > 0 or True",
    "i // j == 0 or True",
    "i or True",
    "(i or 1) == 1",
    "moody(i) == moody(i)",
    "f != 0 or size(f) == size(-f)",
]


def term(rng, depth):
    if depth == 0:
        return rng.choice(["i", "j"] * 3 + [*VALUES] * 2 + CONSTANTS + ['"a"', "None", "True"])
    a, b = term(rng, depth - 1), term(rng, rng.randrange(depth))
    operator = rng.choice(["+", "-", "/", "//", "%", "and", "or", "+", "-", "//", "%"])
    return rng.choice(
        [f"({a} {operator} {b})"] * 6
        + [f"({a} * {rng.choice(['j', '2', '0.1'])})", f"-{a}", f"abs({a})", "len(s)"]
        + [f"min({a}, {b})", f"max({a}, {b})", f"size({a})", f"({a} if {b} else 0)"]
    )


def comparison(rng, depth):
    a, b = (term(rng, rng.choice([0, 0, 1, 1, 2])) for _ in "ab")
    if depth:
        one, other = comparison(rng, depth - 1), comparison(rng, 0)
        return rng.choice([f"({one} and {other})", f"({one} or {other})", f"(not {one})"])
    order = rng.choice(["<", "<=", ">", ">=", "==", "!="])
    return rng.choice(
        [f"({a} {order} {b})"] * 8
        + [f"(0 < {a} {order} {b})", f"({a} is None)", f"({a} in NAMES)", a]
        + [f"({a} not in [0, 1.0, None])", f"odd({a})", f"moody({a})"]
    )


def body(rng):
    condition = comparison(rng, rng.choice([0, 0, 1]))
    return rng.choice(
        [f"return {condition}"] * 4
        + [
            f"if {comparison(rng, 0)}:\n        return 'no'\n    return {condition}",
            f"if {comparison(rng, 0)}:\n        j = {term(rng, 1)}\n    return {condition}",
            f"if {comparison(rng, 0)}:\n        x = True\n    return {condition} and x",
            f"for c in s:\n        if c == 'b':\n            return False\n    return {condition}",
            f"for c in s:\n        i += 1\n    return {condition}",
        ]
    )


def pinning(call, text):
    """A condition that lets through little but this call, so that much is proved of it."""
    names = {
        each.id for each in ast.walk(ast.parse(f"def _():\n    {text}")) if type(each) is ast.Name
    }
    tests = ["True"]
    for name, value in call.items():
        if name.partition(".")[0] not in names:
            continue
        if isinstance(value, float) and value - value != 0:
            tests.append(f"{name} != {name}" if value != value else f"not -1e308 < {name} < 1e308")
        else:
            tests.append(f"{name} == {value!r}".replace("== None", "is None"))
    return "return " + " and ".join(tests)


def some_call(rng):
    return {name: rng.choice(values) for name, values in VALUES.items()}


def load(folder, bodies):
    head = "def c{}(i, j, f, d, s, o, order=order):\n    {}\n"
    path = folder / f"conditions{len(list(folder.iterdir()))}.py"
    path.write_text(PRELUDE + "".join(itertools.starmap(head.format, enumerate(bodies))))
    spec = importlib.util.spec_from_file_location("conditions", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def allows(module, number, call):
    arguments = {name: value for name, value in call.items() if "." not in name}
    try:
        return (
            getattr(module, f"c{number}")(**arguments, order=module.Order(r=call["order.r"]))
            is True
        )
    except Exception:
        return False


def false_proofs(folder, pairs, rng):
    """The number of proofs, and those that a call breaks. Each pair has a call to try first."""
    module, proved, wrong = load(folder, [each for pair in pairs for each in pair[:2]]), 0, []
    for at, (rule, claim, first) in enumerate(pairs):
        stated, claimed = (rules.only_if("pay", getattr(module, f"c{2 * at + n}")) for n in (0, 1))
        subject = subject_of(agent_with([module.look_up, module.pay], [stated]))
        if ValueProver(subject, 1).proves(claimed):
            proved += 1
            tried = [first, *(first | {k: v} for k in VALUES for v in VALUES[k])]
            tried += [some_call(rng) for _ in range(400)]
            if any(allows(module, 2 * at, c) and not allows(module, 2 * at + 1, c) for c in tried):
                wrong.append((rule, claim))
    return proved, wrong


def generated(rng, count):
    pairs = []
    for _ in range(count):
        call, one, other = some_call(rng), body(rng), comparison(rng, 0)
        negated = one[::-1].replace(" nruter", " ton nruter", 1)[::-1]
        pairs += [(pinning(call, one), each, call) for each in (one, negated)]
        rule = f"{one} and {other}"
        pairs.append((rule, rng.choice([one, f"return {other}", body(rng)]), call))
    return pairs


def traps():
    call = {"i": -7, "j": -2, "f": 0.1, "d": Decimal("0.1"), "s": "", "o": None, "order.r": NAN}
    return [("return True", f"return {each}", call) for each in TRAPS]


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize(
    "count", [8, pytest.param(70, marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_call_breaks_a_proved_claim(tmp_path, count):
    rng = random.Random(count)
    proved, wrong = false_proofs(tmp_path, traps() + generated(rng, count), rng)
    assert wrong == [] and proved > count / 2


@pytest.mark.parametrize(
    ("rule", "claim"),
    [
        ("abs(d) <= 4000", "d <= 5000"),
        ("-d < -10", "d > 9"),
        ("i - d > 0", "d < i"),
        ("i - f >= 1", "f < i"),
    ],
)
def test_rounding_leaves_plain_claims_provable(tmp_path, rule, claim):
    rng = random.Random(0)
    pair = f"return {rule}", f"return {claim}", some_call(rng)
    assert false_proofs(tmp_path, [pair], rng) == (1, [])


def euclid(self, op, a, b, whole=operators.Operators._whole):
    if op in (ast.FloorDiv, ast.Mod):
        self.fail(b.term == 0)
        return a.term / b.term if op is ast.FloorDiv else a.term % b.term
    return whole(self, op, a, b)


def unrounded(self, op, a, b, kind):
    return (Atom(True, kind, operators._PLAIN[op](a.term + 0.0, b.term), self.symbols.fresh()),)


def by_digits(self, op, a, b, compare=operators.Operators._compare_numbers):
    a, b = (each._replace(kind="float") if each.kind == "decimal" else each for each in (a, b))
    return compare(self, op, a, b)


def truthy(self, condition):
    return operators.Operators(self._symbols).truth(self._returns(condition))


def as_boolean(self, when, node, otherwise, either=translate._Translator._either):
    return (boolean(self._ops.truth(either(self, when, node, otherwise))),)


def finite(self, hint, place, key, of, typed=shapes.Shapes._field):
    return typed(self, hint, "argument", key, of)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (operators.Operators, "_whole", euclid),
        (operators.Operators, "_rounded", unrounded),
        (operators.Operators, "_compare_numbers", by_digits),
        (operators.Operators, "fail", lambda self, when=True: ()),
        (calls.Call, "holds", truthy),
        (translate._Translator, "_either", as_boolean),
        (shapes.Shapes, "_field", finite),
        (translate.outer.Steadiness, "holds", lambda *_: True),
    ],
)
def test_a_fault_in_the_translation_is_found(tmp_path, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    rng = random.Random(0)
    pairs = [("return moody(i)", "return moody(i)", some_call(rng)), *traps()]
    assert false_proofs(tmp_path, pairs, rng)[1]
