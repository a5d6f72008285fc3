"""Looking inside a tape: printing, stepping, drawing and debugging. Nothing here knows an op.

Most of it is reached through `Graph`: `print(g)`, `g.backward_steps`, `g.to_html`, `g.to_dot`,
`g.to_mermaid` and `Graph(debug=True)`. So nothing here may import `Graph`, or what is built on it.
The names below have no graph to hang on.
"""

from tape.viewing.plots import gradient_norms, plot_gradient_norms

__all__ = ["gradient_norms", "plot_gradient_norms"]
