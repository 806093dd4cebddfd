"""`nanguard replay --run`, and the command that a report prints."""

from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_nanguard import load_batch, replay
from tests.support.helpers import printed_command, run_python
from tests.support.stacks import require_trainer

pytestmark = pytest.mark.long

START = """
import atexit, pathlib, sys
import torch
from torch.utils.data import DataLoader

def shares(x):
    return x / x.sum(1, keepdim=True)

class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(shares(x)) - labels).square().mean()}

net, data = Net(3, int(sys.argv[2])), [{"x": torch.rand(3) * (i != 21), "labels": torch.ones(1)} for i in range(32)]
atexit.register(pathlib.Path("model.pt").touch)
try:
"""
TRAINING = {
    "lightning": """
    import lightning as L

    class Task(L.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            batch["x"] += self.global_step == 0  # so a replay must be at the bundle's step
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(Task(net), DataLoader(data, 4))
""",
    "transformers": """
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", use_cpu=True, num_train_epochs=1, report_to="none")
    Trainer(net, arguments, train_dataset=data).train()
""",
    "unedited loop": """
    optimizer = torch.optim.Adam(net.parameters())
    for batch in DataLoader(data, 4, shuffle=True, num_workers=1):
        (net(batch["x"], batch["labels"])["loss"] + net(batch["x"] + 1, labels=0)["loss"]).backward()
        optimizer.step()
""",
    "LoopGuard": """
    from lightning_nanguard import LoopGuard

    guard = LoopGuard(net, torch.optim.Adam(net.parameters()))
    for batch in DataLoader(data, 4):
        guard.backward(lambda batch: net(**batch), batch)
""",
}
END = """
finally:
    pathlib.Path("model.pt").touch()
"""


def nanguard(*arguments, **kwargs):
    return run_python("-m", "lightning_nanguard", *arguments, check=False, **kwargs)


@pytest.mark.parametrize("host", TRAINING)
def test_printed_command_tells_a_fix_from_none_and_runs_nothing_later(host):
    if host == "transformers":
        require_trainer()
    script = Path("train.py")
    script.write_text(START + TRAINING[host] + END)
    command = printed_command(nanguard("run", "train.py", "--token=se cret", "1").stderr)
    assert command[-4:] == ["--run", str(script.resolve()), "--token=se cret", "1"]
    assert not [path for path in Path().rglob("*.*") if path.is_file() and b"se cret" in path.read_bytes()]
    Path("model.pt").unlink()

    result = nanguard(*command, "--pdb", input="p x.sum(1).min()\nc\n")
    assert (result.returncode, "div" in result.stderr, "tensor(0." in result.stdout) == (1, True, True), result.stderr
    script.write_text(script.read_text().replace("keepdim=True)", "keepdim=True).clamp(min=1e-6)"))
    assert nanguard(*command).returncode == 0
    assert not Path("model.pt").exists()


def test_labels_from_outside_the_batch_withhold_a_fixed():
    loop = """
    from lightning_nanguard import LoopGuard

    guard = LoopGuard(net, torch.optim.Adam(net.parameters()))
    for x in DataLoader([sample["x"] for sample in data], 4):
        guard.backward(lambda ones: net(x * ones, 0), torch.ones(1))
"""
    Path("train.py").write_text(START + loop + END)
    result = nanguard(*printed_command(run_python("train.py", "-", "1").stderr))
    assert (result.returncode, "takes `x` from outside the batch" in result.stderr) == (2, True), result.stderr

    Path("train.py").write_text("print('nothing to do')")
    result = nanguard("replay", next(Path().rglob("*.bundle")), "--run", "train.py")
    assert (result.returncode, result.stderr) == (2, "nanguard: The script ended before its first training step.\n")


