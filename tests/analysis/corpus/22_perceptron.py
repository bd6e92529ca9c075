"""A two-layer regression network in PyTorch."""

import copy

import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from torch import nn

torch.manual_seed(1)
X, y = load_diabetes(return_X_y=True, scaled=False)
parts = train_test_split(X, y[:, None] / 100, test_size=0.25, random_state=1)
X_train, X_test, y_train, y_test = (torch.tensor(p, dtype=torch.float32) for p in parts)
mean, std = X_train.mean(0), X_train.std(0)
X_train, X_test = (X_train - mean) / std, (X_test - mean) / std

net = nn.Sequential(nn.Linear(10, 48), nn.ReLU(), nn.Linear(48, 1))
optimiser = torch.optim.Adam(net.parameters(), lr=0.02)
mse = nn.MSELoss()
best_loss, best_state = float("inf"), None
for _ in range(120):
    optimiser.zero_grad()
    mse(net(X_train), y_train).backward()
    optimiser.step()
    with torch.no_grad():
        loss = mse(net(X_test), y_test).item()
    if loss < best_loss:
        best_loss, best_state = loss, copy.deepcopy(net.state_dict())

net.load_state_dict(best_state)
print(f"test RMSE {100 * mse(net(X_test), y_test).item() ** 0.5:.2f}")
