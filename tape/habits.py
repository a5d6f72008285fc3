"""What PyTorch's users will type, and for each an error that gives our spelling.

The tables here are also those of docs/pytorch-habits.md. They are read only once a lookup or a
call has failed. The tests run each piece of code in them.
"""

import inspect
import opcode
import sys
from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import Any, NoReturn

_VALUES = "NumPy does this on the values, as in "
_NO_MODE = "the mode belongs to the graph: "
_NO_GRAD = "write `with Graph(record=False) as g:`, which also turns dropout off"
_ON_CPU = "leave it out, as all runs on the CPU"
_AN_OP = "this is an op and no layer, so write "

# Under each title: where the names are looked for, and the advice for each group of names.
# In the advice, NAME stands for the name. One that a place really has is found as usual.
# fmt: off
NAMES: dict[str, tuple[str, dict[str, str]]] = {
    "Ops": ("tape g x", {
        "abs add broadcast_to clip cos cumprod cumsum div einsum elu erf exp expm1 flip gelu "
        "leaky_relu lgamma linear log log1p log_softmax logaddexp logcumsumexp logsumexp matmul "
        "max maximum mean min minimum mul neg prod relu reshape roll selu sigmoid silu sin softmax "
        "softplus sqrt squeeze stack sub sum swapaxes tanh where xlogy":
            "ops are methods of the graph, so write `g.NAME(...)`",
        "cat concat concatenate hstack vstack":
            "write `g.concat(xs, axis)`; the default axis is the last",
        "multiply": "write `x * y`, or `g.mul(x, y)`",
        "subtract": "write `x - y`, or `g.sub(x, y)`",
        "divide true_divide": "write `x / y`, or `g.div(x, y)`",
        "view unflatten": "write `x.reshape(shape)`",
        "view_as reshape_as": "write `x.reshape(y.shape)`",
        "flatten ravel": "write `x.reshape(-1)`, or `x.reshape(len(x), -1)` to keep the batch",
        "unsqueeze": "write `g.expand_dims(x, axis)`",
        "permute movedim": "write `x.transpose(axes)`, which lists all axes in their new order",
        "transpose": "write `g.swapaxes(x, 0, 1)`",
        "t mT": "write `g.swapaxes(x, -1, -2)`, or `x.T` for a matrix",
        "expand expand_as": "write `g.broadcast_to(x, shape)`",
        "repeat tile": "write `g.concat([x] * n, axis)`",
        "repeat_interleave": "write `x[np.arange(len(x)).repeat(n)]`",
        "chunk": "write `g.split(x, n, axis)`, for n equal parts",
        "split": "write `g.split(x, axis=axis, sizes=sizes)`",
        "unbind": "write `list(x)`, which goes along the first axis",
        "narrow select index_select": "index as in NumPy: `x[:, 1:3]`, `x[ids]`",
        "gather take_along_dim": "write `g.take_along_axis(x, index, axis)`",
        "scatter scatter_ index_put": "write `g.put(x, ids, y[ids])`, which gives a new tensor",
        "masked_fill masked_fill_": "write `g.where(mask, value, x)`",
        "masked_select": "write `x[mask]`",
        "tril triu": "write `g.where(np.NAME(np.ones(x.shape)), x, 0)`",
        "pad": "write `g.pad(x, widths)`, with a pair for each axis, from the first",
        "mm bmm mv dot": "write `x @ w`",
        "diag diagonal": "for the diagonal of a matrix, write `g.einsum('ii->i', w)`",
        "outer": "write `v[:, None] * v`",
        "pow": "write `x ** p`",
        "square": "write `x ** 2`",
        "rsqrt": "write `x ** -0.5`",
        "reciprocal": "write `1 / x`",
        "log2 log10": "write `g.log(x) * np.NAME(np.e)`",
        "clamp clamp_min clamp_max": "write `g.clip(x, low, high)`, with None for no bound",
        "amax": "write `g.max(x, axis)`",
        "amin": "write `g.min(x, axis)`",
        "std var": "write `g.NAME(x, axis, ddof=1)`; without ddof it divides by N",
        "norm linalg": "for the Euclidean norm, write `g.norm(x, axis)`",
        "normalize": "write `x / g.maximum(g.norm(x, axis, keepdims=True), 1e-12)`",
        "cosine_similarity": "write `-losses.cosine_proximity(g, x, y, reduction='none')`",
        "sort": "write `g.sort(x, axis)` for the values, and `x.data.argsort(axis)` for the ids",
        "topk": "write `g.sort(x)[..., ::-1][..., :n]`, and `(-x.data).argsort()[..., :n]` for ids",
        "logsigmoid": "write `g.log_sigmoid(x)`",
        "dropout": "write `g.dropout(x, p)`, which acts while `g.training` is true",
        "layer_norm": "write `g.instance_norm(x)`, or use `nn.LayerNorm`",
        "embedding": "write `g.lookup(w, ids)`, with the table first",
        "one_hot": "write `g.one_hot(ids, classes)`",
        "scaled_dot_product_attention": "write `g.dot_product_attention(x, y, y, time_axis=-2)`",
        "detach": "write `g.stop_gradient(x)`, or `x.data` for the array",
        "clone": "leave it out, as no op changes its input; `Tensor(x.data)` is a new leaf",
        "numel nelement": "write `x.size`",
        "all any argmax argmin argsort ceil floor isfinite isinf isnan nonzero round sign unique":
            _VALUES + "`np.NAME(x.data)`",
        "allclose isclose": _VALUES + "`np.NAME(x.data, y.data)`",
        "eq ne lt le gt ge equal": "compare with operators, as in `x == y`, which gives an array",
        "bernoulli": "write `rng.random(x.shape) < x.data`",
        "multinomial": "write `rng.choice(len(v), p=g.softmax(v).data)`, for logits v",
    }),
    "Tensors": ("x", {
        "backward": "the graph runs backward, so write `g.backward(loss)`",
        "numpy": "`x.data` is the NumPy array",
        "tolist": "write `x.data.tolist()`",
        "dim ndimension": "write `x.ndim`",
        "values indices":
            "`g.max(x, axis)` gives the values alone; the ids are `x.data.argmax(axis)`",
        "contiguous is_contiguous": "leave it out, as every op takes any layout",
        "requires_grad_": "write `x.requires_grad = True`, as a new Tensor already has it",
        "retain_grad": "leave it out, as every tensor keeps its `x.grad`",
        "grad_fn": "the graph holds the ops, so `print(g)` lists them",
        "register_hook": "read `x.grad` after backward; to change it on the way, write an op",
        "detach_": "write `x = g.stop_gradient(x)`; a state carried past backward needs nothing",
        "cpu cuda device is_cuda": _ON_CPU,
        "to type type_as float double half":
            "all runs on the CPU; `Tensor(x.data, dtype=np.float64)` is a new leaf in that dtype",
        "long int bool": "ids and masks are arrays: `x.data.astype(int)`, `x.data.astype(bool)`",
        "add_ sub_ mul_ div_ clamp_ relu_ squeeze_ unsqueeze_":
            "ops never work in place; to update a weight, write `x.data -= 0.1 * x.grad`",
        "zero_ fill_ copy_": "write to the array, as in `x.data[...] = value`",
        "normal_": "write `nn.init.normal(x, rng=rng)`",
        "uniform_": "write `x.data[...] = rng.uniform(low, high, x.shape)`",
        "new_zeros new_ones new_empty new_full new_tensor":
            "use an array, such as `np.zeros(shape, x.dtype)`",
    }),
    "Making tensors, and the rest of `torch`": ("tape g", {
        "tensor as_tensor from_numpy FloatTensor":
            "write `Tensor(data)`; a constant may stay an array",
        "LongTensor": "ids are NumPy arrays, such as `np.array([0, 2])`",
        "zeros ones empty":
            "write `np.NAME(shape)` for a constant, and `Tensor(...)` of it to learn",
        "zeros_like ones_like empty_like": "write `np.NAME(x.data)`",
        "arange eye full full_like linspace": "constants are NumPy arrays, so write `np.NAME(...)`",
        "randn randn_like":
            "write `rng.normal(size=shape)`, or `g.random_normal(shape)` in a model",
        "rand rand_like": "write `rng.random(shape)`, or `g.random_uniform(shape)` in a model",
        "randint": "write `rng.integers(0, n, shape)`",
        "randperm": "write `rng.permutation(n)`",
        "manual_seed seed Generator":
            "nothing random is global: make `rng = np.random.default_rng(0)`, and pass it on, as "
            "in `nn.Linear(3, 2, rng=rng)` and `Graph(rng=rng)`",
        "float32 float64 int32 int64": "dtypes are NumPy's, so write `np.NAME`",
        "float double long": "dtypes are NumPy's: `np.float32`, `np.float64` and `np.int64`",
        "set_default_dtype": "give each layer its dtype, or write `model.astype(np.float64)`",
        "no_grad inference_mode set_grad_enabled": _NO_GRAD,
        "autograd": "write `g.backward(loss)`, or `tape.grad(f)(data)` for a function f(g, x)",
        "func": "write `tape.grad`, `tape.jacobian`, `tape.jvp` or `tape.hessian`",
        "jit": "write `tape.compile(f)`, for a function f(g, x)",
        "is_tensor": "write `isinstance(x, Tensor)`",
        "cuda device backends": _ON_CPU,
        "utils": "there is no data loader; a batch is a slice of an array, such as `data[ids]`",
    }),
    "Graphs": ("g", {
        "train eval": "choose when you make it: `Graph(training=True)` or `Graph(training=False)`",
        "zero_grad": "write `optimizer.zero_grad()` or `model.zero_grad()`",
    }),
    "Modules": ("model", {
        "train": _NO_MODE + "`Graph()` is in training mode",
        "eval":
            _NO_MODE + "write `Graph(training=False)`, or `Graph(record=False)` for no gradients",
        "training": _NO_MODE + "read `g.training`",
        "to float double half":
            "all runs on the CPU; for a dtype, write `model.astype(np.float64)`",
        "cpu cuda device": _ON_CPU,
        "requires_grad_": "write `for p in model.parameters(): p.requires_grad = False`",
        "register_buffer": "set an attribute to `Tensor(data, requires_grad=False)`",
        "register_parameter add_module": "set an attribute, as in `model.gain = Tensor(data)`",
        "buffers named_buffers": "`model.named_parameters()` lists frozen tensors too",
        "apply children modules named_children named_modules":
            "layers are plain attributes; `model.named_parameters()` has every tensor by its path",
        "register_forward_hook register_full_backward_hook":
            "the graph keeps every result and its gradient: `[entry.outputs for entry in g]`",
        "flatten_parameters": "leave it out, as weights need no packing",
    }),
    "Layers": ("nn", {
        "Parameter": "write `Tensor(data)`; any tensor in a module's attributes is a parameter",
        "ModuleList ModuleDict ParameterList ParameterDict":
            "use a plain list or dict, as in `model.layers = [nn.Linear(3, 3), nn.Linear(3, 2)]`",
        "functional":
            "ops are methods of the graph, as in `g.relu(x)`, and losses are in `tape.losses`",
        "ReLU": _AN_OP + "`g.relu(x)`",
        "LeakyReLU": _AN_OP + "`g.leaky_relu(x)`",
        "PReLU": "write `g.where(x > 0, x, v * x)`, with a tensor v of slopes",
        "MaxPool1d": "for pairs of steps, write `g.max(x.reshape(-1, 2, *x.shape[1:]), 1)`",
        "AvgPool1d": "for pairs of steps, write `g.mean(x.reshape(-1, 2, *x.shape[1:]), 1)`",
        "ELU": _AN_OP + "`g.elu(x)`",
        "SELU": _AN_OP + "`g.selu(x)`",
        "GELU": _AN_OP + "`g.gelu(x)`",
        "SiLU": _AN_OP + "`g.silu(x)`",
        "Tanh": _AN_OP + "`g.tanh(x)`",
        "Sigmoid": _AN_OP + "`g.sigmoid(x)`",
        "Softplus": _AN_OP + "`g.softplus(x)`",
        "Softmax": _AN_OP + "`g.softmax(x, axis)`",
        "LogSoftmax": _AN_OP + "`g.log_softmax(x, axis)`",
        "Dropout": _AN_OP + "`g.dropout(x, p)`",
        "Flatten": _AN_OP + "`x.reshape(len(x), -1)`",
        "Identity": "write `lambda g, x: x`",
        "BatchNorm1d GroupNorm":
            "nothing normalises over a batch or a group; there is `nn.LayerNorm`",
        "Conv2d BatchNorm2d MaxPool2d AvgPool2d":
            "there are no layers for images; `nn.Conv1d` is for sequences",
        "Transformer TransformerEncoder TransformerEncoderLayer TransformerDecoderLayer":
            "build it from `nn.MultiheadAttention`, `nn.LayerNorm` and `nn.Linear`",
        "utils": "write `optim.clip_grad_norm(model.parameters(), 1.0)` to clip; in place of "
            "packing, a recurrent layer takes `lengths=`",
    }),
    "Losses": ("nn losses tape g", {
        "CrossEntropyLoss cross_entropy":
            "write `losses.cross_entropy(g, logits, ids)`, with the classes on the last axis",
        "NLLLoss nll_loss":
            "write `losses.cross_entropy(g, logits, ids)`; log-probabilities will do",
        "MSELoss mse_loss": "write `losses.mse(g, x, y)`",
        "L1Loss l1_loss": "write `losses.mae(g, x, y)`",
        "HuberLoss SmoothL1Loss huber_loss smooth_l1_loss": "write `losses.huber(g, x, y)`",
        "GaussianNLLLoss gaussian_nll_loss": "write `losses.gaussian_nll(...)`, graph first",
        "BCEWithLogitsLoss binary_cross_entropy_with_logits":
            "write `losses.binary_cross_entropy(g, logits, y, from_logits=True)`",
        "BCELoss binary_cross_entropy":
            "write `losses.binary_cross_entropy(g, x, y, from_logits=False)`",
        "KLDivLoss kl_div": "write `losses.kl_divergence(g, x, y)`, where both are probabilities",
        "CTCLoss ctc_loss": "write `losses.ctc(...)`, with the graph and then PyTorch's arguments",
    }),
    "Optimizers": ("optim", {
        "lr_scheduler":
            "schedules stand beside the optimizers, as in `optim.StepSchedule(optimizer, 10)`",
        "StepLR": "write `optim.StepSchedule(optimizer, every=10, gamma=0.1)`",
        "ExponentialLR": "write `optim.StepSchedule(optimizer, every=1, gamma=0.9)`",
        "CosineAnnealingLR": "write `optim.CosineSchedule(optimizer, steps=100)`",
        "LinearLR":
            "use `optim.WarmupSchedule(optimizer, 10)` to rise, or `optim.LinearSchedule` to fall",
        "ReduceLROnPlateau": "write `optim.PlateauSchedule(optimizer)`, and step it with the loss",
        "LambdaLR MultiStepLR OneCycleLR": "set the rate yourself, as in `optimizer.lr = 0.01`",
        "SparseAdam": "write `optim.Adam`; every optimizer takes a sparse embedding",
        "clip_grad_norm_": "write `optim.clip_grad_norm(model.parameters(), 1.0)`",
        "clip_grad_value_": "write `optim.clip_grad_value(model.parameters(), 1.0)`",
    }),
}

