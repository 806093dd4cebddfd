"""Libraries with training loops of their own, under `nanguard run`: skorch, Stable-Baselines3, ignite and Keras 3."""

from pathlib import Path

import pytest

from tests.support.helpers import run_python

pytestmark = pytest.mark.slow

START = """
import os, sys
import torch
from torch import nn

torch.manual_seed(0)
has_fault = "fault" in sys.argv
x, y = torch.rand(64, 4) + 1, torch.rand(64, 1)
x[37] *= not has_fault


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(x / x.sum(1, keepdim=True))
"""
END = """
weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
print("weights", bool(weights.isfinite().all()), weights.tolist())
"""
LOOPS = {
    "skorch": """
from skorch import NeuralNetRegressor

model = NeuralNetRegressor(Net, max_epochs=2, batch_size=8, train_split=None, verbose=0).fit(x, y).module_
""",
    "ignite": """
from ignite.engine import create_supervised_trainer

model = Net()
trainer = create_supervised_trainer(model, torch.optim.Adam(model.parameters()), nn.MSELoss())
trainer.run(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8, shuffle=True), max_epochs=2)
""",
    "keras": """
os.environ["KERAS_BACKEND"] = "torch"
import keras

keras.utils.set_random_seed(0)
shares = keras.layers.Lambda(lambda x: x / x.sum(1, keepdim=True), output_shape=(4,))
model = keras.Sequential([keras.Input((4,)), shares, keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x.numpy(), y.numpy(), batch_size=8, epochs=2, verbose=0)
""",
    "stable_baselines3": """
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import FlattenExtractor


class Shares(FlattenExtractor):
    def forward(self, x):
        return x / (x[:, :1] * 0 + (x[:, :1] != 7))


agent = DQN("MlpPolicy", "CartPole-v1", seed=0, learning_starts=40, policy_kwargs={"features_extractor_class": Shares})
agent.learn(60)
agent.replay_buffer.observations[5, 0, 0] = 7 * has_fault
model = agent.learn(100, reset_num_timesteps=False).policy
""",
}


def run(*arguments):
    result = run_python(*arguments)
    return result.stdout.splitlines()[-1], result.stderr


@pytest.mark.parametrize("library", LOOPS)
def test_healthy_run_is_untouched_and_a_fault_is_named(library):
    Path("train.py").write_text(START + LOOPS[library] + END)
    guarded = ("-m", "lightning_nanguard", "run", "train.py")
    assert run(*guarded)[0] == run("train.py")[0]
    assert run("train.py", "fault")[0].startswith("weights False")
    weights, reports = run(*guarded, "fault")
    assert weights.startswith("weights True")
    assert "Culprit   div" in reports
