"""Lightning, as its manual sets torch.compile up: python with_lightning.py trainer|fabric"""

import sys

import lightning
import torch


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return (self(batch) - batch.sum(1, keepdim=True)).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        self.log("train_loss", outputs["loss"], prog_bar=True)  # in a compiled step, torch 2.13 fails on it
        losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


lightning.seed_everything(0)
losses, batches = [], torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4)
model = torch.compile(Net(), backend="aot_eager")
if sys.argv[1] == "trainer":
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False).fit(model, batches)
else:
    fabric = lightning.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    for batch in batches:
        optimizer.zero_grad()
        fabric.backward(loss := model(batch).square().mean())
        optimizer.step()
        losses.append(loss.item())
traced = torch._dynamo.utils.counters["stats"]["calls_captured"]
sys.stdout.write(f'\nREPORT {{"traced": {traced}, "losses": {losses}}}\n')