# For each group of keywords: a parameter that the function must have for the advice to hold.
KEYWORDS: dict[str, tuple[str | None, str]] = {
    "dim dims": ("axis", "write `axis=`"),
    "keepdim": ("keepdims", "write `keepdims=`"),
    "unbiased correction": ("ddof", "write `ddof=`, which is 0 unless you give it"),
    "min": ("low", "write `low=`"),
    "max": ("high", "write `high=`"),
    "shifts": ("shift", "write `shift=`"),
    "num_classes": ("classes", "write `classes=`"),
    "training": ("p", _NO_MODE + "write `Graph(training=False)`"),
    "inplace out": (None, "leave it out, and use the result, as ops never work in place"),
    "device": (None, _ON_CPU),
    "weight": ("reduction", "write `weights=` for the classes, or `mask=` for the examples"),
    "ignore_index": ("mask", "write `mask=`, false for each label that is to be left out"),
    "hx": ("state", "write `state=`"),
    "is_causal": ("causal", "write `causal=`"),
    "attn_mask": ("causal", "write `mask=`, where true means may attend, or `bias=` for floats"),
    "key_padding_mask": ("lengths", "write `lengths=`, with each example's number of real steps"),
    "padding_mode": ("padding", "pad first, with `g.pad(x, widths, mode='reflect')`"),
    "proj_size": ("hidden_size", "there is none; `nn.Linear` can project the outputs"),
}

