"""A habit from PyTorch gets one line with our spelling. Run this file to rewrite the docs' page."""

import abc
import copy
import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import tape
from tape import Graph, Tensor, habits, losses, nn, optim

PAGE = Path(__file__).parents[1] / "docs" / "pytorch-habits.md"
MARK = "<!-- The rest is made from tape/habits.py, by `python -m tests.test_habits`. -->\n"


def page():
    def listed(names, form="{}"):
        return ", ".join(f"`{form.format(name)}`" for name in names.split())

    def table(title, intro, rows):
        lines = [f"| {typed} | {advice[0].upper()}{advice[1:]} |\n" for typed, advice in rows]
        return f"\n## {title}\n\n{intro}\n\n| You type | The advice |\n|---|---|\n{''.join(lines)}"

    calls = [(f"`{call}`", advice) for call, advice in habits.CALLS.items()]
    keywords = [(listed(names, "{}="), advice) for names, (_, advice) in habits.KEYWORDS.items()]
    text = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    text += table("Calls", "These exist here, but take other arguments.", calls)
    text += table("Keywords", "These are answered by the calls that they belong to.", keywords)
    for title, (places, rows) in habits.NAMES.items():
        intro = f"These are answered after {' or '.join(listed(places, '{}.').rsplit(', ', 1))}."
        text += table(title, intro, [(listed(names), advice) for names, advice in rows.items()])
    return text


def test_the_page_is_the_table():
    assert PAGE.read_text(encoding="utf-8") == page()


def scope():
    """All that the advice speaks of."""
    rng = np.random.default_rng(0)
    x, y, w = (Tensor(rng.uniform(0.1, 0.9, shape)) for shape in [(2, 3), (2, 3), (3, 3)])
    g, model, v = Graph(rng=rng), nn.Linear(3, 2, dtype=float), Tensor(rng.normal(size=3))
    return {
        "np": np, "tape": tape, "nn": nn, "optim": optim, "losses": losses, "Graph": Graph,
        "Tensor": Tensor, "g": g, "rng": rng, "x": x, "y": y, "w": w, "v": v, "xs": [x, y],
        "logits": x, "loss": g.sum(x), "data": x.data.copy(), "mask": x.data > 0.5,
        "ids": np.array([1, 0]), "index": np.array([[2, 0], [1, 1]]), "axis": 1, "axes": (1, 0),
        "shape": (2, 3), "sizes": [1, 2], "widths": [(0, 0), (1, 2)], "n": 3, "classes": 3,
        "p": 0.5, "value": -1.0, "low": 0.3, "high": 0.6, "model": model, "layer": model,
        "optimizer": optim.SGD(model.parameters(), 0.1), "f": lambda g, x: g.sum(x),
    }  # fmt: skip


def run(code, how=exec, **more):
    names = scope() | more
    with names["g"]:
        return how(code, names)


def message(code, kind):
    with pytest.raises(kind) as caught:
        run(code)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def code_in(advice):
    return re.findall(r"`([^`]+)`", advice)


def run_the_code_in(advice):
    for code in code_in(advice):
        if code.endswith("(...)"):
            assert callable(run(code.removesuffix("(...)"), eval))
        elif not code.endswith("="):
            run(code + " pass" * code.endswith(":"))


ROWS = [(places, *row) for places, rows in habits.NAMES.values() for row in rows.items()]


@pytest.mark.parametrize(("places", "names", "advice"), ROWS, ids=[row[1][:30] for row in ROWS])
def test_a_name_gets_its_advice_and_the_advice_runs(places, names, advice):
    owners = scope()
    for name in names.split():
        lacking = [place for place in places.split() if name not in dir(owners[place])]
        assert lacking
        for place in lacking:
            assert not hasattr(owners[place], name) and not hasattr(type(owners[place]), name)
            said = message(f"{place}.{name}", AttributeError)
            assert said.endswith(f"has no attribute {name!r}: {advice.replace('NAME', name)}")
        run_the_code_in(advice.replace("NAME", name))


