import pytest
import torch

from tests import parity
from tests.parity import Net, config_for, engine_for, plain_loss, seeded
from zerocore.errors import UnsupportedError


@pytest.mark.parametrize(("stage", "same_host"), [(0, True), (1, False), (2, True), (2, False)])
def test_a_compiled_model_trains_like_pytorch(ranks, stage, same_host):
    def run():
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        torch.compiler.reset()
        reference, model = seeded(Net), seeded(Net)
        optimizer = parity.sgd(reference.parameters())
        expected = parity.train_reference(reference, plain_loss, optimizer, 3, gas=2)
        with engine_for(model, config_for(stage, 2, same_host_transport=same_host)) as engine:
            assert not engine.is_compiled
            engine.compile(backend, {"fullgraph": True})
            assert engine.is_compiled
            actual = parity.train_engine(engine, plain_loss, 3)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
            parity.assert_same_weights(model, reference)
        return len(graphs)

    assert ranks(2).run(run) == [1, 1]


def test_what_cannot_be_compiled_says_so(ranks):
    def run():
        with engine_for(Net(), config_for(3)) as engine:
            with pytest.raises(UnsupportedError, match="cannot be used at stage 3"):
                engine.compile()
            assert not engine.is_compiled
        with (
            engine_for(Net(), config_for(1)) as engine,
            pytest.raises(UnsupportedError, match="compiled autograd"),
        ):
            engine.compile(compiled_autograd_enabled=True)

    ranks(2).run(run)
