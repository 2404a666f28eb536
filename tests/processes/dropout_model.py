from torch import nn


def make(input_shape, num_classes):
    hidden = [nn.Linear(64, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, num_classes))