ATTEND = "nn.MultiheadAttention(3, 1, dtype=float)(g, x, x, x, {})"
# For each group of keywords: a call, and what the advice makes of it.
KEYWORD_CALLS = {
    "dim dims": ("g.softmax(x, {})", "axis=0"),
    "keepdim": ("x.sum(0, {})", "keepdims=True"),
    "unbiased correction": ("g.std(x, {})", "ddof=1"),
    "min": ("g.clip(x, {})", "low=0"),
    "max": ("g.clip(x, {})", "high=0"),
    "shifts": ("g.roll(x, {})", "shift=1"),
    "num_classes": ("g.one_hot(ids, {})", "classes=2"),
    "training": ("g.dropout(x, p, {})", ""),
    "inplace out": ("g.leaky_relu(x, {})", ""),
    "device": ("nn.Linear(3, 2, {})", ""),
    "weight": ("losses.cross_entropy(g, x, ids, {})", "weights=[1, 2, 3], mask=[1, 0.5]"),
    "ignore_index": ("losses.cross_entropy(g, x, [1, -100], {})", "mask=[True, False]"),
    "hx": ("nn.GRUCell(3, 3, dtype=float)(g, x, {})", "state=y"),
    "is_causal": ("g.dot_product_attention(x, y, y, {})", "causal=True"),
    "attn_mask": (ATTEND, "mask=np.tri(2, dtype=bool), bias=np.eye(2)"),
    "key_padding_mask": (ATTEND.replace("x, x, x", "*[x[:, None]] * 3"), "lengths=[1]"),
    "padding_mode": ("nn.Conv1d(3, 2, 3, {})", ""),
    "proj_size": ("nn.LSTM(3, 2, {})", ""),
}


@pytest.mark.parametrize("group", habits.KEYWORDS)
def test_a_keyword_gets_its_advice_and_the_advice_runs(group):
    (call, ours), (_, advice) = KEYWORD_CALLS[group], habits.KEYWORDS[group]
    for theirs in group.split():
        said = message(call.format(f"{theirs}=1"), TypeError)
        assert said.endswith(f"takes no {theirs}=: {advice}")
    assert all(code in ours for code in code_in(advice) if code.endswith("="))
    run(call.format(ours))
    run_the_code_in(advice)


WRONG_CALLS = {
    "ops.tanh(x)": [f"tape.ops.{op}" for op in ("tanh(x)", "add(x, y)", "sum(data)", "concat(xs)")],
    "losses.mse(x, y)": ["losses.mse(x, y)", "losses.cross_entropy(data, ids, reduction='sum')"],
    "layer(x)": ["layer(x)", "layer(data)", "nn.LSTM(3, 2)(x, (y, y))"],
    "layer.forward(x)": [
        "layer.forward(x)",
        "layer.forward(x=data)",
        "nn.GRU(3, 2).forward(x, y)",
        "class M(nn.Module):\n def forward(self, g, x): pass\nM().forward(x)",
    ],
    "def forward(self, x)": ["class M(nn.Module):\n def forward(self, x): pass\nM()(g, x)"],
    "x.size(0)": ["x.size(0)", "x.size()", "g.tanh(x).size(-1)"],
    "x.transpose(1, 2)": ["x[None].transpose(1, 2)", "x.transpose(0, 1)"],
}


@pytest.mark.parametrize(("habit", "advice"), habits.CALLS.items())
def test_a_call_gets_its_advice_and_the_advice_runs(habit, advice):
    for code in WRONG_CALLS[habit]:
        assert advice.partition("...")[0] in message(code, (TypeError, ValueError))
    run_the_code_in(advice)


# PyTorch's call, which the first piece of code in the advice for the name must equal.
THEIRS = {
    "cat": "torch.cat(xs, axis)", "view": "x.view(shape)", "flatten": "x.flatten()",
    "unsqueeze": "x.unsqueeze(axis)", "permute": "x.permute(axes)", "mT": "x.mT",
    "transpose": "x.transpose(0, 1)", "repeat": "x.repeat(1, n)", "chunk": "x.chunk(n, axis)",
    "repeat_interleave": "x.repeat_interleave(n, 0)", "split": "x.split(sizes, axis)",
    "unbind": "x.unbind()", "gather": "x.gather(axis, index)", "tril": "x.tril()",
    "triu": "x.triu()", "masked_fill": "x.masked_fill(mask, value)", "outer": "v.outer(v)",
    "masked_select": "x.masked_select(mask)", "pad": "F.pad(x, (1, 2))", "rsqrt": "x.rsqrt()",
    "log2": "x.log2()", "log10": "x.log10()", "clamp": "x.clamp(low, high)", "std": "x.std(axis)",
    "var": "x.var(axis)", "norm": "x.norm(dim=axis)", "normalize": "F.normalize(x)",
    "cosine_similarity": "F.cosine_similarity(x, y)", "sort": "x.sort(axis).values",
    "topk": "x.topk(n).values", "layer_norm": "F.layer_norm(x, [3])",
    "embedding": "F.embedding(ids, w)", "one_hot": "F.one_hot(ids, classes)",
    "scaled_dot_product_attention": "F.scaled_dot_product_attention(x, y, y)",
    "cross_entropy": "F.cross_entropy(x, ids)", "nll_loss": "F.nll_loss(x.log_softmax(1), ids)",
    "mse_loss": "F.mse_loss(x, y)", "l1_loss": "F.l1_loss(x, y)",
    "binary_cross_entropy": "F.binary_cross_entropy(x, y)",
    "binary_cross_entropy_with_logits": "F.binary_cross_entropy_with_logits(x, y)",
    "diag": "w.diag()",
    "kl_div": "F.kl_div(x.log(), y, reduction='batchmean')",
}  # fmt: skip


