import copy

import numpy as np
import pytest
import torch

from zerocore.config.builders import OptimizerConfig
from zerocore.errors import ConfigError
from zerocore.optim.lamb import Lamb
from zerocore.optim.lion import Lion

RANDOM = np.random.default_rng(0)
WEIGHT, GRADS = RANDOM.normal(size=(3, 5)), RANDOM.normal(size=(6, 3, 5))


def train(optimizer, grads):
    param = optimizer.param_groups[0]["params"][0]
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
    return param.detach().numpy()


def parameter(values):
    return torch.nn.Parameter(torch.tensor(values))


def test_lion_equals_the_papers_formula():
    weight, momentum = WEIGHT, 0
    for grad in GRADS:
        weight = weight - 0.1 * (np.sign(0.7 * momentum + 0.3 * grad) + 0.2 * weight)
        momentum = 0.8 * momentum + 0.2 * grad
    optimizer = Lion([parameter(WEIGHT)], lr=0.1, betas=(0.7, 0.8), weight_decay=0.2)
    np.testing.assert_allclose(train(optimizer, GRADS), weight, rtol=1e-12)


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (1, {}),
        (1, {"bias_correction": False}),
        (1, {"eps_inside_sqrt": True}),
        (1, {"max_coeff": 0.1}),
        (1e-6, {}),  # The ratio is below min_coeff.
        (0, {}),  # There is no ratio.
    ],
)
def test_lamb_equals_its_formula(scale, options):
    weight, mean, square = WEIGHT * scale, 0, 0
    for step, grad in enumerate(GRADS, 1):
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        root = np.sqrt(square + 1e-3) if "eps_inside_sqrt" in options else np.sqrt(square) + 1e-3
        update = mean / root + 0.2 * weight
        ratio = np.linalg.norm(weight) / np.linalg.norm(update)
        trust = np.clip(ratio, 0.01, options.get("max_coeff", 10)) if ratio else 1
        bias = 1 if "bias_correction" in options else np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        weight = weight - 0.1 * bias * trust * update
    optimizer = Lamb([parameter(WEIGHT * scale)], lr=0.1, eps=1e-3, weight_decay=0.2, **options)
    np.testing.assert_allclose(train(optimizer, GRADS), weight, rtol=1e-10)


@pytest.mark.parametrize("kind", [Lion, Lamb])
class TestBoth:
    def test_a_parameter_without_a_gradient_is_left_alone(self, kind):
        unused = parameter(WEIGHT)
        optimizer = kind([parameter(WEIGHT), unused], weight_decay=0.5)
        train(optimizer, GRADS)
        assert unused not in optimizer.state
        np.testing.assert_array_equal(unused.detach(), WEIGHT)

    def test_saved_state_resumes_exactly(self, kind):
        unbroken = kind([parameter(WEIGHT)])
        resumed = kind([parameter(train(unbroken, GRADS[:3]))])
        resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
        np.testing.assert_array_equal(train(resumed, GRADS[3:]), train(unbroken, GRADS[3:]))

    def test_a_closure_may_run_backward(self, kind):
        param = parameter([2.0])

        def closure():
            loss = param.square().sum()
            loss.backward()
            return loss

        assert kind([param]).step(closure) == 4
        assert param < 2

    def test_bad_arguments(self, kind):
        with pytest.raises(ConfigError, match=r"betas = \[0.9, 1\]: Use two numbers"):
            kind([parameter(WEIGHT)], betas=(0.9, 1))

    def test_defaults_are_the_configs(self, kind):
        fields = OptimizerConfig.known_types[kind.__name__].model_fields
        defaults = kind([parameter(WEIGHT)]).defaults
        assert defaults == {name: fields[name].default for name in defaults}