CALLS = {
    "ops.tanh(x)": "ops are methods of the graph, as in `g.tanh(x)`",
    "losses.mse(x, y)": "a loss takes it first, as in `losses.mse(g, x, y)`",
    "layer(x)": "call it as `layer(g, x)`",
    "layer.forward(x)": "call the layer itself, as `layer(g, x)`",
    "def forward(self, x)": "it is given the graph first, as in `def forward(self, g, x):`",
    "x.size(0)": "it is the number of entries, as in NumPy; write `x.shape[0]` or `x.shape`",
    "x.transpose(1, 2)": "it lists all axes in their new order, as in NumPy; to exchange two, "
        "write `g.swapaxes(...)`",
}
# fmt: on


def advice_at(place: str) -> dict[str, str]:
    """By name, the advice for one of the places in `NAMES`."""
    return {
        name: advice.replace("NAME", name)
        for places, rows in NAMES.values()
        if place in places.split()
        for names, advice in rows.items()
        for name in names.split()
    }


def explain_keywords(
    function: Callable[..., object], given: Collection[str], name: str = ""
) -> None:
    """After a call has failed: raise if it had a keyword of PyTorch's that the function lacks."""
    known = inspect.signature(function).parameters
    if any(one.kind is one.VAR_KEYWORD for one in known.values()):
        return
    for group, (needed, advice) in KEYWORDS.items():
        for theirs in group.split():
            if theirs in given and theirs not in known and (needed is None or needed in known):
                raise TypeError(
                    f"{name or function.__name__} takes no {theirs}=: {advice}"
                ) from None


