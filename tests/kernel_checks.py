"""Run by test_backends.py in subprocesses, because Triton fixes its mode when the kernels are defined.

usage: kernel_checks.py interpret | compile CAPABILITY
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from srcli.models.backends import kernels
from srcli.models.backends.fused import FusedDrdan
from srcli.models.loading import load_network
from srcli.models.registry import find_model

CPU = torch.device("cpu")
KERNELS = ("convolve_tiles", "compute_channel_attention", "finish_block_by_taps", "finish_block_by_strips")


def load_truncated_network(name, scale, block_count):
    network = load_network(find_model(name, scale))
    network.blocks = network.blocks[:block_count]
    return network


def run_interpreter():
    torch.manual_seed(0)
    launches = dict.fromkeys(KERNELS, 0)

    class CountingKernel:
        def __init__(self, name):
            self.name, self.kernel = name, getattr(kernels, name)

        def __getitem__(self, grid):
            launches[self.name] += 1
            return self.kernel[grid]

    for name in KERNELS:
        setattr(kernels, name, CountingKernel(name))
    errors, batch_differences = [], []
    for name, scale, use_strip_kernel, shape in [
        ("drdan", 3, True, (2, 3, 5, 67)),
        ("drdan", 2, False, (2, 3, 13, 11)),
        ("drdan-lite", 4, True, (1, 3, 1, 1)),
    ]:
        network = load_truncated_network(name, scale, 2)
        # Amplify the attention's dependence on the pooled means, so that an error in them is detected.
        for block in network.blocks:
            block.squeeze.weight *= 10
        images = torch.rand(shape) * torch.rand(shape[0], 3, 1, 1)
        fused = FusedDrdan(network, CPU, multiprocessor_count=4, use_strip_kernel=use_strip_kernel)
        result = fused(images)
        errors.append(float((result - network(images)).abs().max() * 255))
        batch_differences.append(float((fused(images[-1:]) - result[-1:]).abs().max() * 255))
    return {"errors": errors, "batch_differences": batch_differences, "launches": launches}


def compile_kernels(capability, model="drdan"):
    """Return the compiled kernel of each launch in a forward pass of `model`, for the compute `capability`."""
    compiled = {}

    class CompilingKernel:
        def __init__(self, name):
            self.name, self.kernel = name, getattr(kernels, name)

        def __getitem__(self, grid):
            return self.launch

        def launch(self, *arguments, **options):
            signature, constants, alignments = {}, {}, {}
            for index, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
                if parameter.is_constexpr:
                    signature[parameter.name], constants[parameter.name] = "constexpr", value
                elif isinstance(value, torch.Tensor):
                    signature[parameter.name] = "*fp16" if value.dtype == torch.float16 else "*fp32"
                    alignments[index,] = [["tt.divisibility", 16]]
                else:
                    signature[parameter.name] = "i32"
            source = triton.compiler.ASTSource(self.kernel, signature, constants, alignments)
            compiled[f"{self.name}{[*constants.values()]}"] = triton.compile(
                source, GPUTarget("cuda", capability, 32), options
            )

    for name in KERNELS:
        setattr(kernels, name, CompilingKernel(name))
    for use_strip_kernel in (True, False):
        FusedDrdan(load_truncated_network(model, 3, 1), CPU, multiprocessor_count=4, use_strip_kernel=use_strip_kernel)(
            torch.rand(1, 3, 8, 8)
        )
    return compiled


if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1] == "interpret":
            print(json.dumps(run_interpreter()))
        else:
            print(
                json.dumps({name: kernel.metadata.shared for name, kernel in compile_kernels(int(sys.argv[2])).items()})
            )