def test_batch_of_an_unknown_class_is_rebuilt_from_the_scripts_own():
    loop = """
    from lightning_nanguard import LoopGuard

    class Graphs:
        def __init__(self, samples):
            self.parts, self.count = {"nodes": torch.stack([sample["x"] for sample in samples])}, len(samples)

        def nodes(self):
            return self.parts["nodes"].view(self.count, 3)

    guard = LoopGuard(net, torch.optim.Adam(net.parameters()))
    for batch in DataLoader(data[:22], 4, collate_fn=Graphs):
        guard.backward(lambda batch: net(batch.nodes(), 0), batch)
"""
    script = Path("train.py")
    script.write_text(START + loop + END)
    command = printed_command(run_python("train.py", "-", "1").stderr)
    assert load_batch(command[1]).count == 2
    with pytest.raises(ValueError, match="Use `nanguard replay --run`"):
        replay(command[1], nn.Linear(3, 1), torch.sum)
    assert nanguard(*command).returncode == 1
    script.write_text(script.read_text().replace("keepdim=True)", "keepdim=True).clamp(min=1e-6)"))
    assert nanguard(*command).returncode == 0


LOOP = """
import atexit, os, pathlib, torch

atexit.register(print, "the handler ran")
floor = float(pathlib.Path("floor.txt").read_text())
{start}
model = torch.nn.Sequential(torch.nn.Linear(3, 1))
model.register_forward_pre_hook(lambda module, x: x[0] / x[0].sum(1, keepdim=True).clamp(min=floor))
for trial in range({trials}):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        {each_step}
        optimizer.zero_grad()
        model(torch.ones(2, 3) * (step != 2 or trial != {trials} - 1)).mean().backward()
        optimizer.step()
"""


def failing_run(floor, start="", each_step="", trials=1):
    Path("floor.txt").write_text(str(floor))
    Path("train.py").write_text(LOOP.format(start=start, each_step=each_step, trials=trials))
    return printed_command(nanguard("run", "train.py").stderr)


def test_checkpoint_that_the_run_wrote_and_resumes_from_is_no_change():
    resumes = "import os; os.path.exists('last.pt') and torch.load('last.pt')"
    each_step = "floor = 0 if step == 2 else floor; torch.save({}, 'last.pt')"
    result = nanguard(*failing_run(floor=1, start=resumes, each_step=each_step))
    assert (result.returncode, "nothing has changed" in result.stderr) == (2, True), result.stderr


def test_finite_replay_shows_a_fix_only_if_something_has_changed():
    command = failing_run(floor=1, each_step="floor = 0 if step == 2 else floor")  # a global, which no bundle holds
    result = nanguard(*command)
    assert (result.returncode, "nothing has changed" in result.stderr) == (2, True), result.stderr
    Path("floor.txt").write_text("2")
    assert nanguard(*command).returncode == 0


def test_later_trial_is_trusted_once_it_has_been_reproduced():
    command = failing_run(floor=0, trials=2)
    Path("floor.txt").write_text("1")
    assert nanguard(*command).returncode == 2
    Path("floor.txt").write_text("0")
    assert nanguard(*command).returncode == 1
    Path("floor.txt").write_text("1")
    assert nanguard(*command).returncode == 0


def test_start_up_changes_no_file_even_where_it_cannot_be_redirected():
    start = """
os.makedirs("run", exist_ok=True)
torch.save(floor, "run/best.pt")
log = open("run/log", "w")
if floor:
    import ctypes
    ctypes.CDLL(None).unlink(b"run/best.pt") if os.environ["NATIVE"] else None
    try:
        os.system("rm -r run")
    except OSError:
        pass
"""
    command = failing_run(floor=0, start=start, each_step="print(step, file=log, flush=True)")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    Path("floor.txt").write_text("1")
    probe = "from lightning_nanguard._replay.scratch_folder import *; print(deny_writes_outside([]) or '', end='')"
    result = nanguard(*command, env={"NATIVE": run_python("-c", probe).stdout})
    assert (result.returncode, "`rm`" in result.stderr, result.stdout) == (2, True, ""), result.stderr
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
