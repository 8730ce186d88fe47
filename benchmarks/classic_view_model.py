"""The textbook LeNet, flattened with `view`, which needs contiguous memory."""

import classic_model
from torch import Tensor
from torch.nn.functional import max_pool2d, relu


class LeNet(classic_model.LeNet):
    def forward(self, x: Tensor) -> Tensor:
        x = max_pool2d(relu(self.conv1(x)), 2)
        x = max_pool2d(relu(self.conv2(x)), 2)
        return self.fc3(relu(self.fc2(relu(self.fc1(x.view(-1, self.fc1.in_features))))))
