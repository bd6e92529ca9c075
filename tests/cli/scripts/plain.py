"""A plain loop with AMP and a checkpoint."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x))


@torch.no_grad()
def evaluate(model, loader, device, forget):
    if not forget:
        model.eval()
    right = 0
    for x, y in loader:
        x = x.to(device, non_blocking=True)
        guesses = model(x).argmax(1)  # unevaluated
        right += (guesses.cpu() == y).sum().item()  # syncs: cpu
    return right


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--forget", action="store_true")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_set, val_set = random_split(TensorDataset(torch.randn(48, 4), torch.randint(2, (48,))), [32, 16])
    options = {"batch_size": 8, "pin_memory": device == "cuda", "num_workers": args.workers}
    train_loader = DataLoader(train_set, shuffle=True, **options)
    val_loader = DataLoader(val_set, **options)
    model = Net().to(device)  # once: to
    optimiser = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(enabled=device == "cuda", init_scale=4)
    for _ in range(args.epochs):
        model.train()
        for x, y in train_loader:
            print("positives:", int(y.sum()))
            x = x.to(device, non_blocking=True)
            y = y.to(device)  # syncs: to
            with torch.autocast(device, enabled=device == "cuda"):
                loss = nn.functional.cross_entropy(model(x), y)
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)  # syncs: item
            scaler.update()
            print(f"loss {loss.item():.3f}")  # syncs: item
        print("right:", evaluate(model, val_loader, device, args.forget))
    torch.save({"model": model.state_dict(), "optimiser": optimiser.state_dict()}, "last.pt")  # once: save


if __name__ == "__main__":
    main()
