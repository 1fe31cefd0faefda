import torch
from accelerate import Accelerator
from torch.nn.functional import mse_loss

from report import DATA, new_model, report

accelerator, model = Accelerator(), new_model()
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(DATA, 8))
losses = []
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := mse_loss(model(inputs), targets))
    optimizer.step()
    losses += accelerator.gather(loss.detach()).tolist()
report(losses)
accelerator.end_training()
