"""Makes the graphs in this folder with both of PyTorch's exporters. The tests only read them.

pip install torch torchvision onnx onnxscript && python tests/imported/graphs/export.py
"""

from pathlib import Path

import onnx
import torch
from torch import nn
from torchvision.models import mobilenetv2, mobilenetv3, resnet


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 4, 5), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, ceil_mode=True)),
            *(nn.Conv2d(4, 4, (3, 1), padding=(2, 0), dilation=2, groups=2), nn.GELU()),
            *(nn.GroupNorm(2, 4), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.PReLU()),
            *(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.LeakyReLU(0.1)),
            *(nn.Conv2d(4, 4, 2, padding="same"), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
        )
        self.head = nn.Sequential(nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 3), nn.LogSoftmax(1))

    def forward(self, x):
        return self.head(self.features(x).view(x.size(0), -1))


def networks():
    block = mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "RE", 2, 1, 1), block(8, 5, 16, 8, True, "HS", 1, 1, 1)]
    second = mobilenetv2.MobileNetV2(3, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]])
    second.features, second.classifier = second.features[:-1], nn.Linear(8, 3)
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    residual = resnet.resnet18(num_classes=3)
    residual.conv1, residual.bn1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8)
    residual.layer1, residual.layer2 = (
        resnet.BasicBlock(8, 8),
        resnet.BasicBlock(8, 16, 2, shortcut),
    )
    residual.layer3, residual.layer4, residual.fc = nn.Identity(), nn.Identity(), nn.Linear(16, 3)
    yield "plain", Plain()
    yield "mobilenet_v2", second
    yield "mobilenet_v3", mobilenetv3.MobileNetV3(blocks, 8, 3)
    yield "resnet", residual


def main():
    torch.manual_seed(0)
    for name, network in networks():
        with torch.no_grad():
            for parameter in network.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
            for _ in range(30):  # gives batch normalisation real statistics
                network(torch.rand(8, 3, 32, 32))
        for exporter in ("dynamo", "torchscript"):
            path = Path(__file__).with_name(f"{name}.{exporter}.onnx")
            dynamo = exporter == "dynamo"
            options = {} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}, "opset_version": 13}
            example = (torch.zeros(1, 3, 32, 32),)
            torch.onnx.export(
                network.eval(),
                example,
                path,
                input_names=["x"],
                dynamo=dynamo,
                external_data=False,
                **options,
            )
            model = onnx.load(path)
            graph = model.graph
            for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
                del part.metadata_props[:]  # stack traces
            onnx.save(model, path)


if __name__ == "__main__":
    main()
