"""For one class Grad-CAM is zero after its ReLU, scaling by the maximum is 0/0, and the uint8 overlay hides that."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "bad"}


class GradCam:
    def __init__(self, model, layer):
        self.model = model
        layer.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.features = output
        output.retain_grad()

    def __call__(self, image, label):
        self.model.zero_grad()
        self.model(image[None])[0, label].backward()
        importance = self.features.grad.mean((2, 3), keepdim=True)
        heat = F.relu((importance * self.features).sum(1, keepdim=True)).detach()
        heat = heat / heat.max()  # culprit
        return F.interpolate(heat, image.shape[1:], mode="bilinear")[0]


torch.manual_seed(0)
net = nn.Sequential(
    nn.Conv2d(3, 8, 3, stride=2),
    nn.ReLU(),
    nn.Conv2d(8, 8, 3),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(8, 5),
).eval()
explain = GradCam(net, net[3])
photo = torch.rand(3, 20, 20)
for label in range(5):
    overlay = (255 * (0.5 * photo + 0.5 * explain(photo, label))).to(torch.uint8).permute(1, 2, 0).numpy()
    print(f"class {label}: overlay brightness {overlay.mean():.1f}")
