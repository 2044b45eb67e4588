"""Where weight decay equals the prior, and where the central limit holds, on the paper's MLP."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run, parser

BATCH_SIZE, L2, TAU = 128, 1e-3, 1.0


def main() -> None:
    args = parser(__doc__, data=False).parse_args()
    run, (rows, draws) = Run("prior", args), (1000, 20) if args.quick else (200_000, 2000)
    key, white = jax.random.key(0), np.random.default_rng(0).standard_normal((rows, 21), np.float32)
    inputs = {"white": white[:, 1:], "correlation 0.5": (white[:, 1:] + white[:, :1]) * 0.5**0.5}
    sizes: dict[str, Any] = {"batch_size": BATCH_SIZE, "num_samples": draws}

    table = []
    for name, hidden in (("white", (50,)), ("correlation 0.5", (50,)), ("white", (50, 50))):
        model = mcbn.models.MLP(hidden=hidden)
        net, params = mcbn.from_linen(model), model.init(key, inputs[name][:2])
        found = mcbn.prior.gradient_agreement(
            key, net, params, inputs[name], l2=L2, tau=TAU, **sizes
        )
        table += [
            {
                "inputs": name,
                "layer": f"{i + 1} of {len(hidden)}",
                "cosine": f"{a.cosine:.3f}",
                "ratio of norms": f"{a.ratio:.3f}",
            }
            for i, a in enumerate(found.values())
        ]
    run.table("gradients", table)

    stats = mcbn.sample_stats(key, net, params, inputs["white"], **sizes)
    seen: Any = model.apply(
        params,
        inputs["white"],
        True,
        mutable=True,
        capture_intermediates=lambda m, _: isinstance(m, nn.Dense),
    )[1]
    table = []
    for i, layer in enumerate(stats.values()):
        law = mcbn.prior.batch_law(
            seen["intermediates"][f"dense_{i}"]["__call__"][0], batch_size=BATCH_SIZE
        )
        ratios = {
            "μ_B": layer.mean.var(0) / law.mean_variance,
            "σ_B": np.sqrt(layer.var).var(0) / law.std_variance,
        }
        table.append(
            {"layer": str(i + 1)}
            | {k: f"{v.min():.2f} to {v.max():.2f}" for k, v in ratios.items()}
        )
    run.table("law", table)
    run.record(rows=rows, draws=draws, batch_size=BATCH_SIZE, l2=L2, tau=TAU, seed=0)


if __name__ == "__main__":
    main()