@pytest.mark.parametrize(("name", "theirs"), THEIRS.items())
def test_the_advice_gives_what_pytorch_would(name, theirs):
    torch = pytest.importorskip("torch")

    def converted(x):
        x = x.data if isinstance(x, Tensor) else x
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    names = tape.trees.mapped(converted, scope()) | {"torch": torch, "F": torch.nn.functional}
    ours, expected = run(code_in(habits.advice_at("tape")[name])[0], eval), eval(theirs, names)
    pairs = zip(ours, expected, strict=True) if type(expected) is tuple else [(ours, expected)]
    for one, other in pairs:
        np.testing.assert_allclose(one.data, other.double().numpy(), rtol=1e-9, strict=False)
        assert one.shape == other.shape


def test_no_name_has_two_pieces_of_advice():
    keys = [
        (p, name) for places, names, _ in ROWS for p in places.split() for name in names.split()
    ]
    assert len(keys) == len(set(keys))


def test_results_of_every_kind_of_graph_get_the_advice():
    def f(g, x):
        for owner, name in (g, "cat"), (g.tanh(x), "view"):
            with pytest.raises(AttributeError, match=f"no attribute '{name}': write"):
                getattr(owner, name)
        return g.sum(x)

    f(Graph(lazy=True), Tensor([1.0]))
    tape.grad(f)([1.0])
    with pytest.raises(AttributeError, match="no attribute 'cat': write"):
        tape.compile(lambda g, x: g.cat([x]))(Tensor([1.0]))


def test_other_errors_are_left_as_they_are():
    class Mine(nn.Module):
        def __init__(self, device=None, **options):
            len(device)

        def forward(self, g, x, dim=0, axis=0):
            return x.no_such_thing if dim else len(dim)

    for code, kind, expected in [
        (lambda: Mine(device=1, out=1), TypeError, "has no len"),
        (lambda: Mine("cpu")(Graph(), 1, dim=0), TypeError, "has no len"),
        (lambda: Mine("cpu").forward(g=Graph(), x=1, dim=1), AttributeError, "no_such_thing"),
        (lambda: Graph().reshape([1], 1, dim=0), TypeError, "unexpected keyword"),
        (lambda: Graph().add(1), TypeError, "operand is missing"),
        (lambda: Graph(lazy=True).tanh(), TypeError, "operand is missing"),
        (lambda: nn.Nothing, AttributeError, "^module 'tape.nn' has no attribute 'Nothing'$"),
    ]:
        with pytest.raises(kind, match=expected):
            code()


def test_a_module_and_its_other_bases_may_still_use_those_names():
    class Mixin(abc.ABC):  # noqa: B024
        def apply(self):
            return "applied"

    class Mine(nn.Module, Mixin):
        def train(self):
            self.training = True

    module = Mine()
    module.train()
    assert module.training and module.apply() == "applied"
    assert {"train", "training", "apply"} <= set(dir(module))


@pytest.mark.parametrize(
    "owner", [Tensor, Tensor(1), Graph, Graph(), nn.Linear(1, 1), tape, nn, optim, losses]
)
def test_dir_lists_only_what_is_there(owner):
    assert not {"cuda", "eval", "to", "view", "ReLU", "StepLR", "mse_loss"} & set(dir(owner))
    assert len(dir(owner)) > 10


def test_attributes_that_exist_pay_for_no_hook():
    assert not any(hasattr(kind, "__getattr__") for kind in (Tensor, Graph, nn.Module))
    assert type(Tensor([1, 2]).size) is int  # NumPy would promote float32 beside a subclass


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_layers_keep_their_signatures_and_can_be_copied(twin):
    layer = nn.Linear(3, 2)
    assert list(inspect.signature(layer.forward).parameters) == ["g", "x"]
    assert "in_features" in inspect.signature(nn.Linear).parameters
    for call in twin(layer), twin(layer.forward):
        assert (call(Graph(), [1, 2, 3]) == layer(Graph(), [1, 2, 3])).all()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
