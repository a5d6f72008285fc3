"""Looking inside a tape: printing, stepping, drawing and debugging.

Most of it is reached through `Graph`: `print(g)`, `g.backward_steps`, `g.to_html`, `g.to_dot`,
`g.to_mermaid` and `Graph(debug=True)`. So nothing here may import `Graph`, or what is built on it.
The names below have no graph to hang on.

listing    `print(g)`, laid out by `columns`
stepping   the backward pass, one closure at a time
diagrams   text for Graphviz and Mermaid, of a `part` of the tape
page/      the HTML page, which alone knows some ops by name
restoring  putting back what closures changed when they ran for a look
debugging  stopping at a NaN or a write
plots      the gradient's norm by time step
labels     what every viewer says about a tensor
"""

from tape.viewing.plots import gradient_norms, plot_gradient_norms

__all__ = ["gradient_norms", "plot_gradient_norms"]
