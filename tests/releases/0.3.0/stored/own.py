import torch
from sklearn.linear_model import Ridge

regressor = Ridge()
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Tanh())


def careful(step):
    return step.bar_return / step.volatility - 0.5 * step.drawdown * step.exposure


def follow_signal(fold):
    level = fold.params.get("level", 0.0)
    return lambda observation: 2 * int(observation[0] > level)
