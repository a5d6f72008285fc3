"""Checks for notebooks 4 and 5: backpropagation through time, and the LSTM."""

import numpy as np
from mini import Value

from checks.verdicts import (
    check,
    expect,
    expect_op,
    expect_value,
    numbers,
    require,
    slopes,
    trials,
)  # fmt: skip

COMPOSE = "Do every step with an op of my. Arithmetic on .data leaves no note."

# 4. Backpropagation through time


@check
def rnn_step(answer):
    for rng in trials(3):
        h, x = rng.normal(size=(2, 2, 3))
        inputs = {"h": h, "W": rng.normal(size=(3, 3)) / 2, "x": x}
        expect_op(answer, lambda h, W, x: np.tanh(h @ W + x), inputs, rng, COMPOSE)


@check
def half_life(answer):
    for rng in trials():
        keep = round(rng.uniform(0.3, 0.99), 2)
        n = numbers("The answer", answer(keep))
        what = f"With keep = {keep}, the fraction left after your {n:g} steps"
        expect(what, keep**n, 0.5, "Write down what is left after n steps, and solve for n.")


@check
def through_time(answer):
    for rng in trials(4):
        T, H = rng.integers(3, 7), rng.integers(2, 5)
        W, xs = rng.normal(size=(H, H)) / 2, rng.normal(size=(T, 1, H))

        def states(W, xs=xs):
            hs = [np.zeros_like(xs[0])]
            for x in xs:
                hs.append(np.tanh(hs[-1] @ W + x))
            return hs

        wanted = slopes(lambda W: states(W)[-1].sum(), W)
        hint = "Which state did this step multiply by W? Both sides of that product need a share."
        expect("dW", answer(W, states(W)), wanted, hint)


@check
def clip(answer):
    for rng in trials():
        limit = round(10 ** rng.uniform(-1, 1), 2)
        direction = rng.normal(size=rng.integers(2, 4, rng.integers(1, 3)))
        direction /= np.linalg.norm(direction)
        for length, wanted, hint in [
            (30 * limit, limit, "It must point the same way as before, and be as long as limit."),
            (1.02 * limit, limit, "Is this one too long? Its length depends on all its entries."),
            (0.98 * limit, 0.98 * limit, "Is this one too long?"),
            (0, 0, "Did you divide by zero?"),
        ]:
            what = f"For a gradient of length {length:.4g} and a limit of {limit}, the result"
            expect(what, answer(length * direction, limit), wanted * direction, hint)


# 5. An LSTM that learns to write


@check
def gates(f_hold, i_hold, f_replace, i_replace):
    for rng in trials():
        c, u = rng.uniform(-1, 1, 2).round(2)
        for what, f, i, wanted in [("held", f_hold, i_hold, c), ("new", f_replace, i_replace, u)]:
            got = numbers("A gate", f) * c + numbers("A gate", i) * u
            hint = "Which of the two terms must stay, and which must go?"
            expect(f"With c = {c} and u = {u}, the {what} memory", got, wanted, hint)


def _lstm(z, c):
    f, i, o, _ = np.split(1 / (1 + np.exp(-z)), 4, axis=1)
    c = f * c + i * np.tanh(z[:, -c.shape[1] :])
    return o * np.tanh(c), c


@check
def lstm_cell(answer):
    for rng in trials(2):
        inputs = {"z": rng.normal(size=(2, 12)), "c": rng.normal(size=(2, 3))}
        h, c = answer([], *map(Value, inputs.values()))
        wanted = _lstm(**inputs)
        hint = "Return h and then c. The blocks of z are f, i, o and u; which of them gets tanh?"
        expect_value("The new c", c, wanted[1], hint)
        expect_value("The new h", h, wanted[0], "It is made from the new c, and not the old one.")
        for k in (0, 1):
            op, forward = lambda *args, k=k: answer(*args)[k], lambda z, c, k=k: _lstm(z, c)[k]
            expect_op(op, forward, inputs, rng, COMPOSE)


@check
def cross_entropy(answer):
    for rng in trials(4):
        rows, width = rng.permutation([3, 5])
        scores, targets = rng.normal(size=(rows, width)), rng.integers(width, size=rows)

        def forward(scores, targets=targets):
            return np.mean(np.logaddexp.reduce(scores, 1) - scores[range(len(scores)), targets])

        def op(notes, scores, targets=targets):
            return answer(notes, scores, targets)

        hint = "Each row is one part of a mean, and only its target has the 1 taken off."
        expect_op(op, forward, {"scores": scores}, rng, hint)
        large = scores + 1000 * np.arange(rows)[:, None]
        hint = "exp has left the range of a float. Take each row's own largest score off first."
        expect_value("With large scores, the loss", op([], Value(large)), forward(scores), hint)


@check
def probabilities(answer):
    for rng in trials():
        wanted = rng.dirichlet(np.ones(rng.integers(3, 7)))
        for temperature, hint in [
            (1.0, "Softmax is in the exercises of the third notebook."),
            (round(rng.uniform(0.2, 3), 2), "At which point does the temperature come in?"),
        ]:
            scores = temperature * np.log(wanted) + rng.normal()
            what = f"For the scores {scores.round(3)} at temperature {temperature}, the result"
            expect(what, answer(scores, temperature), wanted, hint)
        scores = rng.permutation(4) + rng.integers(-6, 3) * 1.0
        what = f"For the scores {scores} at temperature 0.001, the result"
        hint = "exp has left the range of a float. What change of the scores leaves softmax alone?"
        expect(what, answer(scores, 0.001), scores == scores.max(), hint)


@check
def next_letter(answer, read, encode, sentences):
    letters = sorted(set("\n".join(sentences)))
    for rng in trials():
        sentence = str(rng.choice(sentences))
        nonsense = "".join(rng.choice(letters[1:], rng.integers(1, 9)))
        for text in [sentence[:-8], sentence[: rng.integers(1, len(sentence))], nonsense]:
            got = answer(text)
            require(
                isinstance(got, str) and got in letters,
                f"After {text!r} came {got!r}, which is not one of the letters.",
            )
            (scores,) = read([], np.array(encode(text))[:, None])[-1].data
            require(
                scores[letters.index(got)] > scores.max() - 1e-6,  # rounding may break a tie
                f"After {text!r} came {got!r}, but the network finds another letter likelier."
                "\nWhich of the scores from read have seen the whole text?",
            )
