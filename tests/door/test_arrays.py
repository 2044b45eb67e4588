import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, problem

NOISE = mcbn.Gaussian(1.0)


class Tensor:
    """The part of a torch tensor that matters here: it must be detached before NumPy reads it."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.array = array

    def detach(self):
        return self

    def cpu(self):
        return self.array


FORMS = {
    "list": np.ndarray.tolist,
    "float64": lambda a: a.astype(float),
    "big-endian": lambda a: a.astype(">f4"),
    "fortran": np.asfortranarray,
    "masked": np.ma.masked_invalid,
    "frame": lambda a: pd.DataFrame(a, index=np.arange(len(a))[::-1]),
    "nullable frame": lambda a: pd.DataFrame(a).astype({0: "Float64"}),
    "tensor": Tensor,
    "tuple": lambda a: (a,),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_clean_result(form):
    net, params, _, x, data = problem()
    data, x = FORMS[form](data), FORMS[form](x)
    close(
        mcbn.sample_and_predict(KEY, net, params, data, x, NOISE, batch_size=8, num_samples=11),
        mcbn.predict(*problem().args, NOISE),
    )