def missing_graph(name: str, first: object, habit: str) -> TypeError:
    """The error for one of the `CALLS` that has something else where the graph belongs."""
    kind = "a Tensor" if isinstance(first, TensorHabits) else type(first).__name__
    return TypeError(f"{name}: the first argument must be a Graph, not {kind}: {CALLS[habit]}")


def is_calling(frame: FrameType) -> bool:
    """Whether a frame is looking up a method. A callable number would upset NumPy's dtypes."""
    code, at = frame.f_code.co_code, frame.f_lasti
    if sys.version_info < (3, 12):
        return code[at] == opcode.opmap["LOAD_METHOD"]
    return code[at] == opcode.opmap["LOAD_ATTR"] and bool(code[at + 1] & 1)


def explain_names(package: dict[str, Any]) -> None:
    """Give a package, by its `globals()`, a `__getattr__` that answers for names that it lacks."""
    path, earlier = package["__name__"], package.get("__getattr__")

    def find(name: str) -> object:
        if advice := advice_at(path.rpartition(".")[2]).get(name):
            raise AttributeError(f"module {path!r} has no attribute {name!r}: {advice}")
        if earlier:
            return earlier(name)
        raise AttributeError(f"module {path!r} has no attribute {name!r}")

    package["__getattr__"] = find


class _Habit:
    """An attribute that we lack. Unlike `__getattr__`, it costs the other attributes nothing."""

    def __init__(self, kind: str, name: str, advice: str) -> None:
        self._message = f"{kind} has no attribute {name!r}: {advice}"

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(self._message)


def _habits(kind: str, place: str) -> dict[str, _Habit]:
    return {name: _Habit(kind, name, advice) for name, advice in advice_at(place).items()}


def _is_habit(owner: object, name: str) -> bool:
    return type(inspect.getattr_static(owner, name, None)) is _Habit


def _without_habits(owner: object, names: Iterable[str]) -> list[str]:
    return [name for name in names if not _is_habit(owner, name)]


class _HasHabits:
    __slots__ = ()

    def __init_subclass__(cls, **kwargs: object) -> None:
        """A habit must not hide what a later base, such as a user's mixin, really has."""
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[cls.__mro__.index(_HasHabits) + 1 : -1]:
            for name, member in vars(base).items():
                if _is_habit(cls, name):
                    setattr(cls, name, member)

    def __dir__(self) -> list[str]:
        return _without_habits(self, super().__dir__())


class _HidesHabits(type):
    def __dir__(cls) -> list[str]:
        return _without_habits(cls, super().__dir__())


# Type checkers and editors do not see into `locals()`, and so rightly find none of these names.


class TensorHabits(_HasHabits, metaclass=_HidesHabits):
    __slots__ = ()
    locals().update(_habits("a Tensor", "x"))


class GraphHabits(_HasHabits, metaclass=_HidesHabits):
    locals().update(_habits("a Graph", "g"))


class ModuleHabits(_HasHabits):
    """It has no metaclass, which would clash with that of a user's other base, such as `ABC`."""

    locals().update(_habits("a Module", "model"))
